"""Every family and every frontend in fp16 on a GPU, beside PyTorch's own fp16."""

import pytest

from tests.support.models import FAMILIES, errors_beside_torch, sample_inputs, tiny_model
from tvm_cutlass_byoc import compile_model, load
from zoo.saved_models import WAYS, import_by

# The same everywhere, so that the models share their compiled kernels.
HIDDEN, HEADS, BATCH, SEQ = 128, 2, 4, 40
RANGES = (1, 4), (1, 64)
SIZES_IN_RANGE = (1, 1), (1, 64), (3, 17), (4, 40), (4, 64)
REQUESTS = 20


def check(way, family, folder, ranges=None):
    model = tiny_model(family, hidden=HIDDEN, heads=HEADS)
    mod, params = import_by(way, model, sample_inputs(model, BATCH, SEQ), folder, ranges)
    compiled = load(compile_model(mod, params, folder / "compiled", tune=False))

    def run(**inputs):
        narrow = {k: x.astype("float16") if x.dtype.kind == "f" else x for k, x in inputs.items()}
        return compiled(**narrow)

    sizes = SIZES_IN_RANGE if ranges else [(BATCH, SEQ)]
    requests = [sample_inputs(model, *sizes[n % len(sizes)], seed=n) for n in range(REQUESTS)]
    errors = errors_beside_torch(run, model, requests, device="cuda")
    for name, (ours, theirs) in errors.items():
        print(f"{way} {family} {name}: {ours:.2e}, {ours / theirs:.2f}x PyTorch's fp16")
    assert all(ours <= 1.5 * theirs for ours, theirs in errors.values()), errors
    if not way.startswith("relay"):  # Relay's outputs have no names.
        assert run(**requests[0])._fields == tuple(errors)


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, tmp_path):
    check("huggingface", family, tmp_path)


@pytest.mark.parametrize("way", [way for way in WAYS if way != "huggingface"])
def test_bert_from_a_file(way, tmp_path):
    check(way, "bert", tmp_path)


@pytest.mark.parametrize(
    ("way", "family"),
    [
        ("huggingface", "mpnet"),
        ("huggingface", "gpt2"),
        ("onnx-torchscript", "bert"),
        ("relay-onnx", "bert"),
    ],
)
def test_dynamic_sizes(way, family, tmp_path):
    check(way, family, tmp_path, RANGES)

"""Encoders with rotary positions, gates, windows and relative biases, through every stage."""

import numpy as np
import pytest
import torch

from tests.support import models
from tvm_cutlass_byoc.frontend import from_huggingface, from_torch
from zoo.encoders import random_encoder
from zoo.saved_models import import_by

TINY = {"num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 192, "vocab_size": 120}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
# Each family's sizes, and the most calls that a layer may take.
FAMILIES = {
    "modernbert": ({"num_attention_heads": 2, "local_attention": 32}, 5),
    "nomic": ({"num_attention_heads": 2}, 5),
    "llama": (GROUPED, 5),
    "qwen3": (GROUPED, 5),
    "gemma": ({"num_attention_heads": 2, "sliding_window": 40}, 7),
    "deberta": ({"num_attention_heads": 2, "position_buckets": 32}, 7),
}
RANGES = (1, 4), (1, 160)


def tiny(family):
    model = random_encoder(family, **TINY | FAMILIES[family][0])
    for weight in model.parameters():
        weight *= 3 if weight.ndim > 1 else 1  # So that attention is far from uniform.
    return model


def last_layer(module):
    """The calls from the second attention to the third. A fused call is one."""
    names = [each.label for each in models.workloads_in(*module)]
    start, end = [n for n, name in enumerate(names) if "attention" in name][1:]
    kernels = models.kernels_of(*module)
    assert len(models.kernels_of_a_script(*module)) == len(kernels)
    first = [n for n, name in enumerate(kernels) if "attention" in name][1]
    tail = kernels[first : first + end - start + 1]
    return names[start:end] + [name for name in tail if name.startswith("tvm:")]


def assert_as_right_as_pytorch(run, model, dtype, sizes):
    requests = [models.sample_inputs(model, *each) for each in sizes]
    for ours, theirs in models.errors_beside_torch(run, model, requests, dtype).values():
        assert ours <= 1.5 * theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_a_dynamic_build_is_right_in_few_calls(serve, family):
    module = from_huggingface(model := tiny(family), *RANGES)
    assert len(last_layer(module)) <= FAMILIES[family][1]
    assert_as_right_as_pytorch(serve(*module), model, "float16", [(4, 160), (1, 1), (3, 37)])


@pytest.mark.parametrize("family", ["qwen3", "gemma", "deberta"])
def test_bfloat16(serve, family):
    module = from_huggingface(model := tiny(family), 2, 150, "bfloat16")
    assert_as_right_as_pytorch(serve(*module), model, "bfloat16", [(2, 150)])


@pytest.mark.parametrize(
    ("family", "exporter"),
    [
        ("modernbert", "torchscript"),
        ("qwen3", "torchscript"),
        ("gemma", "dynamo"),
        ("deberta", "dynamo"),
    ],
)
def test_onnx_takes_as_few_calls(family, exporter, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = tiny(family)
    inputs = models.sample_inputs(model, 2, 70)
    module = import_by(f"onnx-{exporter}", model, inputs, tmp_path, RANGES)
    assert len(last_layer(module)) <= FAMILIES[family][1]
    # The exporters give a query that sees no key another value than PyTorch does.
    inputs = models.sample_inputs(model, 3, 90)
    (expected,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    assert models.relative_error(models.serve_on_cpu(*module)(**inputs)[0], expected) < 4e-3


class Pooled(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, ids, mask):
        hidden = self.encoder(input_ids=ids, attention_mask=mask)[0]
        mean = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        positions, rows = torch.arange(mask.shape[1]), torch.arange(mask.shape[0])
        return mean, hidden[rows, mask.argmax(1)], hidden[rows, (positions * mask).argmax(1)]


@pytest.mark.parametrize("family", ["modernbert", "qwen3", "gemma", "deberta"])
def test_padding_is_dropped_under_each_pooling(serve, family):
    model, positions = Pooled(tiny(family)).eval(), np.arange(150)
    mask = np.array([positions < 70, positions >= 0, positions > 140, positions % 3 != 1], "int64")
    ids = np.random.default_rng(0).integers(2, 120, mask.shape)
    tensors = torch.from_numpy(ids), torch.from_numpy(mask)
    run = serve(*from_torch(model, tensors, dtype="float16"), drop_padding=True)
    for found, expected in zip(run(ids=ids, mask=mask), model(*tensors), strict=True):
        assert models.relative_error(found, expected) < 4e-3

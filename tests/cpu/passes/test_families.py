"""Every family and every frontend reaches the same fused graph, and keeps its values."""

import pytest

from tests.support import models
from zoo.saved_models import WAYS, import_by

LAYER = [
    "dense_bias",
    "attention_mask",
    "dense_bias_residual",
    "layer_norm",
    "dense_bias_gelu",
    "dense_bias_residual",
    "layer_norm",
]
# In 16 bits, the norms are folded into the dense layers beside them.
FOLDED_LAYER = [
    "dense_moments_multiply_bias",
    "attention_mask",
    "dense_bias_subtract_multiply_etc",
    "dense_moments_multiply_bias_gelu",
    "dense_bias_subtract_multiply_etc",
]
RANGES = (1, 4), (1, 64)


def check(way, family, folder, ranges, dtype="float32"):
    """Returns the kernels of a call."""
    model = models.tiny_model(family, layers=3)
    mod, params = import_by(way, model, models.sample_inputs(model, 2, 16), folder, ranges, dtype)
    run, inputs = models.serve_on_cpu(mod, params), models.sample_inputs(model, 2, 16)
    if ranges:
        inputs = models.sample_inputs(model, 3, 11)
    limit = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 3e-2}[dtype]
    for found, expected in zip(
        run(**inputs), models.run_torch(model, inputs).values(), strict=True
    ):
        assert models.relative_error(found, expected) <= limit
    kernels = models.kernels_of(mod, params)
    assert not [name for name in kernels if name.startswith("tvm:") and "matmul" in name]
    assert len(models.kernels_of_a_script(mod, params)) == len(kernels)
    return kernels


def one_layer(kernels):
    """From the second layer's attention to the third's."""
    _, second, third = (n for n, name in enumerate(kernels) if name.startswith("attention"))
    return kernels[second - 1 : third - 1]


@pytest.mark.parametrize(
    ("family", "ranges"),
    [
        *((family, RANGES) for family in models.FAMILIES),
        *((family, None) for family in ("bert-choice", "roberta", "mpnet", "vit", "gpt2")),
    ],
)
def test_a_layer_of_each_family_is_seven_kernels(family, ranges, tmp_path):
    layer = one_layer(check("huggingface", family, tmp_path, ranges))
    assert len(layer) == len(LAYER)
    assert not [name for name in layer if name.startswith("tvm:")]


@pytest.mark.parametrize("family", ["roberta", "mpnet", "albert", "vit", "gpt2"])
def test_a_layer_in_float16_is_five_kernels(family, tmp_path):
    layer = one_layer(check("huggingface", family, tmp_path, RANGES, "float16"))
    assert len(layer) == len(FOLDED_LAYER)
    assert not [name for name in layer if name.startswith("tvm:")]


@pytest.mark.parametrize(("ranges", "dtype"), [(None, "float16"), (RANGES, "float32")])
@pytest.mark.parametrize("way", WAYS)
def test_bert_is_the_same_from_every_frontend(way, ranges, dtype, tmp_path):
    ranges = None if way == "relay-pytorch" else ranges  # It traces one shape.
    layer = one_layer(check(way, "bert", tmp_path, ranges, dtype))
    assert layer == (LAYER if dtype == "float32" else FOLDED_LAYER)


@pytest.mark.parametrize("way", ["huggingface", "onnx-torchscript", "relay-pytorch"])
def test_bfloat16(way, tmp_path):
    assert one_layer(check(way, "bert", tmp_path, None, "bfloat16")) == FOLDED_LAYER

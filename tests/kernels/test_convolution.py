"""Convolutions and pools against PyTorch in float64, alone and as whole networks."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch.nn import functional as F
from tvm.relax import op

from tests.support import models
from tvm_cutlass_byoc.frontend import from_huggingface
from zoo.encoders import random_encoder
from zoo.programs import assert_close, program, random_array

# An image and its filters, channels first, then the stride, the padding, the dilation and groups.
CASES = {
    "plain": ((2, 64, 9, 7), (40, 64, 3, 3), 1, (1, 1, 1, 1), 1, 1),
    "a stem": ((2, 3, 20, 17), (16, 3, 7, 7), 2, (3, 3, 3, 3), 1, 1),
    "uneven and dilated": ((1, 24, 11, 12), (45, 24, 2, 3), (3, 1), (0, 4, 2, 1), (2, 3), 1),
    "odd groups": ((2, 15, 6, 6), (21, 5, 3, 3), 1, (1, 1, 1, 1), 1, 3),
    "narrow groups": ((2, 128, 5, 6), (96, 4, 3, 3), 1, (1, 1, 1, 1), 1, 32),
    "wide odd groups": ((1, 201, 4, 4), (21, 67, 2, 2), 1, (1, 1, 1, 1), 1, 3),
    "a stem that leaves pixels unread": ((1, 3, 13, 12), (8, 3, 4, 5), (4, 3), (1, 0, 0, 0), 1, 1),
    "larger than the image": ((3, 8, 2, 1), (8, 8, 5, 5), 1, (2, 2, 2, 2), 1, 1),
    "one row": ((2, 16, 1, 50), (32, 16, 1, 3), (1, 2), (0, 0, 0, 0), 1, 1),
    "a long stride": ((1, 8, 21, 21), (8, 8, 1, 1), 10, (0, 0, 0, 0), 1, 1),
    "depthwise": ((2, 20, 9, 10), (20, 1, 3, 7), (2, 1), (1, 3, 0, 3), 1, 20),
    "wide depthwise": ((1, 7, 1, 60), (7, 1, 1, 11), 1, (0, 5, 0, 9), 2, 7),
}


def exact(x, w, stride, padding, dilation, groups):
    top, left, bottom, right = padding
    padded = F.pad(torch.from_numpy(x), (left, right, top, bottom))
    return F.conv2d(padded, torch.from_numpy(w), None, stride, 0, dilation, groups).numpy()


def test_each_kind_of_window_with_an_epilogue(offload):
    check_layers(offload, CASES.values())


def check_layers(offload, layers):
    """In one module, since a build costs far more than a call."""
    random, arrays, expected = np.random.default_rng(0), [], []
    for image, filters, *settings in layers:
        x = random_array(random, image, "float16")
        w = random_array(random, filters, "float16", np.prod(filters[1:]) ** -0.5)
        y = exact(x, w, *settings)
        bias, residual = (random_array(random, s, "float16") for s in ((len(w), 1, 1), y.shape))
        arrays += x, w, bias, residual
        expected.append(np.maximum(y + bias + residual, 0))

    def body(*tensors):
        quadruples = zip(*[iter(tensors)] * 4, strict=True)
        return tuple(
            op.nn.relu(op.nn.conv2d(x, w, *settings) + bias + residual)
            for (x, w, bias, residual), (_, _, *settings) in zip(quadruples, layers, strict=True)
        )

    found = offload(program(body, *(x.shape for x in arrays)))(*arrays)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, "float16")


def random_layer(random):
    """As a row of CASES. Channels may be odd, and a filter larger than its image."""
    groups, inputs, outputs = (
        int(random.choice(each)) for each in ((1, 1, 2, 5), (1, 3, 8, 33), (1, 7, 16))
    )
    window, stride, dilation = (random.integers(1, high, 2) for high in (6, 4, 3))
    size, padding = random.integers(1, 12, 2), random.integers(0, 3, 4)
    padding[2:] += np.maximum(dilation * (window - 1) + 1 - size - padding[:2] - padding[2:], 0)
    image = (int(random.integers(1, 4)), groups * inputs, *size.tolist())
    filters = (groups * outputs, inputs, *window.tolist())
    return image, filters, stride.tolist(), padding.tolist(), dilation.tolist(), groups


@pytest.mark.parametrize("seed", range(3))
def test_random_windows(offload, seed):
    random = np.random.default_rng(seed)
    check_layers(offload, [random_layer(random) for _ in range(8)])


def test_other_types(offload):
    pairs = [("bfloat16",) * 2, ("float32",) * 2, ("int8",) * 2, ("uint8", "int8"), ("uint8",) * 2]
    random, shapes, arrays = np.random.default_rng(0), [], []
    for pair, channels in zip(pairs, (16, 5, 32, 16, 3), strict=True):
        for dtype, shape in zip(pair, ((2, channels, 6, 5), (8, channels, 3, 3)), strict=True):
            shapes.append((*shape, dtype))
            low, high = (0, 256) if dtype == "uint8" else (-128, 128)
            arrays.append(random.integers(low, high, shape).astype(float))

    def body(*tensors):
        return tuple(
            op.nn.conv2d(x, w, padding=1, out_dtype="int32" if "int" in a else "float32")
            for x, w, (a, _) in zip(tensors[::2], tensors[1::2], pairs, strict=True)
        )

    found = offload(program(body, *shapes))(*arrays)
    for ours, x, w in zip(found, arrays[::2], arrays[1::2], strict=True):
        np.testing.assert_array_equal(ours, exact(x, w, 1, (1, 1, 1, 1), 1, 1))


def test_an_empty_batch(offload):
    mod = program(
        lambda x, w: op.nn.conv2d(x, w), ("batch", 8, 5, 5), (8, 8, 3, 3), bounds={"batch": (0, 2)}
    )
    assert offload(mod)(np.ones((0, 8, 5, 5)), np.ones((8, 8, 3, 3))).shape == (0, 8, 3, 3)


def test_a_dynamic_batch_and_size_through_pools(offload):
    def body(x, w):
        y = op.nn.max_pool2d(op.nn.conv2d(x, w, 2, 1), 3, 2, 1)
        return op.nn.avg_pool2d(y, 2, 1, 1, count_include_pad=True)

    bounds = {"batch": (1, 4), "height": (1, 40), "width": (1, 40)}
    run = offload(program(body, ("batch", 8, "height", "width"), (16, 8, 3, 3), bounds=bounds))
    random = np.random.default_rng(0)
    w = random_array(random, (16, 8, 3, 3), "float16", 0.1)
    for shape in ((1, 8, 1, 1), (4, 8, 40, 33), (3, 8, 7, 40)):
        x = random_array(random, shape, "float16")
        x[-1, 0, 0, 0] = np.nan if shape[0] == 3 else 1
        y = torch.from_numpy(exact(x, w, 2, (1, 1, 1, 1), 1, 1))
        found, expected = run(x, w), F.avg_pool2d(F.max_pool2d(y, 3, 2, 1), 2, 1, 1).numpy()
        np.testing.assert_allclose(found, expected, atol=4e-3)


NETWORKS = {
    "resnet": (hf.ResNetModel, {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 2]}),
    "mobilenet": (hf.MobileNetV2Model, {"depth_multiplier": 0.25, "initializer_range": 0.3}),
    "convnext": (
        hf.ConvNextModel,
        {
            "hidden_sizes": [16, 32],
            "depths": [1, 1],
            "num_stages": 2,
            "layer_scale_init_value": 0.5,
            "initializer_range": 0.1,
        },
    ),
}


def network(name):
    kind, settings = NETWORKS[name]
    torch.manual_seed(0)
    model = models.perturb(kind(kind.config_class(**settings, image_size=32)))
    for path, buffer in model.named_buffers():
        if "running" in path:
            buffer.add_(torch.rand_like(buffer))
    return model


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_as_right_as_pytorch_in_float16(serve, name):
    model = network(name)
    run = serve(*from_huggingface(model, (1, 4)))
    requests = [models.sample_inputs(model, batch, 0) for batch in (1, 3)]
    for ours, theirs in models.errors_beside_torch(run, model, requests).values():
        assert ours < 1.5 * theirs


def test_tvm_only_reads_a_resnets_image_and_writes_its_outputs():
    kernels = models.kernels_of(*from_huggingface(network("resnet"), 2))
    inner = [name for name in kernels if not name.startswith("tvm:")]
    assert kernels[1 : 1 + len(inner)] == inner
    assert set(inner) == {
        "conv2d_bias_relu",
        "max_pool",
        "dense_bias",
        "dense_bias_relu",
        "dense_bias_residual_relu",
        "conv2d_bias_residual_relu",
    }


def test_a_1d_convolution_takes_its_epilogue(serve):
    sizes = {"d_model": 64, "encoder_ffn_dim": 64, "encoder_attention_heads": 2}
    model = random_encoder("whisper", encoder_layers=1, max_source_positions=20, **sizes)
    module = from_huggingface(model, (1, 2))
    # The positions are the same for each clip, so their sum is left out of the second epilogue.
    assert models.kernels_of(*module)[1:3] == ["conv2d_bias_gelu"] * 2
    requests = [models.sample_inputs(model, 2, 0)]
    for ours, theirs in models.errors_beside_torch(serve(*module), model, requests).values():
        assert ours < 1.5 * theirs

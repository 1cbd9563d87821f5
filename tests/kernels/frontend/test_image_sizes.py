"""Images of dynamic height and width, against onnxruntime and PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from tests.support import models, resizing
from tvm_cutlass_byoc import CutlassError, compile_model, load
from tvm_cutlass_byoc.frontend import from_huggingface, from_onnx, from_torch

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    f"w{n}": RANDOM.normal(0, 1 / (3 * n), (8, 8, n, n)).astype("float32") for n in range(1, 5)
}
CONSTANTS = {**WEIGHTS, "twice": np.float32([1, 1, 2, 2])}
HALVE = "Conv<strides = [2, 2], pads = [1, 1, 1, 1]>"
NEAREST = 'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'
PYRAMID = f"""
    a = {HALVE}(x, w3) b = {HALVE}(a, w3) c = {HALVE}(b, w3)
    c2 = {NEAREST}(c, , twice) lateral = Conv(b, w1) sum = Add(c2, lateral)
    sum2 = Resize<mode = "linear">(sum, , twice) both = Concat<axis = 1>(sum2, a)
    y = Relu(both)
"""


def image(height, width, channels=8):
    return RANDOM.standard_normal((2, channels, height, width)).astype("float32")


def onnx_model(path, body, sides, outputs=("y",), dtype="float16"):
    inputs = "float[batch, 8, height, width] x"
    source = resizing.onnx_file(path / "m.onnx", body, inputs, outputs, CONSTANTS)
    return from_onnx(path / "m.onnx", {"x": [(1, 2), 8, sides, sides]}, dtype), source


def assert_close(found, expected):
    assert [y.shape for y in found] == [y.shape for y in expected]
    errors = list(map(models.relative_error, found, expected))
    assert max(errors) < 3e-3, errors


def test_a_strided_convolution_and_then_a_resize(serve, tmp_path):
    body = f"""half = {HALVE}(x, w3) near = {NEAREST}(half, , twice) y = Conv(near, w1)
        linear = Resize<mode = "linear">(half, , twice) usual = Resize(half, , twice)"""
    imported, source = onnx_model(tmp_path, body, (1, 40), ("y", "linear", "usual"))
    run = serve(*imported)
    for x in itertools.starmap(image, [(1, 2), (7, 12), (40, 33)]):
        assert_close(run(x=x), source(x=x))


def test_same_padding_with_a_stride(serve, tmp_path):
    calls = [
        f'{op}auto_pad = "SAME_{side}", strides = [{stride}, 2]>({operands})'
        for side in ("UPPER", "LOWER")
        for op, stride, operands in [
            ("Conv<", 2, "x, w3"),
            ("Conv<", 3, "x, w4"),
            ("Conv<", 2, "x, w1"),
            ("MaxPool<kernel_shape = [3, 2], ", 2, "x"),
            ("MaxPool<kernel_shape = [3, 3], ceil_mode = 1, ", 2, "x"),
            ("AveragePool<kernel_shape = [5, 3], ", 3, "x"),
            ("AveragePool<kernel_shape = [3, 3], count_include_pad = 1, ", 2, "x"),
        ]
    ]
    outputs = [f"y{number}" for number in range(len(calls))]
    body = " ".join(map("{} = {}".format, outputs, calls))
    imported, source = onnx_model(tmp_path, body, (3, 20), outputs)
    run = serve(*imported)
    for x in itertools.starmap(image, [(3, 4), (4, 3), (5, 20), (12, 9), (19, 6)]):
        assert_close(run(x=x), source(x=x))


@pytest.mark.usefixtures("size_checks")
def test_a_pyramid_is_right_wherever_its_source_runs_and_refuses_other_sizes(serve, tmp_path):
    imported, source = onnx_model(tmp_path, PYRAMID, (5, 42))
    run = serve(*imported)
    for side in range(5, 25):
        x = image(side, 40) if side % 2 else image(15, side)
        if side % 8 in (0, 7):
            assert_close(run(x=x), source(x=x))
            continue
        with pytest.raises(Exception, match=r"broadcast|mismatched"):
            source(x=x)
        with pytest.raises((CutlassError, ValueError), match=r"height|width"):
            run(x=x)


def test_a_loaded_pyramid_names_the_nearest_sizes(device, tmp_path):
    imported, source = onnx_model(tmp_path, PYRAMID, (5, 42))
    model = load(compile_model(*imported, tmp_path / "model", 90, tune=False))
    assert model.manifest.dimensions["height"] == (7, 40)
    with pytest.raises(CutlassError, match=r"where width is 10. Pad it to 15, or cut it to 8"):
        model(image(8, 10))
    x = image(23, 16)
    assert_close(model(x), source(x=x))


@pytest.mark.parametrize(
    ("sides", "cause"), [(None, "only over narrow enough ranges"), ((9, 14), "fails where")]
)
def test_a_pyramid_needs_a_range_in_which_it_runs(sides, cause, tmp_path):
    with pytest.raises(CutlassError, match=cause):
        onnx_model(tmp_path, PYRAMID, sides)


class UNet(nn.Module):
    """Its first skip connection is padded to fit, and its second must fit by itself."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))

    def forward(self, x):
        a = self.first(x)
        b = self.second(F.max_pool2d(a, 2))
        c = F.interpolate(F.avg_pool2d(b, 2), scale_factor=2) + b
        c = F.interpolate(c, scale_factor=2, mode="bilinear")
        return torch.cat([F.pad(c, (0, a.shape[3] - c.shape[3], 0, a.shape[2] % 2)), a], 1)


@pytest.mark.usefixtures("size_checks")
def test_a_pytorch_pyramid_traced_where_it_shrinks_to_one_pixel(serve):
    model = UNet().eval()
    run = serve(
        *from_torch(model, torch.ones(2, 8, 4, 4), {"x": [2, 8, (4, 30), (4, 30)]}, "float16")
    )
    for x in itertools.starmap(image, [(4, 5), (9, 28), (29, 12)]):
        assert_close(run(x=x), [model(torch.from_numpy(x)).detach().numpy()])
    with pytest.raises((CutlassError, ValueError), match="x_dim2"):
        run(x=image(6, 8))


def test_dinov2_over_ranges_that_hold_its_own_size(serve):
    config = hf.Dinov2Config(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=56
    )
    model = models.perturb(hf.Dinov2Model(config)).eval()
    run = serve(*from_huggingface(model, 2, image_size=((28, 112), (28, 112))))
    for x in (image(*sides, 3) for sides in [(56, 56), (28, 112), (100, 45)]):
        expected = model(torch.from_numpy(x)).values()
        assert_close(run(pixel_values=x), [y.detach().numpy() for y in expected])

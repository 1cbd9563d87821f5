"""Resizing picks the elements that its source picks, even at a tie."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from tvm.relax import op

from tests.support import models, resizing, torch_ops
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.frontend import from_onnx, from_relay, from_torch
from zoo.programs import program
from zoo.relay_writer import RelayWriter

# In each of these, some mode would pick another element if its steps were rounded otherwise.
TIES = [(14, 18), (14, 17), (14, 19), (14, 39), (7, 2), (7, 38), (2, 41), (2, 127), (26, 22)]
PAIRS = TIES + random.Random(0).sample(resizing.EVERY_PAIR, 200)
SCALES = (0.7, 1.2, 2.2)


@pytest.mark.parametrize("source", ["onnx", "torch"])
def test_every_mode_at_dynamic_sizes(source, serve, tmp_path):
    imported, expected = (
        resizing.onnx_model(tmp_path) if source == "onnx" else resizing.torch_model()
    )
    assert resizing.differences(serve(*imported), expected, PAIRS) == []


def test_pytorchs_nearest_for_every_pair_of_sizes():
    imported, expected = resizing.torch_model(modes=resizing.TORCH_MODES[3:5])
    assert resizing.differences(models.serve_on_cpu(*imported), expected, resizing.EVERY_PAIR) == []


def test_scales_that_are_not_whole_at_dynamic_sizes(serve, tmp_path):
    shapes, pairs = {**resizing.SHAPES, "x": [1, 1, 1, (4, 64)]}, [(n, 2) for n in range(4, 65)]
    for imported, expected in (
        resizing.onnx_model(tmp_path, shapes, SCALES, resizing.ONNX_MODES[2::12]),
        resizing.torch_model(shapes, SCALES, resizing.TORCH_MODES[:2] + resizing.TORCH_MODES[6:7]),
    ):
        assert resizing.differences(serve(*imported), expected, pairs) == []


def test_a_scale_whose_products_round_unevenly_is_refused():
    with pytest.raises(CutlassError, match=r"90 times 0.7 rounds unlike"):
        resizing.torch_model({"x": [1, 1, 1, (4, 128)]}, [0.7], resizing.TORCH_MODES[:1])


def test_onnx_at_static_sizes(serve, tmp_path):
    floor = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'
    body = f"a = Resize<{floor}>(x, , , to18) b = Resize(x, , , to17) c = Resize(z, , by)"
    weights = {"to18": np.array([18]), "to17": np.array([17]), "by": np.float32([0.7])}
    resizing.onnx_file(tmp_path / "m.onnx", body, "float[14] x, float[10] z", "abc", weights)
    x = np.arange(14, dtype="float32")
    a, b, c = serve(*from_onnx(tmp_path / "m.onnx"))(x=x, z=x[:10])
    assert (a[9], b[8], c.shape) == (7, 6, (7,))


def test_pytorch_at_static_sizes_and_on_bytes(serve):
    def forward(rows, pixels, photo):
        smooth = itertools.product(("bilinear", "bicubic"), (False, True), ((5, 7), (30, 13)))
        return (
            F.interpolate(rows, scale_factor=1.2),
            F.interpolate(pixels, (1, 2), mode="bilinear", antialias=True),
            *(F.interpolate(photo, size, mode=m, antialias=a) for m, a, size in smooth),
        )

    photo = torch.randint(256, (1, 3, 17, 22), generator=torch.Generator().manual_seed(0)).byte()
    pixels = torch.tensor([[[[0, 100, 200, 250]]]]).byte()
    inputs = {"rows": torch.arange(4.0).view(1, 1, 4, 1), "pixels": pixels, "photo": photo}
    run = serve(*from_torch(torch_ops.module_of(forward), inputs))
    found = run(**{name: x.numpy() for name, x in inputs.items()})
    assert [y.ravel().tolist() for y in found[:2]] == [[0, 1, 2, 3], [71, 207]]
    for ours, theirs in zip(found, forward(**inputs), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_relay_as_tvm_computes_it(tmp_path):
    x = resizing.inputs_for(14, 2)["x"]
    roundings = ("", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    settings = [
        {"size": [1, count], "coordinate_transformation_mode": mode, **method}
        for count, mode in itertools.product((18, 19, 28), resizing.COORDINATES[:3])
        for method in (
            {"method": "linear"},
            *({"method": "nearest_neighbor", "rounding_method": each} for each in roundings),
        )
    ]
    writer = RelayWriter()
    image = writer.input("x", x.shape)
    results = [writer("image.resize2d", image, layout="NCHW", **each) for each in settings]
    found = models.serve_on_cpu(*from_relay(*writer.save(results, tmp_path)))(x=x)

    def body(image):
        return tuple(op.image.resize2d(image, **{"rounding_method": "", **s}) for s in settings)

    mod = program(body, (*x.shape, "float32"))
    for ours, theirs in zip(
        found, models.run_llvm(mod, {mod["main"].params[0].name: x}), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)

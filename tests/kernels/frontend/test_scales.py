"""Scales and statistics are folded in fp32, and rounded last."""

import numpy as np
import pytest
import torch

from tests.support import models
from tests.support.onnx_graphs import Case, by_onnxruntime, save_together
from tvm_cutlass_byoc.frontend import from_onnx, from_torch

TINY = np.float32([1e-5, 1e-6, 1e-7, 2e-8])
RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(1, 2, (8, 4)).astype("float16").astype("float32")
IMAGE = X.reshape(2, 4, 2, 2)
ONES, EYE = np.ones(4, "float32"), np.eye(4, dtype="float32")
FILTERS = EYE[:, :, None, None]


def normalized(layer, x, weight, mean, variance, epsilon=0.0, **more):
    body = f"t = {layer} y = BatchNormalization<epsilon = {epsilon}>(t, g, b, mean, variance)"
    statistics = {"g": ONES, "b": ONES / 4, "mean": ONES * mean, "variance": ONES * variance}
    return Case(body, {"x": x}, {"w": weight, **statistics, **more})


QDQ_INPUT = "q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)"
STEP = {"s": np.float32(1 / 64), "z": np.int8(0)}
CASES = {
    "the scales of a bias": Case(
        f"""{QDQ_INPUT} w = DequantizeLinear<axis = 1>(w8, columns)
        c = DequantizeLinear<axis = 0>(b32, columns) y = Gemm(a, w, c)""",
        {"x": X * 0},
        {**STEP, "w8": np.int8(EYE), "columns": TINY, "b32": np.int32(1 / TINY)},
    ),
    "a product of two scales": Case(
        f"{QDQ_INPUT} w = DequantizeLinear<axis = 1>(w8, columns) y = MatMul(a, w)",
        {"x": X},
        {**STEP, "w8": np.full((4, 4), 127, "int8"), "columns": ONES * 2e-6},
    ),
    "a dynamic scale": Case(
        """q, s, z = DynamicQuantizeLinear(x) n = MatMulInteger(q, w8, z) f = Cast<to = 1>(n)
        both = Mul(s, columns) y = Mul(f, both)""",
        {"x": X},
        {"w8": np.full((4, 4), 63, "int8"), "columns": ONES * 2e-5},
    ),
    "a quotient before it is rounded": Case(
        "y = QuantizeLinear(x, s, z)", {"x": X}, {"s": np.float32(2**-14 * 0.9), "z": np.uint16(3)}
    ),
    "a large variance": normalized("Conv(x, w)", IMAGE * 128, FILTERS * 500, 0, 250_000),
    "a filter that overflows": normalized("Conv(x, w)", IMAGE, FILTERS * 1e6, 1e5, 1e12),
    "filters that underflow": normalized(
        "Conv(x, w)", IMAGE, np.diag(TINY)[..., None, None], 0, TINY**2
    ),
    "a dense layer that overflows": normalized("MatMul(x, w)", X, EYE * 1e6, 0, 1e12),
    "a dense layer's large sums": normalized("MatMul(x, w)", X * 128, EYE * 500, 0, 250_000),
    "a bias that the mean cancels": normalized(
        "Conv(x, w, c)", IMAGE, FILTERS, 1000.2, 1, c=ONES * 1000.7
    ),
    "a mean near the input": normalized("Identity(x)", ONES[None] * 1000, EYE, 999.8, 0.01),
    "a batch norm in steps": Case(
        "t = Sub(x, mean) root = Sqrt(variance) y = Div(t, root)",
        {"x": X * 1024},
        {"mean": ONES * -70_000, "variance": ONES * 1e9},
    ),
    "a tiny gain": Case("y = Mul(x, g)", {"x": X * 2**14}, {"g": np.float32([1, 1e-3, *TINY[2:]])}),
    "rotary frequencies": Case(
        "p = Cast<to = 1>(x) t = MatMul(p, w) both = Concat<axis = 1>(t, t) y = Cos(both)",
        {"x": np.int64([[3001], [4095]])},
        {"w": np.float32([[0.7499, 0.5623, 0.4217, 0.3162]])},
    ),
    "the angles of a time step": Case(
        "t = Mul(x, w) s = Sin(t) c = Cos(t) y = Concat<axis = 1>(s, c)",
        {"x": np.float32([[999], [731]])},
        {"w": np.float32([0.7499, 0.5623, 0.4217, 0.3162])},
    ),
}


def test_no_scale_is_rounded_early(serve, tmp_path):
    inputs = save_together(CASES.values(), path := tmp_path / "model.onnx")
    found = serve(*from_onnx(path, dtype="float16"))(**inputs)
    for name, ours, theirs in zip(CASES, found, by_onnxruntime(path, inputs), strict=True):
        tolerance = 2e-3 if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, err_msg=name)


@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16])
def test_only_a_batch_norms_vectors_stay_wide(serve, saved):
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 1), torch.nn.BatchNorm2d(8)).eval()
    model[0].weight.data.fill_(500)
    model[1].running_var.fill_(4e6)
    x = torch.from_numpy(IMAGE * 128).to(saved)
    mod, params = from_torch(model.to(saved), (x,), dtype="float16")
    assert [name for name, array in params.items() if array.dtype == "float16"] == ["0.weight"]
    (found,) = serve(mod, params)(input=x.half().numpy())
    assert models.relative_error(found, model.float()(x.float()).detach().numpy()) < 1e-3

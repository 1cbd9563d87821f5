"""Seeded draws of shapes, layouts, types and epilogue trees, against float64."""

import numpy as np
import pytest
from scipy import special
from tvm import relax
from tvm.relax import op

from zoo.programs import assert_close, program, random_array

SIZES = (1, 2, 7, 8, 24, 64, 72, 130, 256, 328)
# Each is a Relax expression and its meaning.
UNARY = {
    "relu": (op.nn.relu, lambda x: np.maximum(x, 0)),
    "gelu": (op.nn.gelu, lambda x: x * special.ndtr(x)),
    "gelu_tanh": (
        op.nn.gelu_tanh,
        lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ),
    "silu": (op.nn.silu, lambda x: x * special.expit(x)),
    "sigmoid": (op.sigmoid, special.expit),
    "tanh": (op.tanh, np.tanh),
    "clip": (lambda x: op.clip(x, -0.5, 1.5), lambda x: np.clip(x, -0.5, 1.5)),
    "negative": (op.negative, np.negative),
}
BINARY = [(op.add, np.add), (op.multiply, np.multiply), (op.maximum, np.maximum)]


def swapped(x):
    axes = list(range(relax.BlockBuilder.current().normalize(x).ty.ndim))
    return op.permute_dims(x, [*axes[:-2], axes[-1], axes[-2]])


@pytest.mark.parametrize("seed", range(24))
def test_random_gemm(offload, seed):
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    dtype = ("float16", "bfloat16", "float16", "float32", "float16", "float64")[seed % 6]
    m, n, k = (pick(SIZES[3:5] + SIZES[5::3] if seed % 2 else SIZES) for _ in range(3))
    batch = pick([(), (), (3,), (2, 3)])
    flips = random.integers(2, size=2)
    shapes = [
        (*pick([batch, batch, (1,) * len(batch)]), *((k, m) if flips[0] else (m, k))),
        (*pick([batch, ()]), *((n, k) if flips[1] else (k, n))),
    ]
    output = (*np.broadcast_shapes(shapes[0][:-2], shapes[1][:-2]), m, n)
    steps = [pick([pick(list(UNARY.values())), pick(BINARY)]) for _ in range(random.integers(5))]
    shapes += [pick([(n,), (m, 1), (), (m, n), output]) for step in steps if step in BINARY]
    also_returned = random.integers(3 * len(steps) + 1)

    def compute(side, product, sources):
        values, sources = [product], iter(sources)
        for step in steps:
            value = step[side](values[-1], *([next(sources)] if step in BINARY else []))
            values.append(value if side else relax.BlockBuilder.current().emit(value))
        return (values[-1], *values[:-1][also_returned : also_returned + 1])

    def body(a, b, *sources):
        a, b = (swapped(x) if flip else x for x, flip in zip((a, b), flips, strict=True))
        return compute(0, relax.BlockBuilder.current().emit(op.matmul(a, b)), sources)

    arrays = [
        random_array(random, s, dtype, k**-0.5 if i == 1 else 1) for i, s in enumerate(shapes)
    ]
    a, b = (x.swapaxes(-1, -2) if flip else x for x, flip in zip(arrays, flips, strict=False))
    found = offload(program(body, *shapes, dtype=dtype))(*arrays)
    for ours, expected in zip(found, compute(1, a @ b, arrays[2:]), strict=True):
        assert_close(ours, expected, dtype)


@pytest.mark.parametrize(("a", "b"), [((40, 72), (72,)), ((72,), (3, 72, 40)), ((72,), (72,))])
def test_vectors(offload, a, b):
    random = np.random.default_rng(0)
    x, y = random_array(random, a, "float16"), random_array(random, b, "float16")
    assert_close(offload(program(op.matmul, a, b))(x, y), x @ y, "float16")


def test_a_gated_product_and_hardswish(offload):
    def body(x, v, w):
        gate = relax.BlockBuilder.current().emit(op.matmul(x, v))
        three, six = (relax.const(value, "float16") for value in (3, 6))
        return gate * op.clip(gate + three, 0, 6) / six * op.matmul(x, w)

    random, shapes = np.random.default_rng(0), [(100, 64), (64, 96), (64, 96)]
    x, v, w = (random_array(random, shape, "float16", 0.5) for shape in shapes)
    expected = x @ v * np.clip(x @ v + 3, 0, 6) / 6 * (x @ w)
    assert_close(offload(program(body, *shapes))(x, v, w), expected, "float16")


@pytest.mark.parametrize(("k", "flip"), [(256, True), (256, False), (35, True)])
def test_int8_is_exact(on_kernels, k, flip):
    def body(a, b, bias):
        return op.matmul(a, swapped(b) if flip else b, out_dtype="int32") + bias

    random = np.random.default_rng(0)
    a, b, bias = (random.integers(-128, 128, shape) for shape in ((200, k), (k, 136), (136,)))
    stored = b.T if flip else b
    run = on_kernels(program(body, a.shape, stored.shape, (136, "int32"), dtype="int8"))
    np.testing.assert_array_equal(run(a, stored, bias), a @ b + bias)


@pytest.mark.parametrize("second", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("first", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_with_scales(offload, first, second):
    def body(a, b, row_scales, scale):
        product = op.matmul(op.astype(a, "float32"), swapped(op.astype(b, "float32")))
        return op.astype(product * row_scales * scale, "float16")

    random = np.random.default_rng(0)
    a, b = random_array(random, (200, 512), first), random_array(random, (136, 512), second)
    scales = random_array(random, (200, 1), "float32")
    mod = program(body, (*a.shape, first), (*b.shape, second), (200, 1), (), dtype="float32")
    assert_close(offload(mod)(a, b, scales, 0.25), a @ b.T * scales / 4, "float16")


@pytest.mark.parametrize("flip", [True, False])
@pytest.mark.parametrize(
    ("mode", "error"), [("exact", 1e-6), ("3xtf32", 5e-6), ("tf32", 1e-3), ("float16", 1e-3)]
)
def test_fp32_is_as_accurate_as_asked(on_kernels, mode, error, flip):
    random = np.random.default_rng(0)
    a, b = (random_array(random, (2, 256, 256), "float32") for _ in range(2))
    mod = program(
        lambda a, b: op.matmul(a, swapped(b) if flip else b), a.shape, b.shape, dtype="float32"
    )
    expected = a @ (b.swapaxes(1, 2) if flip else b)
    found = on_kernels(mod, float32=mode)(a, b)
    assert np.linalg.norm(found - expected) < error * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_deep_and_narrow_product_repeats_exactly(on_kernels, dtype):
    random = np.random.default_rng(0)
    a, b = (random_array(random, shape, dtype, 0.1) for shape in ((100, 8200), (8200, 72)))
    run = on_kernels(program(op.matmul, a.shape, b.shape, dtype=dtype))
    assert_close(run(a, b), a @ b, dtype)
    np.testing.assert_array_equal(run(a, b), run(a, b))


def test_every_size_is_dynamic(offload):
    def body(a, b, bias):
        return op.nn.relu(op.matmul(a, swapped(b)) + bias)

    bounds = {"b": (1, 4), "m": (1, 512), "n": (1, 512), "k": (1, 512)}
    run = offload(program(body, ("b", "m", "k"), ("b", "n", "k"), ("n",), bounds=bounds))
    random = np.random.default_rng(0)
    for batch, m, n, k in [(1, 1, 1, 1), (2, 33, 64, 128), (3, 257, 31, 64), (4, 512, 512, 77)]:
        shapes = (batch, m, k), (batch, n, k), (n,)
        a, b, bias = (random_array(random, shape, "float16") for shape in shapes)
        assert_close(run(a, b, bias), np.maximum(a @ b.swapaxes(1, 2) + bias, 0), "float16")

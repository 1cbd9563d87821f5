"""What the sweep gives the reduction kernel, against float64. All cases are one module."""

import functools

import numpy as np
import pytest

from tests.support import models
from tests.support.random_graphs import NumpyOps, RelaxOps, Tensor
from zoo.programs import assert_close, program, random_array

# The values of the dynamic dimensions in each call: odd, aligned and split, and empty.
CALLS = {"n": 3, "m": 77}, {"n": 2, "m": 40_000}, {"n": 0, "m": 8}, {"n": 300, "m": 1}


def group_norm(ops, x, gain, shift, groups=8):
    """Its mean is 30 deviations, so sums of squares about zero would lose their digits."""
    batch, pixels, channels = SHAPES["image"]
    grouped = ops.reshape(x + ops.const(30), (batch, pixels, groups, channels // groups))
    ones, zeros = (ops.const(np.full((1, 1), n)) for n in (1, 0))
    affine = (ops.broadcast_to(each, (pixels, channels // groups)) for each in (ones, zeros))
    affine = (1, 0) if isinstance(ops, NumpyOps) else affine
    y = ops.reshape(ops.layer_norm(grouped, *affine, 1e-5, (1, 3)), SHAPES["image"]) * gain + shift
    return y * ops.sigmoid(y)


def l2_norm(ops, x, axis):
    return x / ops.maximum(ops.sqrt(ops.sum(x * x, axis, keepdims=True)), ops.const(1e-4))


def masked_softmax(ops, x):
    return ops.softmax(ops.where(ops.greater(x, ops.const(-1)), x, ops.const(-np.inf)), -1)


def bilinear(ops, x):
    for axis, size, count in (2, 9, 20), (1, 7, 15):
        low, share = np.divmod(np.linspace(0, size - 1, count), 1)
        share = share.reshape(count, *[1] * (3 - axis))
        near, far = (ops.take(x, ops.const(low + n, "int64"), axis, mode="clip") for n in (0, 1))
        x = near * ops.const(1 - share) + far * ops.const(share)
    return x


def bags(ops, ids, *tables):
    rows = (
        ops.take(table, ops.reshape(ops.columns(ids, 5 * n, 5 * n + 5), (-1, 1, 5)), 0, mode="wrap")
        for n, table in enumerate(tables)
    )
    return ops.concat([ops.mean(each, 2) for each in rows], 1)


def dense_pieces(ops, x, first, second):
    halves = (ops.matmul(x, weight) * ops.const(0.125) for weight in (first, second))
    return ops.concat([next(halves), x, ops.tanh(next(halves))], -1)


def windows(ops, x, y):
    tiles = ops.permute_dims(ops.reshape(x, (6, 4, 3, 4, 8)), [0, 2, 1, 3, 4])
    return ops.reshape(tiles, (24, 12, 8)) + y


def shifted_windows(ops, x, bias):
    """Pads, rolls and cuts an image into windows, as Swin does."""
    x = ops.padded(x, [(0, 0), (0, 1), (0, 3), (0, 0)])
    for axis, size in (1, 8), (2, 12):
        x = ops.concat([ops.part(x, axis, 2, size), ops.part(x, axis, 0, 2)], axis)
    tiles = ops.permute_dims(ops.reshape(x, (-1, 2, 4, 3, 4, 24)), [0, 1, 3, 2, 4, 5])
    return ops.reshape(tiles, (-1, 16, 24)) + bias


def depth_to_space(ops, x, skip):
    tiles = ops.permute_dims(ops.reshape(x, (-1, 4, 5, 2, 2, 8)), [0, 1, 3, 2, 4, 5])
    cropped = ops.part(ops.part(ops.reshape(tiles, (-1, 8, 10, 8)), 1, 1, 8), 2, 1, 10)
    return ops.concat([skip, cropped], -1)


def stem_in_tiles(ops, x):
    x = ops.padded(ops.permute_dims(x, [0, 2, 3, 1]), [(0, 0), (1, 0), (1, 2), (0, 1)])
    return ops.permute_dims(ops.reshape(x, (-1, 6, 2, 8, 8)), [0, 1, 3, 2, 4])


SHAPES = {"image": (2, 3000, 40), "planes": ("n", 7, 9, 24), "long": (3, 70_001), "any": ("n", "m")}
IMAGE, PLANES, LONG, ANY = SHAPES.values()
# Each case's launches, its function and its inputs.
CASES = {
    "row sums": ("sum", lambda ops, x: ops.sum(ops.abs(x), -1) * ops.const(0.01), ANY),
    "long maxima": ("max", lambda ops, x: ops.max(x, -1), LONG),
    "short minima": ("min", lambda ops, x: ops.min(x, -1), PLANES),
    "one mean": ("mean", lambda ops, x: ops.mean(x * x), IMAGE),
    "squeeze": ("column_mean", lambda ops, x: ops.mean(x, (1, 2), keepdims=True), PLANES),
    "tall maxima": ("column_max", lambda ops, x, y: ops.max(x, 1) + y, IMAGE, (40,)),
    "dynamic columns": ("column_sum", lambda ops, x: ops.sum(x, 0), ANY),
    "odd columns": ("column_mean", lambda ops, x: ops.mean(x, 1), ("n", "m", 3)),
    "mean of a transpose": (
        "column_mean",
        lambda ops, x: ops.mean(ops.permute_dims(x, [0, 2, 1]), -1),
        IMAGE,
    ),
    "short softmax": ("softmax", masked_softmax, PLANES),
    "long softmax": ("softmax", lambda ops, x: masked_softmax(ops, x) * ops.const(1024), LONG),
    "dynamic log softmax": ("log_softmax", lambda ops, x: ops.log_softmax(x, -1), ANY),
    "short log softmax": ("log_softmax", lambda ops, x: ops.log_softmax(x, -1), (5, 1000)),
    "column softmax": ("column_softmax", lambda ops, x: ops.softmax(x, 1), PLANES),
    "long norm": (
        "layer_norm",
        lambda ops, *x: ops.layer_norm(*x, 1e-5),
        *(LONG, LONG[1:], LONG[1:]),
    ),
    "dynamic norm": ("rms_norm", lambda ops, *x: ops.rms_norm(*x, 1e-5), ANY, ("m",)),
    "narrow norm": (
        "layer_norm",
        lambda ops, *x: ops.layer_norm(*x, 1e-5),
        *(IMAGE, (40,), (40,)),
    ),
    "group norm": ("group_layer_norm", group_norm, IMAGE, (40,), (40,)),
    "norm of even groups": (
        "group_layer_norm",
        functools.partial(group_norm, groups=2),
        IMAGE,
        (40,),
        (40,),
    ),
    "L2 norm": ("sum", lambda ops, x: l2_norm(ops, x, -1), PLANES),
    "column L2 norm": ("column_sum", lambda ops, x: l2_norm(ops, x, 1), IMAGE),
    "excite": (
        "sigmoid_multiply",
        lambda ops, x, y: x * ops.sigmoid(y),
        *(PLANES, ("n", 1, 1, 24)),
    ),
    "dynamic map": ("tanh_residual", lambda ops, x, y: ops.tanh(x) + y, ANY, ANY),
    "transpose": ("copy", lambda ops, x: ops.permute_dims(x, [0, 2, 1]), IMAGE),
    "windows": ("take_add", windows, (24, 12, 8), (24, 12, 8)),
    "shifted windows": ("take_where_bias", shifted_windows, PLANES, (24,)),
    "depth to space": ("copy take", depth_to_space, ("n", 4, 5, 32), PLANES),
    "bilinear": ("take_multiply_add", bilinear, PLANES),
    "stem": (
        "take_where",
        lambda ops, x: ops.padded(
            ops.permute_dims(x, [0, 2, 3, 1]), [(0, 0), (0, 0), (1, 2), (0, 5)], value=2.0
        ),
        ("n", 3, 11, 13),
    ),
    "patches": (
        "take",
        lambda ops, x: ops.permute_dims(ops.reshape(x, (-1, 3, 5, 4, 6, 4)), [0, 2, 4, 1, 3, 5]),
        ("n", 3, 20, 24),
    ),
    "stem in tiles": ("take_where", stem_in_tiles, ("n", 3, 11, 13)),
    "reflection": (
        "take",
        lambda ops, x: ops.padded(x, [(0, 0), (2, 1), (0, 3), (0, 0)], "reflect"),
        PLANES,
    ),
    "bags": ("column_mean_x3", bags, ("n", 15, "int64"), (50, 16), (7, 16), (300, 16)),
    "dense pieces": (
        "dense_multiply dense_multiply_tanh copy",
        dense_pieces,
        *(("n", 33, 64), (64, 40), (64, 72)),
    ),
    "odd pieces": (
        "add_tanh add_tanh",
        lambda ops, x, y, z: ops.tanh(ops.concat([x, y], -1) + z),
        *(("n", 5, 3), ("n", 5, 8), (11,)),
    ),
    "pieces of one column": (
        "max min",
        lambda ops, x: ops.concat([f(x, -1, keepdims=True) for f in (ops.max, ops.min)], -1),
        PLANES,
    ),
}


pytestmark = pytest.mark.usefixtures("sweeps_small_tensors")


def results_of(cases, ops, tensors):
    given = iter(tensors)
    return [function(ops, *(next(given) for _ in shapes)) for _, function, *shapes in cases]


def module_of(cases, dtype):
    def body(*variables):
        return tuple(y.var for y in results_of(cases, RelaxOps(dtype), map(Tensor, variables)))

    return program(body, *(shape for case in cases for shape in case[2:]), dtype=dtype)


def arrays_for(cases, sizes, dtype):
    random = np.random.default_rng(0)
    for shape in (shape for case in cases for shape in case[2:]):
        known = [sizes.get(size, size) for size in shape]
        is_index = known[-1] == "int64"
        yield (
            random.integers(-9, 60, known[:-1]) if is_index else random_array(random, known, dtype)
        )


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_these_launches(name):
    assert models.kernels_of(module_of([CASES[name]], "float16"), {}) == CASES[name][0].split()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_every_case_has_its_values_and_repeats_its_bits(offload, dtype):
    # Other types need no second look at how elements move.
    names = [name for name in CASES if dtype == "float16" or "norm" in name or "softmax" in name]
    cases = [CASES[name] for name in names]
    run = offload(module_of(cases, dtype))
    for sizes in CALLS:
        arrays = list(arrays_for(cases, sizes, dtype))
        found, expected = run(*arrays), results_of(cases, NumpyOps(dtype), arrays)
        for name, ours, again, exact in zip(names, found, run(*arrays), expected, strict=True):
            print(name, sizes)
            np.testing.assert_array_equal(ours, again)
            assert ours.shape == exact.shape
            if exact.size:
                assert_close(ours, exact, dtype)

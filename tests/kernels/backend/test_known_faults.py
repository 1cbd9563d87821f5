"""Faults that other GEMM offload systems have shipped, each with a small input and its value."""

import numpy as np
import pytest
from numpy import ones
from numpy.testing import assert_allclose, assert_array_equal
from tvm import relax
from tvm.relax import op

from zoo.programs import program


def half(value):
    return relax.const(value, "float16")


def test_a_bias_keeps_its_axis(offload):
    def biased(x, w, v, u, rows, columns):
        return op.matmul(x, w) + rows, op.matmul(x, v) + columns, op.matmul(x, u) + half(0.5)

    run = offload(program(biased, *[(8, 8)] * 4, (8, 1), (8,)))
    ramp = np.arange(8)
    by_row, by_column, by_scalar = run(*[ones((8, 8))] * 4, ramp[:, None], ramp)
    assert_array_equal(by_row, ones((8, 8)) * (8 + ramp[:, None]))
    assert_array_equal(by_column, ones((8, 8)) * (8 + ramp))
    assert_array_equal(by_scalar, 8.5)


def test_a_residual_broadcasts(offload):
    mod = program(lambda x, w, b, r: op.matmul(x, w) + b + r, (2, 8, 8), (8, 8), (8,), (2, 1, 8))
    residual = ones((2, 1, 8)) * [[[10]], [[20]]]
    found = offload(mod)(ones((2, 8, 8)), ones((8, 8)), ones(8), residual)
    assert_array_equal(found, ones((2, 8, 8)) * [[[19]], [[29]]])


def test_a_fused_value_has_another_user(offload):
    def both(x, w):
        y = relax.BlockBuilder.current().emit(op.matmul(x, w) - half(10))
        return op.nn.relu(y), y

    rectified, plain = offload(program(both, (8, 8), (8, 8)))(ones((8, 8)), ones((8, 8)))
    assert_array_equal(rectified, 0)
    assert_array_equal(plain, -2)


def test_equal_layers_keep_their_own_constants(offload):
    mod = program(lambda x, v, w: op.matmul(op.matmul(x, v), w), *[(8, 8)] * 3)
    identity = np.eye(8, dtype="float16")
    assert_array_equal(offload(mod, {"x1": 2 * identity, "x2": 3 * identity})(ones((8, 8))), 6)


def test_a_permute_is_not_always_a_transpose(offload):
    mod = program(lambda x, w: op.matmul(x, op.permute_dims(w, [0, 1])), (1, 8), (8, 8))
    found = offload(mod)(np.arange(8)[None], np.roll(np.eye(8), 1, axis=1))
    assert_array_equal(found, [[7, 0, 1, 2, 3, 4, 5, 6]])


def test_the_batch_is_an_expression(offload):
    run = offload(program(op.matmul, ("n", 3, 32, 8), (8, 16)))
    for n in (1, 5):
        assert_array_equal(run(ones((n, 3, 32, 8)), ones((8, 16))), np.full((n, 3, 32, 16), 8))


def test_the_batch_outgrows_grid_z(on_kernels):
    run = on_kernels(program(op.matmul, ("b", 16, 8), ("b", 8, 16), bounds={"b": (65535, 65537)}))
    for batch in (65535, 65536, 65537):
        values = (np.arange(batch) % 7)[:, None, None]
        found = run(np.broadcast_to(values, (batch, 16, 8)), ones((batch, 8, 16), "float16"))
        assert (found == 8 * values).all()


@pytest.mark.parametrize(("k", "n"), [(7, 8), (768, 2)])
def test_any_alignment(on_kernels, k, n):
    found = on_kernels(program(op.matmul, (8, k), (k, n)))(ones((8, k)), ones((k, n)))
    assert_array_equal(found, np.full((8, n), k))


def test_an_operand_starts_one_element_into_its_buffer(offload):
    def shifted(x, w):
        return op.matmul(op.reshape(op.strided_slice(x, [0], [1], [65]), (8, 8)), w)

    found = offload(program(shifted, (65,), (8, 8)))(np.arange(65), np.eye(8))
    assert_array_equal(found, np.arange(1, 65).reshape(8, 8))


def test_empty_dimensions(offload):
    run = offload(program(lambda x, w: op.matmul(x, w) + half(3), ("m", "k"), ("k", 8)))
    assert run(ones((0, 8)), ones((8, 8))).shape == (0, 8)
    assert_array_equal(run(ones((4, 0)), ones((0, 8))), np.full((4, 8), 3))


def test_sums_are_kept_in_fp32(on_kernels):
    row = np.array([[256] * 2048 + [-256] * 2047 + [-255]])
    assert_array_equal(
        on_kernels(program(op.matmul, (1, 4096), (4096, 8)))(row, ones((4096, 8))), 1
    )


@pytest.mark.parametrize(("gelu", "value"), [(op.nn.gelu, -0.00405), (op.nn.gelu_tanh, -0.003637)])
def test_the_two_gelus_differ(offload, gelu, value):
    run = offload(program(lambda x, w: gelu(op.matmul(x, w)), (8, 8), (8, 8)))
    assert_allclose(run(-3 * np.eye(8), ones((8, 8))), value, atol=2e-5)


def test_a_norm_neither_overflows_nor_has_its_own_epsilon(on_kernels):
    def norm(x, gain, shift):
        return op.nn.layer_norm(x, gain, shift, axes=[-1], epsilon=1e-12)

    signs = np.resize([1, -1], (2, 768))
    run = on_kernels(program(norm, (2, 768), (768,), (768,)))
    assert_array_equal(run(signs * [[300], [2**-10]], ones(768), np.zeros(768)), signs)


def attend(offload, keys, heads, masks=(), **attributes):
    """Q = K = 0 and V[j] = j, so each query gets the mean of the positions that it sees."""
    shape = (1, keys, heads, 64)
    shapes = [shape] * 3 + [(1, 1, 1, keys)] * bool(masks)
    run = offload(program(lambda *tensors: op.nn.attention(*tensors, **attributes), *shapes))
    tensors = np.zeros(shape), np.zeros(shape), ones(shape) * np.arange(keys)[:, None, None]
    return [run(*tensors, mask.reshape(1, 1, 1, keys)) for mask in masks] or run(*tensors)


def test_a_masked_block_gives_no_nan(on_kernels):
    masks = [np.where(np.arange(256) < 128, low, 0) for low in (-np.inf, -65504)]
    assert_array_equal(attend(on_kernels, 256, 2, masks), 191.5)


def test_an_unaligned_mask(on_kernels):
    assert_array_equal(attend(on_kernels, 43, 2, [np.where(np.arange(43) < 41, 0, -np.inf)]), 20)


def test_positions_and_heads_are_not_swapped(offload):
    assert_array_equal(attend(offload, 4, 4), 1.5)
    means = ones((1, 4, 4, 64)) * np.array([0, 0.5, 1, 1.5])[:, None, None]
    assert_array_equal(attend(offload, 4, 4, causal_mask="TopLeft"), means)


def test_bottom_right_with_more_queries_than_keys_means_what_relax_says(offload):
    shapes = [(1, 4, 1, 64), *[(1, 2, 1, 64)] * 2]
    run = offload(program(lambda *x: op.nn.attention(*x, causal_mask="BottomRight"), *shapes))
    values = ones(shapes[2]) * np.array([1, 2])[:, None, None]
    assert_array_equal(run(np.zeros(shapes[0]), np.zeros(shapes[1]), values), 1.5)


def test_an_activation_follows_the_whole_sum(on_kernels):
    mod = program(lambda x, w: op.nn.relu(op.matmul(x, w) + half(1)), (8, 8192), (8192, 8))
    rows = ones((8, 1)) * np.repeat([1, -1], 4096)
    assert_array_equal(on_kernels(mod, split_k_slices=[2, 4])(rows, ones((8192, 8))), 1)

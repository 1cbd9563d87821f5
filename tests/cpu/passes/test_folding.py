"""A LayerNorm is folded into its neighbours where that saves its kernel, and keeps its values."""

import numpy as np
import pytest
from tvm.relax import op

from tests.support import models
from zoo.programs import program, random_array

ROWS, WIDTH = 9, 64
SHAPES = [(ROWS, WIDTH), *[(WIDTH, WIDTH)] * 3, *[(WIDTH,)] * 3]


def block(x, first, second, third, bias, gain, shift):
    normed = op.nn.layer_norm(op.linear(x, first, bias), gain, shift, [-1])
    return op.linear(op.nn.relu(op.linear(normed, second, bias)), third) + normed, normed


def exact(x, first, second, third, bias, gain, shift):
    y = x @ first.T + bias
    normed = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-5)
    normed = normed * gain + shift
    return np.maximum(normed @ second.T + bias, 0) @ third.T + normed


def served(body, offset=0, num_input=1):
    """The kernels of a call, and the error of its first output. `offset` moves each row's mean."""
    random = np.random.default_rng(0)
    arrays = [random_array(random, s, "float16", 1 / 8 if s[0] == s[-1] else 1) for s in SHAPES]
    arrays[4] += offset
    values = {f"x{n}": array.astype("float16") for n, array in enumerate(arrays)}
    params = dict(list(values.items())[num_input:])
    mod = program(body, *SHAPES, num_input=num_input)
    found = models.serve_on_cpu(mod, params)(**values)[0]
    expected = exact(*(value.astype(float) for value in values.values()))
    return models.kernels_of(mod, params), models.relative_error(found, expected)


@pytest.mark.parametrize("offset", [0, 8])
def test_folding_is_as_accurate_as_the_norm_itself(offset):
    kernels, error = served(lambda *tensors: block(*tensors)[0], offset)
    assert len(kernels) == 3
    assert "moments" in kernels[1]
    assert error <= 1.5 * served(block, offset)[1]


def test_a_norm_that_is_also_an_output_keeps_its_kernel():
    kernels, error = served(block)
    assert "layer_norm" in kernels
    assert error < 2e-3


def test_a_norm_before_a_matrix_that_is_an_input_keeps_its_kernel():
    kernels, error = served(lambda *tensors: block(*tensors)[0], num_input=3)
    assert "layer_norm" in kernels
    assert error < 2e-3

"""A row of the op table is all that an activation needs. Softplus is named nowhere else."""

import functools

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

from tests.support import models
from zoo.programs import assert_close, program, random_array

softplus = functools.partial(op.nn.softplus, beta=2.0, threshold=10.0)


def exact(x):
    return np.logaddexp(0, 2 * x) / 2


def test_an_activation_is_computed_on_constants_lifted_with_weights_and_fused(serve):
    offsets = np.linspace(-3, 9, 64).astype("float16")

    def body(x, weight):
        return softplus(op.linear(x, softplus(weight)) + softplus(relax.const(offsets)))

    random = np.random.default_rng(0)
    x, weight = (random_array(random, shape, "float16") for shape in [(24, 32), (64, 32)])
    mod, params = program(body, x.shape, weight.shape, num_input=1), {"x1": weight.astype("half")}
    assert models.kernels_of(mod, params) == ["dense_bias_softplus"]
    (found,) = serve(mod, params)(x0=x.astype("half"))
    expected = exact(x @ exact(weight).T + exact(offsets.astype(float)))
    assert models.relative_error(found, expected) < 1e-3


def test_an_activation_is_carried_through_a_folded_norm(serve):
    def body(x, first, second, gain, shift):
        normed = op.nn.layer_norm(op.linear(x, first), gain, shift, [-1])
        return softplus(op.linear(normed, second))

    shapes, random = [(24, 64), (64, 64), (64, 64), (64,), (64,)], np.random.default_rng(0)
    x, *weights = (random_array(random, shape, "float16", 0.3) for shape in shapes)
    mod = program(body, *shapes, num_input=1)
    params = {f"x{number}": each.astype("half") for number, each in enumerate(weights, 1)}
    assert models.kernels_of(mod, params) == ["dense", "dense_moments_multiply_bias_softplus"]
    first, second, gain, shift = weights
    y = x @ first.T
    normed = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-5)
    (found,) = serve(mod, params)(x0=x.astype("half"))
    assert_close(found.astype(float), exact((normed * gain + shift) @ second.T), "float16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_round_goes_to_even_in_16_bits(serve, dtype):
    x = np.array([0.5, 1.5, 2.5, -0.75], dtype)
    (found,) = serve(program(op.round, (4, dtype), num_input=1), {})(x0=x)
    assert found.astype(float).tolist() == [0, 2, 2, -1]

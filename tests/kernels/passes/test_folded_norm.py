"""A folded LayerNorm is as accurate as the norm's own kernel, whatever its rows' statistics are."""

import numpy as np
import pytest
from tvm.relax import op

from tests.support import models
from zoo.programs import program

ROWS, WIDTH, EPSILON = 32, 768, 1e-12
SHAPES = [(ROWS, WIDTH), *[(WIDTH, WIDTH)] * 2, (ROWS, 1), *[(WIDTH,)] * 2]
MEANS = (0, 1, 10, 50, 100)  # In deviations.


def block(x, first, second, means, gain, shift):
    normed = op.nn.layer_norm(op.linear(x, first) + means, gain, shift, [-1], epsilon=EPSILON)
    return op.linear(normed, second), normed


def exact(x, first, second, means, gain, shift):
    y = x @ first.T + means
    normed = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + EPSILON)
    return (normed * gain + shift) @ second.T


def modules(dtype):
    """The folded model, and one whose norm is also an output and so keeps its kernel."""

    def reordered(x, means, first, second, gain, shift):
        return block(x, first, second, means, gain, shift)

    shapes = [SHAPES[0], SHAPES[3], *SHAPES[1:3], *SHAPES[4:]]
    bodies = (lambda *tensors: reordered(*tensors)[0], reordered)
    return [program(body, *shapes, dtype=dtype, num_input=2) for body in bodies]


@pytest.mark.parametrize(
    ("dtype", "gains", "weights"),
    [
        ("float16", "ones", "normal"),
        ("float16", "perturbed", "normal"),
        ("float16", "ones", "signs"),
        ("bfloat16", "ones", "normal"),
    ],
)
def test_no_mean_leaks_through_the_folded_matrix(serve, dtype, gains, weights):
    random = np.random.default_rng(0)
    x, first, second, _, gain, shift = (random.standard_normal(shape) for shape in SHAPES)
    second = np.sign(second) if weights == "signs" else second
    gain = 1 + 0.1 * gain * (gains == "perturbed")
    x, first, second, gain, shift = (
        array.astype(dtype) for array in (x, first / WIDTH**0.5, second / 32, gain, shift / 10)
    )
    params = {"x2": first, "x3": second, "x4": gain, "x5": shift}
    folded, unfolded = modules(dtype)
    assert "layer_norm" not in models.kernels_of(folded, params)
    requests = [(x, np.full((ROWS, 1), mean, dtype)) for mean in MEANS]
    requests.append((0 * x, random.uniform(-100, 100, (ROWS, 1)).astype(dtype)))  # Constant rows.

    def errors(mod):
        run = serve(mod, params)
        for x, means in requests:
            wide = (array.astype(float) for array in (x, first, second, means, gain, shift))
            yield models.relative_error(run(x0=x, x1=means)[0], exact(*wide))

    ratios = np.divide(list(errors(folded)), list(errors(unfolded)))
    print(
        f"{dtype}, gains {gains}, weights {weights}: folded over unfolded error {ratios.round(2)}"
    )
    assert ratios.max() <= 1.5

"""Norms on random data, against float64."""

import numpy as np
import pytest
from tvm.relax import op

from tests.support import models
from zoo.programs import assert_close, program, random_array


def normalized(x, gain, shift):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + shift


@pytest.mark.parametrize(
    ("dtype", "width"), [("float16", 1024), ("float16", 77), ("bfloat16", 5120), ("float32", 312)]
)
def test_add_and_layer_norm(offload, dtype, width):
    random, shapes = np.random.default_rng(0), [(3, 7, width), (7, width), (width,), (width,)]
    x, y, gain, shift = (random_array(random, shape, dtype) for shape in shapes)
    mod = program(lambda x, y, *rest: op.nn.layer_norm(x + y, *rest, [-1]), *shapes, dtype=dtype)
    assert_close(offload(mod)(x, y, gain, shift), normalized(x + y, gain, shift), dtype)


@pytest.mark.parametrize(("rows", "width"), [(5, 77), (300, 256)])
def test_a_dense_layer_finds_the_moments_of_its_rows(serve, rows, width):
    def body(x, identity, weight, gain, shift):
        normed = op.nn.layer_norm(op.linear(x, identity), gain, shift, [-1])
        return op.linear(op.nn.relu(op.linear(normed, weight)), identity) + normed

    random, shapes = np.random.default_rng(0), [(rows, width), (width, width), (width,), (width,)]
    x, weight, gain, shift = (random_array(random, shape, "float16") for shape in shapes)
    # From a constant row, through means of a thousand deviations, to one of a tenth.
    x = (x * np.geomspace(1e-5, 30, rows)[:, None] + 3.3).astype("float16")
    arrays = np.eye(width), weight / 16, gain, shift
    params = {f"x{n}": array.astype("float16") for n, array in enumerate(arrays, start=1)}
    mod = program(body, x.shape, *(array.shape for array in arrays), num_input=1)
    assert "layer_norm" not in models.kernels_of(mod, params)
    normed = normalized(x.astype(float), gain, shift)
    expected = np.maximum(normed @ weight.T / 16, 0) + normed
    assert_close(serve(mod, params)(x0=x)[0], expected, "float16")


def test_rms_norm(offload):
    random = np.random.default_rng(0)
    x, gain = (random_array(random, shape, "float16") for shape in ((9, 384), (384,)))
    run = offload(program(lambda x, gain: op.nn.rms_norm(x, gain, [-1]), ("n", 384), (384,)))
    expected = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * gain
    assert_close(run(x, gain), expected, "float16")


def test_embeddings_and_their_norm(offload):
    def body(ids, words, positions, gain, shift):
        return op.nn.layer_norm(op.take(words, ids, axis=0) + positions, gain, shift, [-1])

    random, shapes = np.random.default_rng(0), [(50, 128), (9, 128), (128,), (128,)]
    words, positions, *rest = (random_array(random, shape, "float16") for shape in shapes)
    ids = random.integers(50, size=(2, 9))
    found = offload(program(body, (2, 9, "int64"), *shapes))(ids, words, positions, *rest)
    assert_close(found, normalized(words[ids] + positions, *rest), "float16")

"""Each spelling of a function becomes one op, and whatever only looks like it keeps its values."""

import math

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

from tests.support import models
from tvm_cutlass_byoc import explain, num_cutlass_partitions, partition_for_cutlass
from tvm_cutlass_byoc.passes.simplify.order import rewrite
from zoo.programs import program

ROOT_2 = math.sqrt(2)


def c(value):
    return relax.const(value, "float32")


def tanh_gelu(x, cubic=0.044715):
    inner = c(math.sqrt(2 / math.pi)) * (x + c(cubic) * op.power(x, c(3)))
    return c(0.5) * x * (c(1) + op.tanh(inner))


def norm(x, gain, shift, axis=-1, centred=True):
    centre = x - op.mean(x, axis, keepdims=True)
    variance = op.mean(op.power(centre if centred else x, c(2)), axis, keepdims=True)
    return centre / op.sqrt(variance + c(1e-3)) * gain + shift


def attention(q, k, v, mask, axis=-1, split_scale=False):
    if split_scale:
        scores = op.matmul(q * c(0.5), op.permute_dims(k, [0, 1, 3, 2]) * c(0.5))
    else:
        scores = op.matmul(q, op.permute_dims(k, [0, 1, 3, 2])) / c(4)
    return op.matmul(op.nn.softmax(scores + mask, axis), v)


X, NORM = [(8, 8)], [(8, 8), (8,), (8,)]
HEADS = [*[(2, 3, 8, 16)] * 3, (2, 1, 1, 8)]
# The function, its arguments' shapes, the op, and whether the rewrites should find that op.
CASES = {
    "gelu, divided": (lambda x: x * (op.erf(x / c(ROOT_2)) + c(1)) * c(0.5), X, "nn.gelu", True),
    "gelu, multiplied": (
        lambda x: x * (c(0.5) + c(0.5) * op.erf(c(1 / ROOT_2) * x)),
        X,
        "nn.gelu",
        True,
    ),
    "another width": (lambda x: x * (op.erf(x / c(1.5)) + c(1)) * c(0.5), X, "nn.gelu", False),
    "another argument": (
        lambda x, y: y * (op.erf(x / c(ROOT_2)) + c(1)) * c(0.5),
        X * 2,
        "nn.gelu",
        False,
    ),
    "tanh gelu": (tanh_gelu, X, "nn.gelu_tanh", True),
    "another cubic": (lambda x: tanh_gelu(x, 0.05), X, "nn.gelu_tanh", False),
    "silu": (lambda x: op.sigmoid(x) * x, X, "nn.silu", True),
    "norm": (norm, NORM, "nn.layer_norm", True),
    "over the first axis": (lambda *x: norm(*x, axis=0), NORM, "nn.layer_norm", False),
    "not centred": (lambda *x: norm(*x, centred=False), NORM, "nn.layer_norm", False),
    "attention": (attention, HEADS, "nn.attention_bias", True),
    "split scale": (lambda *x: attention(*x, split_scale=True), HEADS, "nn.attention_bias", True),
    "over the queries": (lambda *x: attention(*x, axis=-2), HEADS, "nn.attention_bias", False),
}


@pytest.mark.parametrize("case", CASES)
def test_spelling(case):
    body, shapes, name, is_found = CASES[case]
    mod = program(body, *shapes, dtype="float32")
    rewritten, random = rewrite(mod), np.random.default_rng(0)
    assert models.count_ops(rewritten)[name] == is_found
    values = {f"x{n}": random.standard_normal(shape) for n, shape in enumerate(shapes)}
    (found,), (expected,) = models.run_llvm(rewritten, values), models.run_llvm(mod, values)
    assert models.relative_error(found, expected) < 1e-5


def test_what_no_kernel_takes_stays_with_tvm_and_says_why():
    mod = partition_for_cutlass(program(op.matmul, (4, 8), (8, 2), dtype="int32"))
    assert num_cutlass_partitions(mod) == 0
    assert "matmul(int32[4, 8], int32[8, 2]): no kernel multiplies int32" in str(explain(mod))
    (found,) = models.run_llvm(mod, {"x0": np.ones((4, 8)), "x1": np.ones((8, 2))})
    assert (found == 8).all()

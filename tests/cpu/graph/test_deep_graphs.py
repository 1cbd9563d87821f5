"""No stage recurses along a chain of ops, or follows each of the paths through a shared one."""

import inspect
import sys

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

from tests.support import models
from tvm_cutlass_byoc.backend.manifest import signature
from tvm_cutlass_byoc.workloads import Attention, Window
from zoo.programs import program

STEPS, TOKENS = 250, 8
PARAMS = {"x2": np.random.default_rng(0).normal(0, 0.2, (32, 32)).astype("float16")}


def const(value, dtype="float16"):
    return relax.const(value, dtype)


def repeat(step, x):
    for number in range(STEPS):
        x = relax.BlockBuilder.current().emit(step(x, number))
    return x


def near():
    positions = op.arange(0, TOKENS, 1, "int64")
    return op.abs(positions - op.reshape(positions, (TOKENS, 1))) < const(3, "int64")


def heads(x, w):
    return op.reshape(op.matmul(x, w), (2, TOKENS, 2, 16))


def attend(x, w, bias):
    return op.nn.attention(*[heads(x, w)] * 3, op.broadcast_to(bias, (2, 2, TOKENS, TOKENS)))


def hide(keep):
    return op.where(keep, const(0), const(-np.inf))


def conditions(x, ids, w):
    def step(keep, number):
        differs = op.not_equal(ids, const(number + 1, "int64"))
        return op.logical_and(keep, op.reshape(differs, (2, 1, 1, TOKENS)))

    return attend(x, w, hide(repeat(step, near())))


def shared_biases(x, ids, w):
    return attend(x, w, repeat(lambda bias, _: bias + bias, hide(near())))


def steps_by_distance(x, ids, w):
    return attend(x, w, repeat(lambda bias, _: op.tanh(bias), op.astype(near(), "float16")))


def slices(x, ids, w):
    rows = op.matmul(op.tile(x, [STEPS, 1, 1]), w)
    return op.matmul(repeat(lambda y, _: op.strided_slice(y, [0], [1], [2 * STEPS]), rows), w)


def mixed_columns(x, ids, w):
    mixed = repeat(lambda y, _: y + op.flip(y, -1), heads(x, w))
    return op.nn.attention(mixed, mixed, heads(x, w))


def shifted_ids(x, ids, w):
    return op.take(w, repeat(lambda y, number: y + const((-1) ** number, "int64"), ids), axis=0)


def module_of(body):
    return program(body, (2, TOKENS, 32), (2, TOKENS, "int64"), (32, 32), num_input=2)


@pytest.fixture
def short_stack():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + STEPS - 20)
    yield
    sys.setrecursionlimit(limit)


@pytest.mark.parametrize(
    "body", [conditions, shared_biases, steps_by_distance, slices, mixed_columns, shifted_ids]
)
def test_a_chain_is_longer_than_the_stack(body, short_stack):
    mod = module_of(body)
    (output,) = signature.describe(mod["main"], PARAMS, 90).outputs
    compiled = models.compiled(mod, PARAMS, before="choose_kernels").to_relax()
    assert tuple(map(int, compiled["main"].ret_ty.shape)) == output.shape


def test_a_mask_of_many_conditions_is_still_a_window():
    workloads = models.workloads_in(module_of(conditions), PARAMS)
    (mask,) = (each.mask for each in workloads if isinstance(each, Attention))
    assert (mask.bias_kind, mask.window) == ("PerKey", Window(2, 2))

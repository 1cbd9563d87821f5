"""Partitions that TVM's own `partition_for_cutlass` made."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special
from tvm.relax import op
from tvm.relax.backend.cuda.cutlass import partition_for_cutlass

from samples import programs
from samples.programs import assert_close, program, random_array


def attend(q, k, v, bias=0):
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1]) + bias
    return np.einsum("bhqk,bkhd->bqhd", special.softmax(scores, -1), v)


def stacked_attention(qkv):
    parts = op.split(qkv, [32, 64], axis=2)
    return op.nn.attention(*(op.reshape(parts[n], (2, 9, 2, 16)) for n in range(3)))


def normalize(x, gain, shift):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + shift


HEADS = [(2, 9, 2, 16)] * 3
CASES = {
    "matmul": (op.matmul, np.matmul, [(5, 16), (16, 8)]),
    "dynamic": (op.matmul, np.matmul, [("n", 5, 16), (16, 8)]),
    "bias, relu and residual": (
        lambda x, w, b, r: op.nn.relu(op.linear(x, w, b) + r),
        lambda x, w, b, r: np.maximum(x @ w.T + b + r, 0),
        [(5, 16), (8, 16), (8,), (5, 8)],
    ),
    "compound size": (
        lambda x, w: op.matmul(op.reshape(x, (x.ty.shape[0] * 5, 16)), w),
        lambda x, w: x.reshape(-1, 16) @ w,
        [("n", 5, 16), (16, 8)],
    ),
    "attention": (op.nn.attention, attend, HEADS),
    "dynamic attention": (op.nn.attention, attend, [("n", 9, 2, 16)] * 3),
    "attention with a bias": (op.nn.attention_bias, attend, [*HEADS, (2, 2, 9, 9)]),
    "stacked attention": (
        stacked_attention,
        lambda qkv: attend(*(x.reshape(2, 9, 2, 16) for x in np.split(qkv, 3, -1))),
        [(2, 9, 96)],
    ),
    "convolution": (
        lambda x, w: op.nn.conv2d(x, w, data_layout="NHWC", kernel_layout="OHWI"),
        lambda x, w: np.einsum("nyxchw,ohwc->nyxo", sliding_window_view(x, (2, 3), (1, 2)), w),
        [(2, 5, 6, 8), (12, 2, 3, 8)],
    ),
    "layer norm": (lambda *xgb: op.nn.layer_norm(*xgb, -1), normalize, [(3, 5, 64), (64,), (64,)]),
}


@pytest.mark.parametrize(
    "build", [programs.with_references, pytest.param(programs.on_gpu, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("case", CASES)
def test_tvms_partitions_run(case, build):
    body, expected, shapes = CASES[case]
    mod = partition_for_cutlass(program(body, *shapes))
    assert any("Codegen" in function.attrs for function in mod.functions.values())
    random = np.random.default_rng(0)
    arrays = [random_array(random, [3 if n == "n" else n for n in s], "float16") for s in shapes]
    assert_close(build(mod)(*arrays), expected(*arrays), "float16")


def test_attention_gets_the_workspace_that_scripts_expect():
    (block,) = partition_for_cutlass(program(op.nn.attention, *HEADS))["main"].body.blocks
    assert [str(binding.var.ty.dtype) for binding in block.bindings] == ["uint8", "float16"]


def test_a_partition_that_no_kernel_takes_goes_back_to_tvm():
    def body(q, k, v, w):
        return op.matmul(op.nn.attention(q, k, v), w)

    shapes = [*[(2, 5, 2, 512)] * 3, (512, 8)]
    with pytest.warns(UserWarning, match=r"TVM will compile a cutlass\.attention.*at most 256"):
        mod = partition_for_cutlass(program(body, *shapes))
    assert sum("Codegen" in function.attrs for function in mod.functions.values()) == 1
    random = np.random.default_rng(0)
    *heads, w = (random_array(random, shape, "float16") for shape in shapes)
    assert_close(programs.with_references(mod)(*heads, w), attend(*heads) @ w, "float16")

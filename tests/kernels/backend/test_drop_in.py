"""Partitions that TVM's own `partition_for_cutlass` made."""

import numpy as np
import pytest
import tvm
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special
from tvm import relax, te
from tvm.relax import op
from tvm.relax.backend.cuda.cutlass import partition_for_cutlass

from tvm_cutlass_byoc.backend.partitions import partitions, read_workload
from zoo import programs
from zoo.programs import assert_close, program, random_array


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


on_each_side = pytest.mark.parametrize(
    "build", [programs.with_references, pytest.param(programs.on_gpu, marks=pytest.mark.gpu)]
)


@on_each_side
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


def in_tir(name, compute, *tensors):
    return relax.BlockBuilder.current().emit_te(compute, *tensors, primfunc_name_hint=name)


def decoder(bits, first_half=0):
    def decode(packed, scales):
        k, n = packed.shape[0], scales.shape[1]

        def weight(i, j):
            value = packed[i, j // (8 // bits)].astype("int32")
            if bits == 4:
                value = value << 28 - 4 * ((j + first_half) % 2).astype("int32") >> 28
            return value.astype("float16") * scales[i // (k // scales.shape[0]), j]

        return te.compute((k, n), weight)

    return lambda x, packed, scales: op.matmul(x, in_tir("decode", decode, packed, scales))


def decoding_case(bits, groups, first_half=0):
    random = np.random.default_rng(0)
    values = random.integers(-(1 << bits - 1), 1 << bits - 1, (128, 64))
    low, high = values[:, first_half::2], values[:, 1 - first_half :: 2]
    packed = values if bits == 8 else low % 16 + 16 * high
    x, scales = (
        random_array(random, shape, "float16", 0.1) for shape in ((2, 5, 128), (groups, 64))
    )
    mod = program(decoder(bits, first_half), ("n", 5, 128), (*packed.shape, "int8"), scales.shape)
    return mod, (x, packed, scales), x @ (values * np.repeat(scales, 128 // groups, 0))


@on_each_side
@pytest.mark.parametrize(("bits", "groups"), [(4, 1), (4, 2), (8, 2)])
def test_a_decoder_in_tir_runs_inside_the_gemm(build, bits, groups):
    mod, arrays, expected = decoding_case(bits, groups)
    mod = partition_for_cutlass(mod)
    assert [read_workload(function).bits for _, function in partitions(mod)] == [bits]
    assert_close(build(mod)(*arrays), expected, "float16")


def test_a_decoder_of_another_layout_is_not_taken_at_its_name():
    mod, arrays, expected = decoding_case(4, 1, first_half=1)
    with pytest.warns(UserWarning, match="decode does not compute what"):
        mod = partition_for_cutlass(mod)
    assert_close(programs.with_references(mod)(*arrays), expected, "float16")


def test_preprocessing_leaves_weights_as_they_are():
    packed = np.arange(12, dtype="int8").reshape(3, 4)
    found = tvm.get_global_func("cutlass.ft_preprocess_weight")(
        tvm.runtime.tensor(packed), 80, True
    )
    np.testing.assert_array_equal(found.numpy(), packed)


def tir_norm(epsilon, offset=0, first=lambda x, at: x, count=64):
    def rms_norm(x, gain):
        k = te.reduce_axis((0, count))
        wide = te.compute(x.shape, lambda *at: first(x[at].astype("float32"), at))
        squares = te.compute(x.shape[:1], lambda i: te.sum(wide[i, k] * wide[i, k], k))
        scaled = te.compute(x.shape, lambda i, j: wide[i, j] * te.rsqrt(squares[i] / 64 + epsilon))
        return te.compute(x.shape, lambda i, j: (scaled[i, j] * (gain[j] + offset)).astype(x.dtype))

    return program(lambda *tensors: in_tir("rms_norm", rms_norm, *tensors), ("n", 64), (64,))


@on_each_side
@pytest.mark.parametrize("epsilon", [1e-6, 1e-5])
def test_an_rms_norm_in_tir_keeps_its_own_epsilon(build, epsilon):
    mod, random = partition_for_cutlass(tir_norm(epsilon)), np.random.default_rng(0)
    assert len(partitions(mod)) == 1
    x, gain = random_array(random, (5, 64), "float16", 1e-3), random_array(random, 64, "float16")
    expected = x / np.sqrt(np.mean(x * x, 1, keepdims=True) + epsilon) * gain
    assert_close(build(mod)(x, gain), expected, "float16")


def test_tvms_own_lowering_of_an_rms_norm_is_read():
    mod = program(lambda x, gain: op.nn.rms_norm(x, gain, -1, 1e-3), ("n", 3, 48), (48,))
    ((_, function),) = partitions(partition_for_cutlass(relax.transform.LegalizeOps()(mod)))
    assert read_workload(function).epsilon == pytest.approx(1e-3)


NEAR_NORMS = {
    "one added to the gain": {"offset": 1},
    "a clip": {"first": lambda x, _: te.max(te.min(x, 8.0), -8.0)},
    "a late row left out": {"first": lambda x, at: te.if_then_else(at[0] == 4, 0.0, x)},
    "no signs": {"first": lambda x, _: te.sqrt(x * x)},
    "a column left out of the sum": {"count": 63},
}


@pytest.mark.parametrize("case", NEAR_NORMS)
def test_what_is_nearly_a_norm_stays_with_tvm(case):
    with pytest.warns(UserWarning, match="TVM will compile a cutlass.rms_norm"):
        assert not partitions(partition_for_cutlass(tir_norm(1e-6, **NEAR_NORMS[case])))


def test_a_decoder_that_differs_for_one_byte_in_one_place_stays_with_tvm():
    def decode(packed, scales):
        def weight(i, j):
            differs = te.all(i == 5, j == 7, packed[i, j] == 3)
            return (packed[i, j] + differs.astype("int8")).astype("float16") * scales[j]

        return te.compute(packed.shape, weight)

    def body(x, *weight):
        return op.matmul(x, in_tir("decode", decode, *weight))

    with pytest.warns(UserWarning, match="TVM will compile a cutlass.decode"):
        assert not partitions(
            partition_for_cutlass(program(body, (4, 64), (64, 64, "int8"), (64,)))
        )

"""Weights of 8 and 4 bits under 16-bit activations, against float64."""

import numpy as np
import pytest
import torch
from tvm import relax
from tvm.relax import op

from tests.support import models
from tvm_cutlass_byoc import explain, partition_for_cutlass
from tvm_cutlass_byoc.frontend import from_torch
from tvm_cutlass_byoc.workloads.dtypes import rounded
from zoo.programs import assert_close, program, random_array, workloads_of


def halves_of(packed, rows, columns):
    """As many quantizers store them: unsigned, 8 too high, and the low half first."""
    low, high = (
        op.bitwise_and(packed, relax.const(15, "uint8")),
        op.right_shift(packed, relax.const(4, "uint8")),
    )
    both = op.concat([op.reshape(half, (rows, columns // 2, 1)) for half in (low, high)], 2)
    return op.astype(op.reshape(both, (rows, columns)), "int32") - relax.const(8, "int32")


def layer(k, n, bits, groups, is_transposed, dtype):
    """What decodes a weight, its two tensors, and its values."""
    random = np.random.default_rng(0)
    values = random.integers(-(1 << bits - 1), 1 << bits - 1, (k, n))
    scales = random_array(random, (groups, 1, n), dtype, 2**-bits * k**-0.5)
    weight = (values.reshape(groups, -1, n) * scales).reshape(k, n)
    shape, frame = (k, n), (groups, k // groups, n)
    if is_transposed:
        values, scales, shape, frame = values.T, scales.transpose(2, 0, 1), (n, k), (n, *frame[:2])
    stored = (
        values.astype("int8")
        if bits == 8
        else (values[:, ::2] + 8 + 16 * (values[:, 1::2] + 8)).astype("uint8")
    )

    def decode(packed, scales):
        integers = packed if bits == 8 else halves_of(packed, *shape)
        matrix = op.reshape(op.reshape(op.astype(integers, dtype), frame) * scales, shape)
        return op.permute_dims(matrix) if is_transposed else matrix

    return decode, (stored, rounded(scales, dtype)), weight


def shapes_of(*arrays):
    return [(*each.shape, each.dtype.name) for each in arrays]


# The dtype, M, K, N, bits, groups, and whether it is stored as [N, K].
CASES = [
    ("float16", 1, 256, 256, 8, 1, False),
    ("float16", 16, 2048, 160, 4, 16, False),
    ("float16", 200, 192, 288, 4, 6, True),
    ("bfloat16", 70, 96, 48, 8, 2, True),
    ("bfloat16", 5, 128, 64, 4, 1, False),
    ("float16", 33, 50, 38, 4, 1, False),
    ("float16", 3, 48, 7, 8, 3, True),
]


@pytest.mark.parametrize(("dtype", "m", "k", "n", "bits", "groups", "is_transposed"), CASES)
def test_a_layer_decodes_its_weights(offload, dtype, m, k, n, bits, groups, is_transposed):
    decode, weights, matrix = layer(k, n, bits, groups, is_transposed, dtype)
    random = np.random.default_rng(1)
    x, bias = (random_array(random, shape, dtype) for shape in ((m, k), (n,)))
    mod = program(
        lambda x, bias, *weights: op.nn.relu(op.matmul(x, decode(*weights)) + bias),
        *(("m", k), (n,), *shapes_of(*weights)),
        dtype=dtype,
    )
    (workload,) = workloads_of(mod)
    assert workload.bits == bits
    expected = np.maximum(x @ matrix + bias, 0)
    assert_close(offload(mod)(x, bias, *weights), expected, dtype)
    assert_close(offload(mod, {"x2": weights[0], "x3": weights[1]})(x, bias), expected, dtype)


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_stay_packed_through_a_norm_and_a_merge(serve, bits):
    decode, weights, matrix = layer(64, 96, bits, 2, True, "float16")
    ones = np.ones(64, "float16")

    def body(x, gain, *tensors):
        normed = op.nn.rms_norm(x, gain, epsilon=1e-6)
        return op.matmul(normed, decode(*tensors[:2])) + op.matmul(normed, decode(*tensors[2:]))

    mod = program(body, (9, 64), *shapes_of(ones, *weights, *weights), num_input=1)
    params = {f"x{n}": each for n, each in enumerate((ones, *weights, *weights), start=1)}
    prepared = models.compiled(mod, params).functions["main"].parameters
    largest = max(prepared, key=lambda var: np.prod([int(n) for n in var.ty.shape]))
    assert str(largest.ty.dtype) == "int8"
    assert int(largest.ty.shape[1]) % (96 * bits // 8) == 0
    x = random_array(np.random.default_rng(1), (9, 64), "float16")
    (found,) = serve(mod, params)(x0=x.astype("float16"))
    assert_close(found, 2 * x / np.sqrt(np.mean(x * x, 1, keepdims=True)) @ matrix, "float16")


@pytest.mark.parametrize(
    ("weight", "scales", "dtype", "reason"),
    [
        ((32, 16, "uint8"), (16,), "float16", "8 signed bits"),
        ((32, 16, "int8"), (32, 1), "float16", "no scale for each column"),
        ((32, 16, "int8"), (16,), "float32", "only 16-bit"),
        ((4, 8, 16, "int8"), (4, 1, 16), "float16", "multiple of 16 rows"),
    ],
)
def test_a_near_miss_is_decoded_first(weight, scales, dtype, reason):
    def body(x, w, s):
        return op.matmul(x, op.reshape(op.astype(w, dtype) * s, (32, 16)))

    report = explain(partition_for_cutlass(program(body, (4, 32), weight, scales, dtype=dtype)))
    assert reason in report.unfused[0]
    assert report.offloaded[0].startswith("cutlass.dense ")


class Int8Linear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-128, 128, (48, 64), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(48) / 100)

    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight.to(x.dtype)) * self.scales


def test_a_pytorch_buffer_of_bytes_stays_packed(serve):
    torch.manual_seed(0)
    layer, x = Int8Linear(), torch.randn(5, 64).half().float()
    module = from_torch(layer, (x,), dtype="float16")
    assert [each.bits for each in models.workloads_in(*module)] == [8]
    assert_close(serve(*module)(x=x.half().numpy())[0], layer(x).numpy(), "float16")


def test_both_sides_of_a_choice_count_towards_the_bits():
    def body(x, w):
        small = op.right_shift(w, relax.const(4, "int8"))
        return op.matmul(x, op.astype(op.where(w < relax.const(0, "int8"), small, w), "float16"))

    assert [each.bits for each in workloads_of(program(body, (4, 32), (32, 16, "int8")))] == [8]

"""The configs of each kernel, on ragged sizes, against the float64 reference."""

import numpy as np
import pytest
from tvm.relax import op

from tests.kernels.backend import test_packed_functions
from tests.kernels.passes import test_masks, test_quantized_weights, test_rotary
from tests.kernels.test_grouped_gemm import by_index
from tests.support import launcher, models
from tests.support.configs import candidates
from tvm_cutlass_byoc.backend.packed_functions import Tensor, read_call
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.workloads import GroupedGemm
from zoo.programs import program, workloads_of

A_TEST = 12  # Configs, which is as many as one run of nvcc takes.


def masked(bias):
    _, module = test_masks.imported(bias, is_dynamic=False)
    return models.workloads_in(*module)[-1]


def rotary():
    """Heads of 16 fill a tile of every width."""
    _, module = test_rotary.imported(test_rotary.halves, -1, is_dynamic=False, head=16)
    return models.workloads_in(*module)[0]


def swapped(x):
    return op.permute_dims(x, [0, 2, 1])


def with_residual(a, b, bias, residual):
    return op.matmul(a, swapped(b)) + bias + residual


def with_moments(rows, depth, width):
    """The dense layer after a folded norm."""

    def body(x, first, second, gain, shift):
        return op.linear(op.nn.layer_norm(op.linear(x, first), gain, shift, [-1]), second)

    shapes = (depth, depth), (width, depth), (depth,), (depth,)
    mod = program(body, (rows, depth), *shapes, num_input=1)
    return models.workloads_in(mod, dict.fromkeys(["x1", "x2", "x3", "x4"]))[1]


def alone(*arguments, **settings):
    (workload,) = workloads_of(program(*arguments, **settings))
    return workload


def in_fp8(a, b):
    return op.astype(op.linear(op.astype(a, "float32"), op.astype(b, "float32")), "float16")


def attention(queries, keys, groups, head, *bias, dtype="float16", **attributes):
    shapes = (2, queries, 4, head), *[(2, keys, groups, head)] * 2, *bias
    return alone(lambda *x: op.nn.attention(*x, **attributes), *shapes, dtype=dtype)


def convolution(image, filters, **attributes):
    def body(x, w, bias):
        y = op.nn.conv2d(x, w, data_layout="NHWC", kernel_layout=layout, **attributes)
        return op.nn.relu(y + bias)

    layout = attributes.pop("layout", "OHWI")
    return alone(body, image, filters, (filters[layout.index("O")],))


def grouped(family, number=0):
    """One of the two GEMMs of a mixture's experts. The first gathers its rows, and is gated."""
    module = from_huggingface(models.tiny_model(family, hidden=144, layers=1), 3, 111)
    return [w for w in models.workloads_in(*module) if isinstance(w, GroupedGemm)][number]


def block_scaled():
    arguments, expected = test_packed_functions.block_scaled(150, 3)
    given = [*arguments, expected.astype("bfloat16")]
    types = [Tensor(x.shape, str(x.dtype)) if hasattr(x, "shape") else x for x in given]
    return read_call("cutlass.groupwise_scaled_bmm_e4m3fn_e4m3fn", types)[0]


def packed(bits, groups):
    decode, weights, _ = test_quantized_weights.layer(2112, 288, bits, groups, False, "float16")
    shapes = test_quantized_weights.shapes_of(*weights)
    return alone(lambda x, *tensors: op.matmul(x, decode(*tensors)), (150, 2112), *shapes)


# Each case's workload, and how many tests share its configs. Where those are too few for all, they
# take an even sample.
CASES = {
    "residual": (
        lambda: alone(with_residual, (3, 100, 264), (3, 264, 264), (264,), (3, 100, 264)),
        20,
    ),
    "moments": (lambda: with_moments(300, 328, 264), 3),
    "moments in runs": (lambda: with_moments(5000, 72, 2600), 3),
    "rotary": (rotary, 3),
    "convolution": (
        lambda: convolution(
            (3, 17, 13, 72), (136, 3, 2, 72), strides=(2, 1), padding=(2, 1, 0, 3), dilation=(1, 2)
        ),
        3,
    ),
    "grouped convolution": (
        lambda: convolution((2, 9, 11, 128), (80, 3, 3, 64), padding=1, groups=2),
        1,
    ),
    "narrow convolution": (
        lambda: convolution((2, 21, 30, 8), (64, 7, 7, 8), strides=2, padding=(3, 0)),
        1,
    ),
    "depthwise": (
        lambda: convolution((2, 9, 19, 24), (3, 5, 24, 1), layout="HWOI", padding=2, groups=24),
        1,
    ),
    "int4 in groups": (lambda: packed(4, 66), 1),
    "int8 by column": (lambda: packed(8, 1), 1),
    "fp8": (lambda: alone(in_fp8, (200, 528, "float8_e4m3fn"), (264, 528, "float8_e5m2")), 2),
    "grouped": (lambda: grouped("gpt-oss", 1), 3),
    "gathered": (
        lambda: next(w for w in workloads_of(by_index(rows=700)) if isinstance(w, GroupedGemm)),
        2,
    ),
    "grouped and gated": (lambda: grouped("gpt-oss"), 2),
    "block-scaled": (block_scaled, 2),
    "transposed A": (
        lambda: alone(lambda a, b: op.matmul(swapped(a), swapped(b)), (2, 264, 136), (2, 72, 264)),
        1,
    ),
    "transposed B": (lambda: alone(op.matmul, (2, 136, 264), (2, 264, 200), dtype="bfloat16"), 1),
    "masked attention": (lambda: attention(333, 333, 4, 64, (2, 1, 1, 333)), 4),
    "biased attention": (lambda: attention(150, 77, 2, 32, (1, 4, 150, 77, "float32")), 2),
    "causal attention": (lambda: attention(300, 300, 1, 128, causal_mask="TopLeft"), 2),
    "wide attention": (lambda: attention(200, 200, 1, 256), 1),
    "window": (lambda: masked(test_masks.finite), 1),
    "lookups": (lambda: masked(test_masks.disentangled), 1),
    "attention from the corner": (
        lambda: attention(200, 70, 4, 80, dtype="bfloat16", causal_mask="BottomRight"),
        1,
    ),
}
PARTS = [(case, part) for case, (_, parts) in CASES.items() for part in range(parts)]


def sweep(case, part):
    make, parts = CASES[case]
    workload, options = make(), Options.parse({"threads": 1})
    configs = candidates(workload, options)
    configs = [config for config in configs if config.template(workload)]
    if case == "moments in runs":
        configs = [c for c in configs if "swizzle=1 moments" in str(c)]
    sample = np.unique(np.linspace(0, len(configs) - 1, parts * A_TEST).round().astype(int))
    return workload, [configs[index] for index in sample[part::parts]], options


def awkward_buffers(case, workload):
    arrays = launcher.random_buffers(workload)
    if case == "moments":  # A constant row, and rows whose variance cancels.
        rows = arrays[workload.a.buffer].reshape(300, -1)
        rows[:3] = np.array([[0], [1e-3], [0.1]]) * rows[:3] + 30
    if isinstance(workload, GroupedGemm):  # One group has one row, and one has none.
        arrays[workload.ends.buffer][:3] = 1, 1, 317
        arrays[workload.ends.buffer][3:] = 650
        for numbers in workload.picked.views[1:] if workload.picked else ():
            arrays[numbers.buffer] = workload.typical_values(numbers.buffer)
            arrays[numbers.buffer][5:7] = -1, 2**30
    if case == "masked attention":  # Whole blocks of keys are hidden.
        arrays[workload.mask.bias.buffer][50:300] = -np.inf
    if case in ("window", "lookups"):  # Some queries see no key.
        bias, outside = (arrays[view.buffer] for view in workload.mask.views[:2])
        bias[50:200] = outside[:] = -2e4
        for lookup in workload.mask.lookups:
            columns = arrays[lookup.columns.buffer]
            columns[:] = (np.arange(columns.size) // 2 - 140).clip(0, 15)
    return arrays


@pytest.mark.parametrize(("case", "part"), PARTS)
def test_every_config_gives_the_references_values(case, part):
    workload, configs, options = sweep(case, part)
    arrays = awkward_buffers(case, workload)
    assert launcher.wrong_configs(workload, configs, options, arrays) == {}

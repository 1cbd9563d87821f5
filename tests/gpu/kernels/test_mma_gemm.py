"""The mma.sync GEMM's configs on ragged sizes, in builds for cards that this one may stand for."""

from dataclasses import replace

import numpy as np
import pytest
from tvm.relax import op

from tests.gpu.kernels.test_every_config import (
    CASES,
    alone,
    awkward_buffers,
    with_moments,
    with_residual,
)
from tests.kernels.passes import test_rotary
from tests.support import launcher, models
from tests.support.configs import candidates
from tvm_cutlass_byoc.kernels.gemm.mma import MmaGemm
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.runtime.device import gpu_info
from zoo.programs import program


def gated():
    def body(x, gate, up):
        return op.nn.silu(op.linear(x, gate)) * op.linear(x, up)

    mod = program(body, (150, 136), (200, 136), (200, 136), num_input=1)
    return models.workloads_in(mod, dict.fromkeys(["x1", "x2"]))[-1]


def wide_rotary():
    _, module = test_rotary.imported(test_rotary.halves, -1, is_dynamic=False, head=64)
    return models.workloads_in(*module)[0]


def in_bytes(a, b):
    return op.linear(a, b, out_dtype="int32")


# Each case's workload, and the most configs that it tries.
MMA_CASES = {
    "residual": (CASES["residual"][0], 18),
    "odd columns": (lambda: alone(with_residual, (3, 100, 264), (3, 77, 264), (77,), (77,)), 3),
    "moments": (CASES["moments"][0], 6),
    "moments in runs": (CASES["moments in runs"][0], 4),
    "split with moments": (lambda: with_moments(50, 2056, 72), 5),
    "gated": (gated, 6),
    "rotary": (CASES["rotary"][0], 4),
    "wide rotary": (wide_rotary, 4),
    **{name: (CASES[name][0], 3) for name in CASES if "convolution" in name},
    **{name: (CASES[name][0], 4) for name in ("grouped", "grouped and gated")},
    "int8": (lambda: alone(in_bytes, (200, 528, "int8"), (264, 528, "uint8")), 3),
    "fp8": (CASES["fp8"][0], 3),
}


def sweep(case):
    make, count = MMA_CASES[case]
    workload, options = make(), Options(89 if case == "fp8" else 80, threads=1)
    configs = [config for config in candidates(workload, options) if isinstance(config, MmaGemm)]
    if case == "moments in runs":
        configs = [config for config in configs if config.swizzle_size == 1]
    if case == "split with moments":
        configs = [config for config in configs if config.split_k > 1]
    sample = np.unique(np.linspace(0, len(configs) - 1, count).round().astype(int))
    return workload, [configs[index] for index in sample], options


@pytest.mark.parametrize("case", MMA_CASES)
def test_each_config_gives_the_references_values(case):
    workload, configs, options = sweep(case)
    if gpu_info().sm < options.sm:
        pytest.skip("needs fp8 tensor cores")
    arrays = awkward_buffers(case, workload)
    if case == "int8":
        arrays = [np.random.default_rng(0).integers(0, 256, x.size).astype(x.dtype) for x in arrays]
    assert launcher.wrong_configs(workload, configs, options, arrays) == {}


@pytest.mark.parametrize("sm", [80, 90], ids=["in turn", "overlapped"])
def test_a_chain_reads_what_the_kernel_before_wrote(sm):
    """Each launch permutes the columns of the last one's result, through one workspace."""
    if sm == 90 != gpu_info().sm:
        pytest.skip("needs a Hopper GPU")
    width, options = 2048, Options(sm, threads=1)
    gemm = alone(op.linear, (50, width), (width, width), num_input=1)
    whole, large = MmaGemm(64, 64, 32, 32, 128, 3), MmaGemm(128, 128, 64, 64, 64, 3)
    configs = [whole, replace(whole, split_k=4), large, replace(whole, split_k=2)]
    assert all(config.always_takes(gemm) for config in configs)
    random = np.random.default_rng(0)
    order, x = random.permutation(width), random.standard_normal((50, width)).astype("float16")
    found = launcher.chained(gemm, configs * 25, options, x, np.eye(width, dtype="float16")[order])
    for _ in range(100):
        x = x[:, order]
    np.testing.assert_array_equal(found, x)

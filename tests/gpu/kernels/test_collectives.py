"""CUTLASS's collective kernels, with our trees in their epilogue, against float64."""

import pytest
from tvm.relax import op

from tests.gpu.kernels.test_every_config import CASES, alone, with_moments
from tests.support import launcher
from tvm_cutlass_byoc.gpus import GPUS
from tvm_cutlass_byoc.kernels import on_trial
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.runtime.device import gpu_info


def every_source(x, w, bias, scales, residual, other):
    return op.nn.gelu(op.linear(x, w, bias)) * scales + residual * other


SHAPES = (300, 264), (328, 264), (328,), (300, 1), (300, 328), (300, 328)
DENSE = {
    "every source": lambda: alone(every_source, *SHAPES),
    "bf16": lambda: alone(op.linear, *SHAPES[:3], dtype="bfloat16"),
    "fp32 results": lambda: alone(lambda x, w: op.linear(x, w, out_dtype="float32"), *SHAPES[:2]),
    "moments": lambda: with_moments(300, 328, 264),
    "fp8": CASES["fp8"][0],
}


@pytest.mark.parametrize("case", DENSE)
def test_each_tile_gives_the_references_values(case):
    if not GPUS[gpu_info().sm].own_target:
        pytest.skip("needs Hopper, or sm 100 or 103")
    workload, options = DENSE[case](), Options.parse({"collectives": True})
    if not (configs := on_trial(workload, options)) and not options.gpu.has_wgmma:
        pytest.skip("too small for Blackwell's TMA")
    assert len(configs) >= 2
    arrays = launcher.random_buffers(workload)
    assert launcher.wrong_configs(workload, configs, options, arrays) == {}

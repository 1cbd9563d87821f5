"""The kernels that stand in where a card refuses a TMA map or a cluster give the right values."""

import pytest

from tvm_cutlass_byoc.backend import kernels
from tvm_cutlass_byoc.cli import probes
from tvm_cutlass_byoc.codegen.toolchain.bundles import compile_bundled
from tvm_cutlass_byoc.runtime.device import gpu_info

# Each is read before the kernels' headers. The driver itself refuses an unknown interleave.
REFUSALS = {
    "tensor map": "#define CU_TENSOR_MAP_INTERLEAVE_NONE CUtensorMapInterleave(99)",
    "cluster": "#define cudaOccupancyMaxActiveClusters(count, ...) (*(count) = 0, cudaSuccess)",
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_every_family_is_right_on_a_card_that_refuses(refusal, monkeypatch):
    if gpu_info().sm != 90:
        pytest.skip("needs Hopper")
    prelude = f"#include <cuda.h>\n#include <cuda_runtime.h>\n{REFUSALS[refusal]}\n"
    monkeypatch.setattr(
        kernels,
        "compile_bundled",
        lambda xs, *rest: compile_bundled([prelude + x for x in xs], *rest),
    )
    results = list(probes.try_all(probes.probes_for(90), 90))
    assert [is_right for is_right, _ in results] == [True] * len(probes.probes_for(90)), results

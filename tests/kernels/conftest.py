import pytest

from tests.support import programs
from tvm_cutlass_byoc import explain, partition_for_cutlass

# An sm_80 build runs on every later GPU.
BACKENDS = [
    "reference",
    pytest.param("native", marks=pytest.mark.gpu),
    pytest.param("ampere", marks=pytest.mark.gpu),
]


@pytest.fixture(params=BACKENDS)
def offload(request):
    """Partitions a module, which must leave no matmul to TVM, and returns what runs it."""

    def offload(mod, params=None, **options):
        mod = partition_for_cutlass(mod, params)
        assert explain(mod).offloaded
        assert not explain(mod).declined
        if request.param == "reference":
            return programs.with_references(mod)
        return programs.on_gpu(mod, **options, **({"sm": 80} if request.param == "ampere" else {}))

    return offload

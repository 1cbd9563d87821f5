import functools

import pytest

from tests.support import models
from tvm_cutlass_byoc import compile_model, explain, load, partition_for_cutlass
from tvm_cutlass_byoc.patterns import regions
from zoo import programs

# An sm_80 build runs on every later GPU.
BACKENDS = [
    "reference",
    pytest.param("native", marks=pytest.mark.gpu),
    pytest.param("ampere", marks=pytest.mark.gpu),
]


def run_partitioned(backend, mod, params=None, **options):
    """Partitions a module, which must leave no matmul to TVM, and returns what runs it."""
    mod = partition_for_cutlass(mod, params)
    assert explain(mod).offloaded
    assert not explain(mod).declined
    if backend == "reference":
        return programs.with_references(mod)
    return programs.on_gpu(mod, **options, **({"sm": 80} if backend == "ampere" else {}))


@pytest.fixture
def sweeps_small_tensors(monkeypatch):
    monkeypatch.setattr(regions, "SMALL", 0)


@pytest.fixture(params=BACKENDS)
def offload(request):
    return functools.partial(run_partitioned, request.param)


@pytest.fixture(params=BACKENDS[1:])
def on_kernels(request):
    """For what only a kernel can get wrong, and so no reference can show."""
    return functools.partial(run_partitioned, request.param)


@pytest.fixture(params=BACKENDS)
def serve(request, tmp_path_factory):
    """Takes a model through `compile_model`, and returns what runs it on named NumPy inputs."""

    def serve(mod, params, **options):
        if request.param == "reference":
            return models.serve_on_cpu(mod, params, **options)
        sm = 80 if request.param == "ampere" else None
        folder = tmp_path_factory.mktemp("model")
        return load(compile_model(mod, params, folder, sm, tune=False, **options))

    return serve

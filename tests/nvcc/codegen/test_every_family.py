"""One config of each family of kernels and of each flag compiles, and ptxas has no complaint."""

import dataclasses
import re
import subprocess

import pytest
from tvm.relax import op

from tests.gpu.kernels import test_mma_gemm
from tests.gpu.kernels.test_every_config import CASES, alone
from tests.support import models
from tvm_cutlass_byoc.cli.bench import kernels
from tvm_cutlass_byoc.codegen.toolchain import nvcc
from tvm_cutlass_byoc.codegen.units import unit_for
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.kernels import estimates
from tvm_cutlass_byoc.kernels.families import FAMILIES, RunParts
from tvm_cutlass_byoc.options import Options

OPTIONS = Options(90)
# ptxas reports that a kernel's wgmmas cannot overlap, and compiles it all the same.
SERIALIZED = "serialized"
READS_SUMS_IN_FLIGHT = """
#define WGMMA "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, 1,1,1,0,0;"
__global__ void f(float* out, unsigned long long tile) {
  float a = out[0], b = out[1], c = out[2], d = out[3];
  asm volatile("wgmma.fence.sync.aligned;");
  asm volatile(WGMMA : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(tile));
  a *= b;
  asm volatile(WGMMA : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(tile));
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  out[0] = a + b + c + d;
}
"""


def workloads():
    yield from (make() for make, _ in CASES.values())
    yield alone(lambda x, gain: op.nn.layer_norm(x, gain, gain, -1), (3, 64), (64,))
    yield alone(lambda x: op.nn.softmax(x, 0), (300, 64))
    for family, seq in ("bert", 64), ("mixtral", 32):
        module = from_huggingface(models.tiny_model(family, layers=1, hidden=128), 2, seq)
        yield from models.workloads_in(*module)
        if family == "bert":
            yield from models.workloads_in(*module, drop_padding=True)
    deep = from_huggingface(models.tiny_model(layers=1, hidden=768, heads=12), 1, 100)
    yield from models.workloads_in(*deep, drop_padding=True)


def traits(workload, config):
    """Its family with the kind of its workload, and each setting that is no size."""
    family, fields = type(config), dataclasses.asdict(config).items()
    flags = {(family, name, value) for name, value in fields if isinstance(value, bool | str)}
    return {(family, type(workload)), (family, getattr(config, "split_k", 1) > 1), *flags}


@pytest.fixture(scope="module")
def chosen():
    """The best config, wherever it has a trait that no earlier one has."""
    seen, chosen = set(), []
    for workload in (each for whole in workloads() for each in (whole, *whole.parts)):
        for config in estimates(workload, OPTIONS):
            if config.template(workload) and not seen >= traits(workload, config):
                seen |= traits(workload, config)
                chosen.append((workload, config))
    return chosen


def log_of(source):
    (built,) = nvcc.compile_objects([source], 90)
    return built.with_name("nvcc.log").read_text()


def test_each_compiles_and_overlaps_its_wgmmas(chosen):
    assert {type(config) for _, config in chosen} == {
        f for f in FAMILIES if f.is_offered(OPTIONS)
    } - {RunParts}
    assert SERIALIZED in log_of(READS_SUMS_IN_FLIGHT)
    sources = dict.fromkeys(unit_for(*each, OPTIONS).source for each in chosen)
    assert SERIALIZED not in log_of("\n".join(sources))


def test_a_profile_knows_each_kernel_by_its_name(chosen):
    sources = dict.fromkeys(unit_for(*each, OPTIONS).source for each in chosen)
    (built,) = nvcc.compile_objects(["\n".join(sources)], 90)
    symbols = subprocess.check_output(["nm", "--demangle", built], text=True)
    names = re.findall(r" (void tvm_cutlass::kernel<.*)", symbols)
    assert len(names) >= len(sources)
    assert [name for name in names if not kernels._OURS.search(name)] == []


def test_each_part_of_the_mma_sync_gemm_compiles():
    cases = "split with moments", "gated", "wide rotary", "grouped convolution", "int8", "fp8"
    sweeps = map(test_mma_gemm.sweep, cases)
    sources = [unit_for(gemm, configs[-1], options).source for gemm, configs, options in sweeps]
    (built,) = nvcc.compile_objects(["\n".join(sources)], 89)
    assert "warning" not in built.with_name("nvcc.log").read_text()

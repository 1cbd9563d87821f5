"""Kernels that really trap, hang and crash, in the profiler's real harness."""

import struct
from contextlib import closing, nullcontext

import pytest

from tests.support.rpc import tracker_with_servers
from tvm_cutlass_byoc.codegen.toolchain.nvcc import compile_objects, link_shared
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.profiler.connections import HarnessError, LocalConnection, RemoteConnection
from tvm_cutlass_byoc.profiler.libraries import Libraries
from tvm_cutlass_byoc.profiler.servers import Servers

SOURCE = """
#include <cstdlib>
#include "kernels/common/call.h"
using tvm_cutlass::Call;

__device__ volatile bool spins = true;
__global__ void spin() { while (spins) {} }
__global__ void trap() { __trap(); }
__global__ void rest() {}

static cudaError_t launch(void (*kernel)(), Call const& call) {
  kernel<<<1, 1, 0, call.stream>>>();
  return cudaGetLastError();
}

extern "C" cudaError_t hangs(Call const& call) { return launch(spin, call); }
extern "C" cudaError_t traps(Call const& call) { return launch(trap, call); }
extern "C" cudaError_t works(Call const& call) { return launch(rest, call); }
extern "C" cudaError_t crashes(Call const&) { std::abort(); }
"""


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize(
    ("kernel", "report"),
    [("traps", "launch failure"), ("hangs", "hung or ended"), ("crashes", "hung or ended")],
)
def test_the_fault_is_reported_and_the_next_kernel_runs(kernel, report, is_remote, tmp_path):
    options = Options.parse({})
    harness = Libraries(options).harness()
    library = link_shared(compile_objects([SOURCE], options.sm), tmp_path / "faulty.so")
    with tracker_with_servers(1) if is_remote else nullcontext() as tracker:

        def run(name):
            connection = (
                RemoteConnection(harness, Servers(tracker)) if tracker else LocalConnection(harness)
            )
            with closing(connection):
                address = connection.call("find", connection.upload(library), name)
                connection.call("run", struct.pack("qqdqqq", address, 0, 0, 0, 0, 0))

        with pytest.raises(HarnessError, match=report):
            run(kernel)
        run("works")

"""Stands in for profiler/native/harness.cu and for nvcc, so that the search runs with no GPU."""

import math
import struct
import zlib
from collections import Counter
from pathlib import Path

from tvm_cutlass_byoc.codegen.units import unit_for
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.profiler import libraries, search, timer
from tvm_cutlass_byoc.profiler.connections import HarnessError
from tvm_cutlass_byoc.runtime.device import GpuInfo


def kernel_of(workload, config):
    return zlib.crc32(unit_for(workload, config, Options(90)).function.encode())


class MockHarness:
    """A kernel takes 10 to 11 us, unless `alone` or `in_model` gives it another time.

    It takes a fifth more once the GPU has worked `burst` seconds longer than it has rested.
    """

    def __init__(self):
        self.name, self.calls, self.graphs = "Mock GPU", Counter(), []
        self.alone, self.in_model, self.wrong, self.crashing = {}, {}, set(), set()
        self.compared = Counter()  # Buffers, by their dtype.
        self.burst, self.busy = math.inf, 0

    def install(self, patch):
        def link(*_):
            self.calls["compile"] += 1
            return Path("library.so")

        patch.setattr(libraries, "cached_library", link)
        patch.setattr(libraries, "compile_bundled", lambda *_: [])
        patch.setattr(libraries, "compile_objects", lambda *_: [])
        patch.setattr(timer, "LocalConnection", lambda _: self)
        patch.setattr(timer, "sleep", self.rest)
        patch.setattr(search, "gpu_info", lambda: GpuInfo(self.name, 90, 132))
        return self

    def upload(self, library):
        return str(library)

    def close(self):
        pass

    def call(self, function, *arguments):
        self.calls[function] += 1
        return getattr(self, function, lambda *_: 0)(*arguments)

    def gpu(self):
        return f"90 {self.name}"

    def find(self, _, name):
        return zlib.crc32(name.encode())

    def run(self, steps):
        *_, self.last = _kernels(steps)
        if self.last in self.crashing:
            raise HarnessError("it hung or ended its process")

    def mismatches(self, *arguments):
        self.compared[arguments[-1]] += 1
        return int(self.last in self.wrong)

    def record(self, steps):
        self.graphs.append(list(_kernels(steps)))
        return len(self.graphs) - 1

    def replay(self, graph, repeats):
        kernels = self.graphs[graph]
        known = self.alone | (self.in_model if len(set(kernels)) > 1 else {})
        seconds = 1e-6 * sum(known.get(kernel, 10 + kernel / 2**32) for kernel in kernels)
        self.busy += (repeats + 1) * seconds
        return seconds * (1.2 if self.busy > self.burst else 1)

    def rest(self, seconds):
        self.busy = max(self.busy - seconds, 0)


def _kernels(steps):
    offset = 0
    while offset < len(steps):
        kernel, *_, operands = struct.unpack_from("qqdqqq", steps, offset)
        offset += 48 + 80 * operands
        yield kernel

"""Compiles the kernels that the profiler times, from the same sources as a build."""

from collections.abc import Iterable
from pathlib import Path

from ..codegen.toolchain.bundles import compile_bundled
from ..codegen.toolchain.nvcc import cached_library, compile_objects, thread_count
from ..codegen.units import Unit
from ..options import Options

# A larger batch would read the headers less often, but overrun a budget of time by more.
_KERNELS_A_THREAD = 12


class Libraries:
    """A kernel is compiled once, however many workloads it is a candidate for."""

    def __init__(self, options: Options) -> None:
        self._sm = options.sm
        self._threads = thread_count(options.threads)
        self._paths: dict[Unit, Path] = {}

    @property
    def batch_size(self) -> int:
        """How many kernels keep every core busy."""
        return self._threads * _KERNELS_A_THREAD

    def __getitem__(self, unit: Unit) -> Path:
        return self._paths[unit]

    def missing(self, units: Iterable[Unit]) -> list[Unit]:
        return [unit for unit in dict.fromkeys(units) if unit not in self._paths]

    def add(self, units: Iterable[Unit]) -> None:
        if missing := self.missing(units):
            objects = compile_bundled((unit.source for unit in missing), self._sm, self._threads)
            self._paths |= dict.fromkeys(missing, cached_library(objects, self._sm))

    def harness(self) -> Path:
        objects = compile_objects(['#include "profiler/native/harness.cu"\n'], self._sm)
        return cached_library(objects, self._sm)

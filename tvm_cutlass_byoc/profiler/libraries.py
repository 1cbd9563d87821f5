"""Compiles the kernels that the profiler times, from the same sources as a build."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ..codegen.toolchain import cache
from ..codegen.toolchain.bundles import compile_bundled
from ..codegen.toolchain.nvcc import compile_objects, link_shared, thread_count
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
            self._paths |= dict.fromkeys(missing, self._link(objects))

    def harness(self) -> Path:
        return self._link(compile_objects(['#include "profiler/native/harness.cu"\n'], self._sm))

    def _link(self, objects: Sequence[Path]) -> Path:
        entry = cache.entry_for(["library", *map(str, objects)])
        return cache.fetch(entry, lambda into: link_shared(objects, into / "library.so", self._sm))

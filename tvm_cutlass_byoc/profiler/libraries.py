"""Compiles the kernels that the profiler times, from the same sources as a build."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..codegen import cache
from ..codegen.toolchain import compile_objects, link_shared
from ..codegen.units import Unit
from ..configs.base import ceil_div
from ..options import Options

# Reading CUTLASS's headers takes five times as long as compiling one kernel.
_KERNELS_A_FILE = 12


class Libraries:
    """A kernel is compiled once, however many workloads it is a candidate for."""

    def __init__(self, options: Options) -> None:
        self._sm = options.sm
        self._threads = options.threads or len(os.sched_getaffinity(0))
        self._paths: dict[Unit, Path] = {}

    @property
    def appetite(self) -> int:
        """How many kernels keep every core busy."""
        return self._threads * _KERNELS_A_FILE

    def __getitem__(self, unit: Unit) -> Path:
        return self._paths[unit]

    def missing(self, units: Iterable[Unit]) -> list[Unit]:
        return [unit for unit in dict.fromkeys(units) if unit not in self._paths]

    def add(self, units: Iterable[Unit]) -> None:
        if missing := self.missing(units):
            count = min(self._threads * ceil_div(len(missing), self.appetite), len(missing))
            files = ["\n".join(unit.source for unit in missing[i::count]) for i in range(count)]
            self._paths |= dict.fromkeys(missing, self._link(files))

    def harness(self) -> Path:
        return self._link(['#include "profiler/native/harness.cu"\n'])

    def _link(self, sources: Sequence[str]) -> Path:
        objects = compile_objects(sources, self._sm, threads=self._threads)
        entry = cache.entry_for(["library", *map(str, objects)])
        return cache.fetch(entry, lambda scratch: link_shared(objects, scratch / "library.so"))

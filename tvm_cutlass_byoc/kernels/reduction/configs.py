"""Configs of norm.cuh and streaming.cuh."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ...gpus import Gpu
from ...options import Options
from ...workloads import Norm, Reduction, Source, View
from ...workloads.dtypes import DTYPES
from ...workloads.reduction import MAP
from ...workloads.sizes import ONE, ZERO, product
from ...workloads.views import COLUMN, ROW
from ..config import Config, Members, ceil_div, longest

_MOST_VALUES = 32  # Elements of a row that one thread holds in registers.
_NARROW = 512  # Rows below this width may share a warp.
_THREADS = 256  # As kWalkThreads in walk.cuh.
_BYTES_IN_FLIGHT = 96  # What a thread's registers hold of its loads.
_SECTOR = 32


@dataclass(frozen=True)
class RowNorm(Config[Norm]):
    row_threads: int
    rows: int  # The rows that one block normalizes.
    vector: int  # The columns that move together.

    serves = Norm
    stored_name = "NormConfig"
    version = 2
    kernel = "reduction::Norm", "kernels/reduction/norm.cuh"
    fitted: ClassVar = {"launch": 3000, "value": 14, "warp": 120, "barrier": 60}

    @classmethod
    def candidates(cls, norm: Norm, options: Options) -> Iterator[Self]:
        vector = _widest_vector(norm, DTYPES[norm.outputs[0].dtype].bytes)
        for threads in (2**power for power in range(2 if norm.width < _NARROW else 5, 11)):
            if ceil_div(norm.width, threads) <= _MOST_VALUES:
                yield cls(threads, max(128 // threads, 1), vector)
            if threads >= 32 and threads * vector >= norm.width:
                break

    @classmethod
    def plainest(cls, norm: Norm, options: Options) -> Self:
        return replace(super().plainest(norm, options), vector=1)

    def cycles(self, norm: Norm, gpu: Gpu) -> float:
        # Each multiprocessor has four schedulers.
        warps = ceil_div(norm.work.coefficient * self.row_threads, 32 * 4 * gpu.multiprocessors)
        values = ceil_div(norm.width, self.row_threads * self.vector) * self.vector
        c, has_barrier = self.fitted, self.row_threads > 32
        return c["launch"] + warps * (c["value"] * values + c["warp"]) + c["barrier"] * has_barrier

    def members(self, norm: Norm) -> Members:
        return {
            "Statistic": _statistic(norm),
            "kWidth": norm.width,
            "kRowThreads": self.row_threads,
            "kRows": self.rows,
            "kVector": self.vector,
        }

    def always_takes(self, norm: Norm) -> bool:
        return _allows(norm, self.vector)

    def __str__(self) -> str:
        return f"threads={self.row_threads} rows={self.rows} vector={self.vector}"


@dataclass(frozen=True)
class StreamingReduction(Config[Reduction]):
    vector: int
    lanes: int  # The most threads that lie side by side as they walk down columns.

    serves = Reduction
    stored_name = "StreamingReduction"
    version = 1
    kernel = "reduction::Streaming", "kernels/reduction/streaming.cuh"
    # Cycles: of a launch, of a byte on one multiprocessor, and of a trip to memory.
    fitted: ClassVar = {"launch": 3000, "byte": 0.08, "trip": 1200}

    @classmethod
    def candidates(cls, reduction: Reduction, options: Options) -> Iterator[Self]:
        size = _element_bytes(reduction)
        vector = _widest_vector(reduction, size)
        runs = (32, 64, 512) if _transposes(reduction) else (128, 256, 512)
        lanes = (min(max(run // (vector * size), 1), 64) for run in runs)
        for each in dict.fromkeys(lanes) if reduction.axis == ROW else [1]:
            yield cls(vector, each)

    @classmethod
    def plainest(cls, reduction: Reduction, options: Options) -> Self:
        return cls(1, 64 if reduction.axis == ROW else 1)

    def cycles(self, reduction: Reduction, gpu: Gpu) -> float:
        """Short runs of bytes waste bandwidth, and a thread waits for each round of its loads."""
        c, size, launches = self.fitted, _element_bytes(reduction), self.launch_count(reduction)
        moved = reduction.work.coefficient * size * c["byte"] / gpu.multiprocessors
        if reduction.axis == COLUMN:
            return c["launch"] * launches + moved
        lanes = min(self.lanes, max(reduction.shape[COLUMN].coefficient // self.vector, 1))
        runs = [lanes * self.vector * size, *[ceil_div(32, lanes) * size] * _transposes(reduction)]
        moved *= sum(1 + _SECTOR / run for run in runs)
        rounds = reduction.shape[ROW].coefficient * lanes / (_THREADS * self._unroll(reduction))
        is_serial = reduction.op != MAP and launches == 1
        return c["launch"] * launches + longest(moved, c["trip"] * math.ceil(rounds) * is_serial)

    def members(self, reduction: Reduction) -> Members:
        reads_twice = reduction.op != MAP and reduction.keeps_shape
        return {
            "Statistic": _statistic(reduction),
            "kIsDown": reduction.axis == ROW,
            "kKeepsShape": reduction.keeps_shape,
            "kGroup": reduction.group,
            "kBranches": 1 + len(reduction.branches),
            "kShapeOperand": reduction.number_of(reduction.spanning_view),
            "kVector": self.vector,
            "kUnroll": self._unroll(reduction),
            # The sources of two trees need more registers, and so do many addresses.
            "kBlocksPerSm": 2 if reads_twice or len(reduction.inputs) > 8 else 3,
        }

    @property
    def runtime_setting(self) -> int:
        return self.lanes

    def launch_count(self, reduction: Reduction) -> int:
        return 2 + reduction.keeps_shape if reduction.may_split else 1

    def always_takes(self, reduction: Reduction) -> bool:
        return _allows(reduction, self.vector)

    def __str__(self) -> str:
        return f"vector={self.vector} lanes={self.lanes}"

    def _unroll(self, reduction: Reduction) -> int:
        """The loads that a thread has in flight, of each source."""

        def held(source: Source) -> int:
            if source.view.strides[reduction.axis] == ZERO and not source.indices:
                return 0  # One load serves them all.
            if source.view.strides[COLUMN] == ZERO and not source.indices:
                return 4
            size = DTYPES[source.view.dtype].bytes
            is_packed = source.view in source.vectors
            return max(self.vector * size, 4 if is_packed else self.vector * 4)

        total = sum(map(held, _wide_sources(reduction)))
        return next(n for n in (8, 4, 2, 1) if n * max(total, 12) <= _BYTES_IN_FLIGHT or n == 1)


def _statistic(reduction: Reduction) -> str:
    return "reduction::" + reduction.op.title().replace("_", "")


def _wide_sources(reduction: Reduction) -> tuple[Source, ...]:
    """The sources that are read at every value."""
    return reduction.prologue.sources + reduction.epilogue.sources * reduction.keeps_shape


def _vectors(reduction: Reduction) -> list[View]:
    """The views that move several columns at a time. The total of a row moves alone."""
    views = [view for source in reduction.prologue.sources for view in source.vectors]
    if reduction.keeps_shape or reduction.axis == ROW:
        views += [view for source in reduction.epilogue.sources for view in source.vectors]
        views += reduction.outputs
    return views


def _element_bytes(reduction: Reduction) -> int:
    """Of the narrowest of its largest tensors."""

    def elements(view: View) -> tuple[int, int]:
        axes = zip(view.shape, view.strides, strict=True)
        count = product(size for size, stride in axes if stride != ZERO)
        return count.coefficient, -DTYPES[view.dtype].bytes

    return -max(map(elements, _vectors(reduction) or reduction.outputs))[1]


def _transposes(reduction: Reduction) -> bool:
    return any(
        source.kind == "Strided" and source.view.strides[ROW] == ONE
        for source in _wide_sources(reduction)
    )


def _widest_vector(reduction: Reduction, element_bytes: int) -> int:
    return next(n for n in (8, 4, 2, 1) if n * element_bytes <= 16 and _allows(reduction, n))


def _allows(reduction: Reduction, vector: int) -> bool:
    views = (view for each in (reduction, *reduction.branches) for view in _vectors(each))
    is_whole = reduction.shape[COLUMN].coefficient % vector == 0
    return is_whole and all(view.is_aligned(COLUMN, vector) for view in views)

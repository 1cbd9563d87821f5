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
_MANY_OPERANDS = 12
_FEW_ROUNDS = 4  # As kFewRounds in streaming.cuh.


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
    # Cycles: of a launch, of a byte on one multiprocessor, of a trip to memory, and of merging the
    # partials of a lane. Each run of adjacent bytes costs `gap` bytes more.
    fitted: ClassVar = {"launch": 4000, "byte": 0.07, "trip": 1200, "lane": 120, "gap": 8}

    @classmethod
    def candidates(cls, reduction: Reduction, options: Options) -> Iterator[Self]:
        size = _element_bytes(reduction)
        vector = _widest_vector(reduction, size)
        runs = (32, 64, 128) if _transposes(reduction) else (64, 128, 256, 512)
        lanes = (min(max(run // (vector * size), 1), 64) for run in runs)
        for each in dict.fromkeys(lanes) if reduction.axis == ROW else [1]:
            yield cls(vector, each)

    @classmethod
    def plainest(cls, reduction: Reduction, options: Options) -> Self:
        return cls(1, 64 if reduction.axis == ROW else 1)

    def cycles(self, reduction: Reduction, gpu: Gpu) -> float:
        """Short runs of bytes waste bandwidth, and a thread waits for each round of its loads."""
        c, size, launches = self.fitted, _element_bytes(reduction), self.launch_count(reduction)
        passes = 1 if not reduction.keeps_shape else 2 if reduction.op == MAP else 3
        moved = passes * reduction.work.coefficient * size * c["byte"] / gpu.multiprocessors
        if reduction.axis == COLUMN:
            return c["launch"] * launches + moved
        lanes = self._lanes(reduction)
        gaps = 1 / (lanes * self.vector) + _transposes(reduction) * lanes / 128
        moved *= 1 + c["gap"] * gaps / size
        if launches > 1:
            return c["launch"] * launches + moved + c["lane"] * lanes * self.vector / 8
        return c["launch"] + longest(moved, c["trip"] * self._rounds(reduction))

    def members(self, reduction: Reduction) -> Members:
        return {
            "Statistic": _statistic(reduction),
            "kIsDown": reduction.axis == ROW,
            "kKeepsShape": reduction.keeps_shape,
            "kGroup": reduction.group,
            "kBranches": 1 + len(reduction.branches),
            "kShapeOperand": reduction.number_of(reduction.spanning_view),
            "kVector": self.vector,
            "kUnroll": self._unroll(reduction),
            "kBlocksPerSm": 2 if self._needs_registers(reduction) else 3,
        }

    @property
    def runtime_setting(self) -> int:
        return self.lanes

    def launch_count(self, reduction: Reduction) -> int:
        splits = reduction.may_split and self._rounds(reduction) > _FEW_ROUNDS
        return 2 + reduction.keeps_shape if splits else 1

    def always_takes(self, reduction: Reduction) -> bool:
        return _allows(reduction, self.vector)

    def __str__(self) -> str:
        return f"vector={self.vector} lanes={self.lanes}"

    def _lanes(self, reduction: Reduction) -> int:
        """As `lanes_for` in streaming.cuh evens them out."""
        unit = reduction.group // math.gcd(reduction.group, self.vector)
        units = max(reduction.shape[COLUMN].coefficient // (self.vector * unit), 1)
        return ceil_div(units, ceil_div(units, max(self.lanes // unit, 1))) * unit

    def _rounds(self, reduction: Reduction) -> int:
        """The trips to memory that a thread waits for in turn, if no line is split."""
        steps = reduction.shape[reduction.axis].coefficient * self._lanes(reduction)
        width = self.vector if reduction.axis == COLUMN else 1
        rounds = ceil_div(steps, _THREADS * self._unroll(reduction) * width)
        return 1 if reduction.op == MAP else rounds

    def _needs_registers(self, reduction: Reduction) -> bool:
        """For many addresses, or for a statistic of each column beside the sources of two trees."""
        normalizes_columns = reduction.op != MAP and reduction.keeps_shape and reduction.axis == ROW
        return len(reduction.inputs) > _MANY_OPERANDS or (
            normalizes_columns and reduction.group % 4 > 0
        )

    def _unroll(self, reduction: Reduction) -> int:
        """The loads that a thread has in flight, of each source."""

        def held(source: Source) -> int:
            """An index counts as an address. One load serves a view that stands still."""
            size, is_packed = DTYPES[source.view.dtype].bytes, source.view in source.vectors
            moving = [view for view in source.views if view.strides[reduction.axis] != ZERO]
            if source.view.strides[COLUMN] == ZERO and not source.indices:
                return 4 * len(moving)
            values = max(self.vector * size, 4 if is_packed else self.vector * 4)
            return values * bool(moving) + 8 * len(set(moving) - {source.view})

        total = sum(map(held, _wide_sources(reduction)))
        room = _BYTES_IN_FLIGHT * (3 if len(reduction.inputs) > _MANY_OPERANDS else 1)
        # Totals down columns need no second tree's registers, and gain most from few rounds.
        depth = 1 + (reduction.axis == ROW and not reduction.keeps_shape and total <= 16)
        return depth * next((n for n in (8, 4, 2) if n * total <= room), 1)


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
    """The size of an element in the narrowest of the reduction's largest tensors."""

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

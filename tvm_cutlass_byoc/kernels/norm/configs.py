"""Configs of kernels/norm/norm.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ...gpus import Gpu
from ...options import Options
from ...workloads import Norm
from ...workloads.dtypes import DTYPES
from ...workloads.views import COLUMN
from ..config import Config, Members, ceil_div

_MOST_VALUES = 32  # Elements of a row that one thread holds in registers.


@dataclass(frozen=True)
class RowNorm(Config[Norm]):
    row_threads: int
    rows: int  # The rows that one block normalizes.
    vector: int  # The columns that move together.

    serves = Norm
    stored_name = "NormConfig"
    version = 2
    kernel = "Norm", "kernels/norm/norm.cuh"
    fitted: ClassVar = {"launch": 3000, "value": 14, "warp": 120, "barrier": 60}

    @classmethod
    def candidates(cls, norm: Norm, options: Options) -> Iterator[Self]:
        widest = 16 // DTYPES[norm.outputs[0].dtype].bytes
        vector = next(n for n in (8, 4, 2, 1) if n <= widest and _allows(norm, n))
        for threads in (32, 64, 128, 256, 512, 1024):
            if ceil_div(norm.width, threads) <= _MOST_VALUES:
                yield cls(threads, max(128 // threads, 1), vector)
            if threads * vector >= norm.width:
                break

    @classmethod
    def plainest(cls, norm: Norm, options: Options) -> Self:
        return replace(super().plainest(norm, options), vector=1)

    def cycles(self, norm: Norm, gpu: Gpu) -> float:
        # Each multiprocessor has four schedulers.
        warps = ceil_div(norm.work.coefficient * self.row_threads // 32, 4 * gpu.multiprocessors)
        values = ceil_div(norm.width, self.row_threads * self.vector) * self.vector
        c, has_barrier = self.fitted, self.row_threads > 32
        return c["launch"] + warps * (c["value"] * values + c["warp"]) + c["barrier"] * has_barrier

    def members(self, norm: Norm) -> Members:
        return {
            "kWidth": norm.width,
            "kSubtractsMean": norm.subtracts_mean,
            "kRowThreads": self.row_threads,
            "kRows": self.rows,
            "kVector": self.vector,
        }

    def always_takes(self, norm: Norm) -> bool:
        return _allows(norm, self.vector)

    def __str__(self) -> str:
        return f"threads={self.row_threads} rows={self.rows} vector={self.vector}"


def _allows(norm: Norm, vector: int) -> bool:
    sources = (*norm.prologue.sources, *norm.epilogue.sources)
    views = [source.view for source in sources if source.kind not in ("PerRow", "Strided")]
    return norm.width % vector == 0 and all(
        view.is_aligned(COLUMN, vector) for view in (*views, *norm.outputs)
    )

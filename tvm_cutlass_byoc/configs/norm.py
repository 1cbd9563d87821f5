"""Configs of kernels/norm/norm.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ..options import Options
from ..workloads import Norm
from ..workloads.dtypes import DTYPES
from ..workloads.views import COLUMN
from .base import Config, Members, ceil_div

_MOST_VALUES = 32  # That a thread holds.


@dataclass(frozen=True)
class NormConfig(Config[Norm]):
    row_threads: int
    rows: int  # Of a block.
    vector: int  # The columns that move together.

    serves = Norm

    @classmethod
    def candidates(cls, norm: Norm, options: Options) -> Iterator[Self]:
        widest = 16 // DTYPES[norm.outputs[0].dtype].bytes
        vector = next(n for n in (8, 4, 2, 1) if n <= widest and _allows(norm, n))
        for threads in (32, 64, 128, 256, 512, 1024):
            if ceil_div(norm.width, threads) <= _MOST_VALUES:
                yield cls(threads, max(128 // threads, 1), vector)
            if threads * vector >= norm.width:
                break

    @property
    def template(self) -> tuple[str, ...]:
        return "Norm", "kernels/norm/norm.cuh"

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

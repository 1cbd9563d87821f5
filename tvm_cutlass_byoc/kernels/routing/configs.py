"""Configs of kernels/routing/. Each kernel has one, so nothing ranks them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ...gpus import Gpu
from ...options import Options
from ...workloads import Routing, TopK
from ...workloads.dtypes import DTYPES
from ..config import Config, Members, W


class _Only(Config[W]):
    version = 1

    @classmethod
    def candidates(cls, workload: W, options: Options) -> Iterator[Self]:
        yield cls()

    def cycles(self, workload: W, gpu: Gpu) -> float:
        return 1

    def always_takes(self, workload: W) -> bool:
        return True


@dataclass(frozen=True)
class WarpTopK(_Only[TopK]):
    serves = TopK
    stored_name = "WarpTopK"
    kernel = "TopK", "kernels/routing/top_k.cuh"

    def members(self, top: TopK) -> Members:
        score, column = (DTYPES[view.dtype].cuda for view in top.operands[:2])
        return {"Score": score, "Column": column, "kSharesWithAll": top.shares == "all"}

    def __str__(self) -> str:
        return "a warp for each row"


@dataclass(frozen=True)
class CountingSort(_Only[Routing]):
    serves = Routing
    stored_name = "CountingSort"
    kernel = "CountingSort", "kernels/routing/counting_sort.cuh"

    def members(self, routing: Routing) -> Members:
        index = DTYPES[routing.ids.dtype].cuda
        return {"Id": index, "kWraps": routing.wraps, "kRepeats": routing.repeats}

    def __str__(self) -> str:
        return "a block for each group"

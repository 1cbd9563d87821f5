"""Configs of kernels/routing/. Each kernel has one, so nothing ranks them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ...gpus import Gpu
from ...options import Options
from ...workloads import Router, Routing, TokenPacking, TopK
from ...workloads.dtypes import DTYPES
from ...workloads.mask import MASKED
from ...workloads.views import COLUMN
from ..config import Config, Members, W
from ..parts import first_unmet

# A warp of the router then chooses for two tokens, which takes as long as a second launch.
_MOST_ROUTED = 64


class _Only(Config[W]):
    version = 1

    @classmethod
    def candidates(cls, workload: W, options: Options) -> Iterator[Self]:
        if not cls.refusal(workload, options):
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
        shares = {"kHasShares": top.shares != "none", "kSharesWithAll": top.shares == "all"}
        columns = top.scores.shape[COLUMN]
        is_few = not columns.symbols and columns.coefficient <= 1 << 16
        key = "uint32_t" if is_few and DTYPES[top.scores.dtype].bytes == 2 else "uint64_t"
        return {"Score": score, "Key": key, "Column": column, **shares}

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


@dataclass(frozen=True)
class BlockRouter(_Only[Router]):
    serves = Router
    stored_name = "BlockRouter"
    kernel = "Router", "kernels/routing/router.cuh"

    @classmethod
    def refusal(cls, router: Router, options: Options) -> str | None:
        fewest = router.work.at([symbol.low for symbol in router.signature.symbols])
        return first_unmet({f"at most {_MOST_ROUTED} tokens": fewest <= _MOST_ROUTED})

    def cycles(self, router: Router, gpu: Gpu) -> float:
        return 0.8 if router.work.coefficient <= _MOST_ROUTED else 1.1

    def condition(self, router: Router, options: Options) -> str:
        return f"{router.work.spell(router.signature.size_names)} <= {_MOST_ROUTED}"

    def members(self, router: Router) -> Members:
        parts = WarpTopK().members(router.producer) | CountingSort().members(router.consumer)
        return parts | {"kMostRows": _MOST_ROUTED}

    def __str__(self) -> str:
        return "a block for each group, with the top k"


@dataclass(frozen=True)
class WarpPacking(_Only[TokenPacking]):
    serves = TokenPacking
    stored_name = "WarpPacking"
    kernel = "TokenPacking", "kernels/routing/packing.cuh"

    def members(self, packing: TokenPacking) -> Members:
        may_need_all = packing.needs_all is not None
        return {
            "Bias": DTYPES[packing.dtype].cuda,
            "kMayNeedAll": may_need_all,
            "kMasked": f"{MASKED:.1f}f",
        }

    def __str__(self) -> str:
        return "a warp for each sequence"

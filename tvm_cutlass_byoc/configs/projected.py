"""The one config of kernels/attention/projected.cuh, and the sizes at which it wins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from ..options import Options
from ..workloads import ProjectedAttention
from ..workloads.gemm import contiguous_axis
from ..workloads.sizes import Size
from ..workloads.views import COLUMN
from .attention import HopperAttention
from .base import Config, Members, ceil_div
from .hopper_gemm import HopperGemm

_LONGEST, _HEAD = 128, 64
_GEMM = HopperGemm(_LONGEST, 3 * _HEAD, "shared", stages=4)
_ATTENTION = HopperAttention(_LONGEST, _LONGEST, blocks_per_sm=1, stages=4)
# A wave of tiles takes as long however few rows it has. Two kernels are slower once the waves are
# 85% full, less 30% of one wave. This was measured on BERT's layers, so deeper ones are left out.
_TILES_A_WAVE, _DEEPEST = 132, 1024
_ROWS_A_WAVE, _SPARE_ROWS = (round(share * _TILES_A_WAVE * _LONGEST) for share in (0.85, 0.3))


@dataclass(frozen=True)
class HopperProjectedAttention(Config[ProjectedAttention]):
    serves = ProjectedAttention

    @classmethod
    def candidates(cls, workload: ProjectedAttention, options: Options) -> Iterator[Self]:
        """The workload may be dynamic. It is enough that the kernel may win at some size."""
        gemm, attention = workload.projection, workload.attention
        if (
            options.sm == 90
            and gemm.a.dtype == attention.query.dtype
            and attention.query.shape[COLUMN] == Size(_HEAD)
            and not gemm.k.symbols
            and gemm.k.coefficient <= _DEEPEST
            and contiguous_axis(gemm.a) == contiguous_axis(gemm.b) == COLUMN
            and all(source.kind in ("PerColumn", "PerRow") for source in gemm.epilogue.sources)
            and _GEMM.always_takes(gemm)
            and _ATTENTION.always_takes(attention)
            and cls.may_win(workload)
        ):
            yield cls()

    @staticmethod
    def may_win(workload: ProjectedAttention) -> bool:
        """Whether it can be faster than two kernels. For a static workload, whether it is."""
        tiles, length = _extents(workload)
        lows = [symbol.low for symbol in workload.signature.symbols]
        highs = [symbol.high or 2**31 for symbol in workload.signature.symbols]
        waves = ceil_div(tiles.at(lows), _TILES_A_WAVE)
        rows = tiles.at(highs) * min(length.at(highs), _LONGEST)
        return length.at(lows) <= _LONGEST and rows + _SPARE_ROWS >= max(waves, 1) * _ROWS_A_WAVE

    @staticmethod
    def condition(workload: ProjectedAttention, names: Sequence[str]) -> str:
        """`may_win` in C++, for the sizes of a call."""
        tiles, length = (size.spell(names) for size in _extents(workload))
        waves = f"({tiles} + {_TILES_A_WAVE - 1}) / {_TILES_A_WAVE}"
        is_full = f"{tiles} * {length} + {_SPARE_ROWS} >= {waves} * {_ROWS_A_WAVE}"
        return f"{length} <= {_LONGEST} && {is_full}"

    @property
    def template(self) -> tuple[str, ...]:
        return "ProjectedAttention", "kernels/attention/projected.cuh"

    @property
    def knob(self) -> int:
        return _GEMM.knob

    def members(self, workload: ProjectedAttention) -> Members:
        gemm = replace(_GEMM, fuses_moments=workload.projection.moments is not None)
        return {
            **_ATTENTION.members(workload.attention),
            **gemm.members(workload.projection),
            "kScoreScale": repr(workload.attention.scale),
        }

    def always_takes(self, workload: ProjectedAttention) -> bool:
        return False

    def __str__(self) -> str:
        return f"wgmma {_GEMM.tile_m}x{_GEMM.tile_n} with attention"


def _extents(workload: ProjectedAttention) -> tuple[Size, Size]:
    """How many tiles there are, and how many rows each has."""
    batch, heads, length, _ = workload.attention.query.shape
    return batch * heads, length

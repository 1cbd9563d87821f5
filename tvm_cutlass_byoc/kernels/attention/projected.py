"""Configs of kernels/attention/projected.cuh.

Attention runs in the QKV GEMM's epilogue when a sequence fits one tile.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ...gpus import Gpu
from ...options import Options
from ...workloads import ProjectedAttention
from ...workloads.dtypes import FLOAT8
from ...workloads.gemm import contiguous_axis
from ...workloads.sizes import Size
from ...workloads.views import COLUMN
from ..config import Config, Members, ceil_div
from ..gemm.hopper import HopperGemm, promotes_sums
from ..parts import first_unmet, reads_only_vectors
from .configs import HopperAttention

_LONGEST, _SHORT, _COLUMNS = 128, 64, 64
# A wave of tiles takes as long however few rows it has. The parts are slower once the waves are 85%
# full, less 30% of one wave. This was measured on BERT's layers, so deeper ones wait for a timing.
_FULL, _SPARE, _DEEPEST = 0.85, 0.3, 1024
# A short tile's lone warpgroup overlaps nothing, so it wins only within one wave. Past this depth,
# the parts also win where they spread a few tiles' weights over more multiprocessors.
_SHALLOW = 384
# Clusters win over a deep K, while their blocks leave this share of the card to the kernel before.
_SPREAD_FROM, _LEFT_FREE = 768, 0.25


@dataclass(frozen=True)
class HopperProjectedAttention(Config[ProjectedAttention]):
    rows: int = _LONGEST  # A sequence may have this many tokens.
    is_spread: bool = False  # A cluster takes each head, where otherwise one block does.

    serves = ProjectedAttention
    stored_name = "HopperProjectedAttention"
    version = 4
    kernel = "ProjectedAttention", "kernels/attention/projected.cuh"
    uses_tma = True

    @classmethod
    def candidates(cls, workload: ProjectedAttention, options: Options) -> Iterator[Self]:
        if cls.refusal(workload, options):
            return
        tiles, length = (size.coefficient for size in _extents(workload))
        is_deep = workload.producer.k.coefficient >= _SPREAD_FROM
        for rows in (_LONGEST, _SHORT) if length <= _SHORT else (_LONGEST,):
            yield cls(rows)
            spread = cls(rows, is_spread=True)
            fits = length <= rows and tiles * spread._cluster_size <= options.gpu.multiprocessors
            if is_deep and fits:
                yield spread

    @classmethod
    def refusal(cls, workload: ProjectedAttention, options: Options) -> str | None:
        gemm, attention = workload.pair
        _, heads, _, head = attention.query.shape
        shortest = _extents(workload)[1].at([symbol.low for symbol in workload.signature.symbols])
        needs = {
            "a Hopper GPU": options.gpu.has_wgmma,
            "heads of 64, or an even number of 32": head in (Size(32), Size(64))
            and (heads * head).coefficient % _COLUMNS == 0,
            f"sequences of at most {_LONGEST} tokens": shortest <= _LONGEST,
            "sums that stay in the tensor cores": not promotes_sums(gemm, options),
            "aligned 16-bit or fp8 operands that lie along K": gemm.a.dtype
            in (attention.query.dtype, *FLOAT8)
            and not gemm.k.symbols
            and contiguous_axis(gemm.a) == contiguous_axis(gemm.b) == COLUMN
            and cls()._gemm.always_takes(gemm)
            and cls()._attention.always_takes(attention),
            "an epilogue that reads only vectors": reads_only_vectors(gemm),
        }
        return first_unmet(needs)

    def cycles(self, workload: ProjectedAttention, gpu: Gpu) -> float:
        tiles, length = (size.coefficient for size in _extents(workload))
        if self.is_spread:
            fits = self.rows - _SHORT < length <= self.rows
            return 0.85 if fits and tiles <= self._most_spread_tiles(workload, gpu) else 1.1
        if self.rows == _SHORT:
            fits = _fewest_short_tiles(workload, gpu) <= tiles <= gpu.multiprocessors
            return 0.9 if fits and length <= _SHORT else 1.1
        full, spare = _rows_of_a_wave(gpu)
        is_full = tiles * length + spare >= ceil_div(tiles, gpu.multiprocessors) * full
        return 0.8 if is_full and _is_measured(workload) and length <= _LONGEST else 1.1

    def condition(self, workload: ProjectedAttention, options: Options) -> str:
        tiles, length = (size.spell(workload.signature.size_names) for size in _extents(workload))
        (full, spare), count = _rows_of_a_wave(options.gpu), options.gpu.multiprocessors
        if self.is_spread:
            fits = f"{self.rows - _SHORT} < {length} && {length} <= {self.rows}"
            return f"{fits} && {tiles} <= {self._most_spread_tiles(workload, options.gpu)}"
        if self.rows == _SHORT:
            fewest = _fewest_short_tiles(workload, options.gpu)
            return f"{length} <= {_SHORT} && {fewest} <= {tiles} && {tiles} <= {count}"
        is_full = f"{tiles} * {length} + {spare} >= ({tiles} + {count - 1}) / {count} * {full}"
        return f"{length} <= {_LONGEST} && {is_full}" if _is_measured(workload) else "false"

    @property
    def runtime_setting(self) -> int:
        return self._gemm.runtime_setting

    def members(self, workload: ProjectedAttention) -> Members:
        return {
            **self._attention.members(workload.consumer),
            **self._attention.atoms(workload.consumer, workload.consumer.head_sizes[1]),
            **self._projection(workload).members(workload.producer),
            "kHalvesLastWave": False,  # The tiles follow the sequences.
            "kAttentionOperands": len(workload.consumer.operands),
            "kScoreScale": repr(workload.consumer.scale),
        }

    def launch_count(self, workload: ProjectedAttention) -> int:
        return self._projection(workload).launch_count(workload.producer)

    def always_takes(self, workload: ProjectedAttention) -> bool:
        return True  # `condition` and the timed sizes keep longer sequences away.

    def __str__(self) -> str:
        cluster = f" cluster={self.rows // _SHORT}x3" * self.is_spread
        return f"wgmma {self._gemm.tile_m}x{self._gemm.tile_n}{cluster} with attention"

    @property
    def _cluster_size(self) -> int:
        return 3 * self.rows // _SHORT if self.is_spread else 1

    def _most_spread_tiles(self, workload: ProjectedAttention, gpu: Gpu) -> int:
        blocks = int((1 - _LEFT_FREE) * gpu.multiprocessors)
        return blocks // self._cluster_size if _is_measured(workload) else 0

    def _projection(self, workload: ProjectedAttention) -> HopperGemm:
        """A small tile's main loop has no time to spare for moments."""
        fuses_moments = workload.producer.moments is not None and not self.is_spread
        return replace(self._gemm, fuses_moments=fuses_moments)

    @property
    def _gemm(self) -> HopperGemm:
        if self.is_spread:
            return HopperGemm(_SHORT, _COLUMNS, "single", stages=11)
        schedule = "shared" if self.rows == _LONGEST else "single"
        return HopperGemm(self.rows, 3 * _COLUMNS, schedule, stages=4)

    @property
    def _attention(self) -> HopperAttention:
        return HopperAttention(self._gemm.tile_m, self.rows, blocks_per_sm=1, stages=4)


def _extents(workload: ProjectedAttention) -> tuple[Size, Size]:
    """How many tiles there are, and how many rows each has."""
    batch, heads, length, head = workload.consumer.query.shape
    columns = batch * heads * head
    return Size(columns.coefficient // _COLUMNS, columns.symbols), length


def _is_measured(workload: ProjectedAttention) -> bool:
    return workload.producer.k.coefficient <= _DEEPEST


def _fewest_short_tiles(workload: ProjectedAttention, gpu: Gpu) -> int:
    """Half a wave at the deepest that was measured."""
    depth = (workload.producer.k.coefficient - _SHALLOW) / (_DEEPEST - _SHALLOW)
    return gpu.multiprocessors + 1 if depth > 1 else max(round(depth * gpu.multiprocessors / 2), 0)


def _rows_of_a_wave(gpu: Gpu) -> tuple[int, ...]:
    return tuple(round(share * gpu.multiprocessors * _LONGEST) for share in (_FULL, _SPARE))

"""Configs of kernels/attention/."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Self

from ...gpus import GPUS, Gpu
from ...options import Options
from ...workloads import Attention, Workload
from ...workloads.dtypes import DTYPES
from ...workloads.sizes import ONE, ZERO
from ...workloads.views import COLUMN, ROW
from ..config import Config, Members, ceil_div
from . import cost

# Queries and keys.
_TILES = ((64, 32), (64, 64), (64, 128), (128, 64), (128, 128))
_SCALAR_TILE, _WIDE_SCALAR_TILE = (64, 32), (32, 16)  # The second is for fp32 heads over 128.
_HOPPER_TILES = (*itertools.product((64, 128, 192), (64, 128)), (256, 64))
# The most registers of a consumer, by the queries of a block and the blocks of a multiprocessor.
_HOPPER_REGISTERS = {(64, 1): 255, (64, 2): 168, (128, 1): 232, (192, 1): 160, (256, 1): 112}
# Two warpgroups have this many without taking any from the producer.
_EVEN_SHARE = 168
_BARRIER_BYTES = 320


@dataclass(frozen=True)
class _AttentionTile(Config[Attention]):
    """What every attention kernel has."""

    queries: int
    keys: int
    blocks_per_sm: int

    serves = Attention

    def members(self, attention: Attention) -> Members:
        (head, value_head), mask = attention.head_sizes, attention.mask
        before, after = ("kUnbounded" if side is None else side for side in astuple(mask.window))
        lookups = (
            f"Lookup<{DTYPES[each.table.dtype].cuda}, {attention.number_of(each.table)}, "
            f"{attention.number_of(each.columns)}, {each.by_key:d}, {each.has_rows:d}>"
            for each in mask.lookups
        )
        return {
            "Element": DTYPES[attention.query.dtype].cuda,
            "Result": DTYPES[attention.outputs[0].dtype].cuda,
            "Bias": DTYPES[(mask.bias or attention.query).dtype].cuda,
            "kBiasKind": f"BiasKind::k{mask.bias_kind}",
            "kCausal": f"Causal::k{mask.causal}",
            "kBefore": before,
            "kAfter": after,
            "kHidesQueries": mask.hides_queries,
            "kOutside": attention.number_of(mask.outside),
            "kStarts": 3 + len(mask.views) if attention.starts else -1,
            "Epilogue": "AttentionEpilogue" if attention.epilogue else "void",
            "Lookups": f"List<{', '.join(lookups)}>",
            "kHead": head,
            "kValueHead": value_head,
            "kQueries": self.queries,
            "kKeys": self.keys,
            "kBlocksPerSm": self.blocks_per_sm,
        }


@dataclass(frozen=True)
class TiledAttention(_AttentionTile):
    products: str  # "ampere" or "scalar".

    stored_name = "AttentionConfig"
    version = 2
    fitted = cost.TILED

    @classmethod
    def candidates(cls, attention: Attention, options: Options) -> Iterator[Self]:
        size = DTYPES[attention.query.dtype].bytes
        products = "scalar" if size == 4 else "ampere"
        key_row, value_row = _row_bytes(attention)
        scalar_tile = _WIDE_SCALAR_TILE if max(attention.head_sizes) > 128 else _SCALAR_TILE
        for queries, keys in [scalar_tile] if products == "scalar" else _TILES:
            needed = queries * max(key_row, value_row) + 2 * keys * (key_row + value_row + 4)
            registers = keys * 3 // 4 + value_row // size // 2 + 44
            blocks = min(
                options.gpu.shared_memory() // (needed + 1024), 32768 // queries // registers
            )
            if needed <= options.gpu.block_limit and (registers <= 255 or keys <= 32):
                yield cls(queries, keys, 1 if products == "scalar" else max(blocks, 1), products)

    @classmethod
    def plainest(cls, attention: Attention, options: Options) -> Self:
        return super().plainest(attention, replace(options, sm=86))

    def cycles(self, attention: Attention, gpu: Gpu) -> float:
        return cost.tiled_cycles(self, attention, gpu)

    def template(self, workload: Workload) -> tuple[str, ...]:
        return f"{self.products.title()}Attention", f"kernels/attention/{self.products}.cuh"

    def always_takes(self, attention: Attention) -> bool:
        return True

    def __str__(self) -> str:
        name = {"ampere": "mma", "scalar": "fma"}[self.products]
        return f"{name} {self.queries}x{self.keys} blocks={self.blocks_per_sm}"


@dataclass(frozen=True)
class HopperAttention(_AttentionTile):
    stages: int
    overlaps: bool = False  # A warpgroup's softmax runs beside its own next product.
    pingpong: bool = False  # The warpgroups take turns at the tensor cores.

    stored_name = "HopperAttention"
    version = 3
    kernel = "HopperAttention", "kernels/attention/hopper.cuh"
    uses_tma = True
    fitted = cost.HOPPER

    @classmethod
    def candidates(cls, attention: Attention, options: Options) -> Iterator[Self]:
        if not options.gpu.has_wgmma or not _has_tma_operands(attention):
            return
        choices = _HOPPER_TILES, (2, 4), (False, True), (False, True)
        most_queries = _most_queries(attention)
        for (queries, keys), stages, overlaps, pingpong in itertools.product(*choices):
            # Overlapping the softmax needs two warpgroups, and heads of at most 128. Ping-pong
            # needs that overlap.
            if pingpong > overlaps or (overlaps and queries == 64):
                continue
            if queries > most_queries or (overlaps and max(attention.head_sizes) > 128):
                continue
            for blocks in (2, 1):
                config = cls(queries, keys, blocks, stages, overlaps, pingpong)
                has_room = config._query_stages(attention, options.gpu) > 0
                most_registers = _HOPPER_REGISTERS.get((queries, blocks), 0)
                if has_room and config._registers(attention) <= most_registers:
                    yield config
                    break

    def _query_stages(self, attention: Attention, gpu: Gpu = GPUS[90]) -> int:
        """Two tiles let the next queries load early. Only the widest heads make do with one."""
        key_row, value_row = _row_bytes(attention)
        keys = self.stages * self.keys * (key_row + value_row + 4) + _BARRIER_BYTES
        left = gpu.shared_memory(self.blocks_per_sm) - keys - self._lookup_bytes(attention)
        tiles = min(left // (self.queries * max(key_row, value_row)), 2)
        return tiles if tiles == 2 or value_row > 256 else 0

    def _lookup_bytes(self, attention: Attention) -> int:
        """The bytes of every warp's StagedRows, in kernels/attention/lookups.cuh."""
        shapes = {False: (16, self.keys), True: (self.keys, 16)}
        staged = attention.mask.lookups if _stages_lookups(attention) else ()
        elements = sum(rows * (2 * run + 8) for rows, run in (shapes[x.by_key] for x in staged))
        return self.queries // 16 * elements * 2

    def _registers(self, attention: Attention) -> int:
        """A consumer's registers, for its scores, weights, accumulators and the rest."""
        others = self.keys // 4 + 32 if self.overlaps else self.keys // 8 + 40
        return self.keys // 2 + _row_bytes(attention)[1] // 4 + others

    def cycles(self, attention: Attention, gpu: Gpu) -> float:
        return cost.hopper_cycles(self, attention, gpu)

    def members(self, attention: Attention) -> Members:
        moves = self.queries > 128 or (
            self.queries == 128 and (self.overlaps or self._registers(attention) > _EVEN_SHARE)
        )
        return {
            **super().members(attention),
            "kIsPacked": attention.signature.packing is not None,
            "kStages": self.stages,
            "kQueryStages": self._query_stages(attention),
            "kStagesLookups": _stages_lookups(attention),
            "kOverlaps": self.overlaps,
            "kPingPong": self.pingpong,
            "kConsumerRegisters": _HOPPER_REGISTERS[self.queries, 1] if moves else 0,
            **self.atoms(attention, _row_bytes(attention)[1] // 2),
        }

    def atoms(self, attention: Attention, value_columns: int) -> Members:
        types = "F32F16F16" if attention.query.dtype == "float16" else "F32BF16BF16"
        along, across = "gmma::Major::K", "gmma::Major::MN"
        return {
            "QkAtom": f"gmma::MMA_64x{self.keys}x16_{types}_SS<{along}, {along}>",
            "PvAtom": f"gmma::MMA_64x{value_columns}x16_{types}_RS<{along}, {across}>",
        }

    def always_takes(self, attention: Attention) -> bool:
        return _has_tma_operands(attention)

    def __str__(self) -> str:
        tile = f"wgmma {self.queries}x{self.keys} stages={self.stages} blocks={self.blocks_per_sm}"
        return " ".join([tile, *["overlaps"] * self.overlaps, *["pingpong"] * self.pingpong])


def _row_bytes(attention: Attention) -> list[int]:
    """The bytes of a key and of a value, in shared memory."""
    size = DTYPES[attention.query.dtype].bytes
    return [ceil_div(width * size, 128) * 128 for width in attention.head_sizes]


def _most_queries(attention: Attention) -> float:
    """A block taller than its window mostly skips, and staged tables fill a larger one's memory."""
    before, after = astuple(attention.mask.window)
    if _stages_lookups(attention):
        return 64
    return math.inf if before is None or after is None else max(before + after, 64)


def _stages_lookups(attention: Attention) -> bool:
    """Whether every table has a row for each token, which can be copied 16 bytes at a time."""
    return bool(attention.mask.lookups) and all(
        each.has_rows
        and DTYPES[each.table.dtype].bytes == 2
        and each.table.is_aligned(COLUMN, 8)
        and each.table.shape[COLUMN].coefficient % 8 == 0
        for each in attention.mask.lookups
    )


def _has_tma_operands(attention: Attention) -> bool:
    views = (*attention.inputs[:3], *attention.outputs)
    fewest_keys = attention.key.shape[ROW].at([s.low for s in attention.signature.symbols])
    return (
        DTYPES[attention.query.dtype].bytes == 2
        and not attention.starts
        and fewest_keys > 0
        and all(width % 8 == 0 for width in attention.head_sizes)
        and all(view.is_aligned(COLUMN, 8) for view in views)
        and all(view.strides[ROW] != ZERO or view.shape[ROW] == ONE for view in views)
    )

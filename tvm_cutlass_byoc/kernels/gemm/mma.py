"""Configs of kernels/gemm/mma.cuh: cp.async and mma.sync."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Self

import numpy as np

from ...gpus import Gpu
from ...options import Options
from ...workloads import Gemm
from ...workloads.dtypes import DTYPES, FLOAT8
from ...workloads.gemm import contiguous_axis
from ...workloads.views import COLUMN
from ..config import Config, Members, ceil_div
from . import mma_cost
from .hopper import SWIZZLE_SIZE, promotes_sums
from .mma_cost import Tilings
from .tiled import has_vectors, operand_members, takes_width

# Rows and columns of a block's tile and of a warp's, the bytes of a row in a stage, and the stages.
# All fit the 99 KiB of an L4. Those of under 50 KiB let such a card hold two blocks.
_TILES = (
    (128, 256, 64, 64, 64, 4),
    (256, 128, 64, 64, 64, 4),
    (128, 192, 64, 48, 64, 4),
    (128, 128, 64, 64, 128, 3),
    (128, 128, 64, 64, 64, 4),
    (128, 128, 64, 64, 64, 3),
    (128, 96, 64, 48, 128, 3),
    (128, 64, 64, 32, 128, 4),
    (128, 64, 64, 32, 64, 4),
    (128, 32, 32, 32, 128, 4),
    (64, 128, 32, 64, 128, 3),
    (64, 64, 32, 32, 128, 6),
    (64, 64, 32, 32, 128, 3),
    (64, 48, 16, 48, 128, 6),
    (32, 64, 16, 32, 128, 8),
    (32, 32, 16, 16, 128, 8),
    (16, 64, 16, 16, 128, 8),
    (16, 32, 16, 16, 128, 8),
)
_SPLITS = (1, 2, 4, 8)
_REGISTERS = 65536  # A multiprocessor has this many.


@dataclass(frozen=True)
class MmaGemm(Config[Gemm]):
    tile_m: int
    tile_n: int
    warp_m: int
    warp_n: int
    row_bytes: int
    stages: int
    _: KW_ONLY
    split_k: int = 1
    swizzle_size: int = SWIZZLE_SIZE
    promotes: bool = False  # Each instruction's fp8 sums are added up in fp32.

    serves = Gemm
    stored_name = "MmaGemm"
    version = 1
    kernel = "MmaGemm", "kernels/gemm/mma.cuh"
    fitted = mma_cost.FITTED
    tiles: ClassVar[Sequence[tuple[int, int, int, int, int, int]]] = _TILES

    @classmethod
    def is_offered(cls, options: Options) -> bool:
        """Hopper's own GEMM takes the same operands, at twice the rate."""
        return not options.gpu.has_wgmma

    @classmethod
    def candidates(cls, gemm: Gemm, options: Options) -> Iterator[Self]:
        if not _has_rows_of_vectors(gemm) or (
            gemm.a.dtype in FLOAT8 and not options.gpu.has_float8
        ):
            return
        splits = [n for n in _SPLITS if n in (options.split_k_slices or _SPLITS)]
        for config in cls._legal(tuple(splits), promotes_sums(gemm, options)):
            if config._has_workspace(gemm, ()) and takes_width(gemm, config.tile_n):
                yield config
                # In row-major order, a block finds the moments once for a run of tiles.
                if gemm.moments and gemm.m.coefficient > 2 * config.tile_m and config.split_k == 1:
                    yield config._row_major

    @classmethod
    @functools.cache
    def _legal(cls, splits: tuple[int, ...], promotes: bool) -> list[Self]:
        pairs = itertools.product(cls.tiles, splits)
        return [cls(*tile, split_k=split, promotes=promotes) for tile, split in pairs]

    def cycles(self, gemm: Gemm, gpu: Gpu) -> float:
        return self.cycles_of([self], gemm, gpu)[0]

    @classmethod
    def cycles_of(cls, configs: Sequence[Self], gemm: Gemm, gpu: Gpu) -> Sequence[float]:
        tilings = Tilings(*np.array([config._tiling for config in configs]).T)
        return mma_cost.cycles(tilings, cls.fitted, gemm, gpu).tolist()

    @property
    def runtime_setting(self) -> int:
        return self.swizzle_size

    @property
    def warps(self) -> int:
        return self.tile_m // self.warp_m * (self.tile_n // self.warp_n)

    @property
    def shared_bytes(self) -> int:
        """The stages, and two moments for each row."""
        return (self.tile_m + self.tile_n) * self.row_bytes * self.stages + 8 * self.tile_m

    @property
    def blocks_per_sm(self) -> int:
        """As many as the registers allow: for sums, two sets of fragments, and addresses."""
        registers = self.warp_m * self.warp_n // 32 + (self.warp_m + self.warp_n) // 2 + 64
        return min(_REGISTERS // (32 * self.warps * min(registers, 256)), 16 // self.warps, 3)

    def members(self, gemm: Gemm) -> Members:
        return {
            **operand_members(gemm),
            "kTileM": self.tile_m,
            "kTileN": self.tile_n,
            "kWarpM": self.warp_m,
            "kWarpN": self.warp_n,
            "kRowBytes": self.row_bytes,
            "kStages": self.stages,
            "kSplitK": self.split_k,
            "kBlocksPerSm": self.blocks_per_sm,
            "kPromotes": self.promotes,
            "kFusesMoments": bool(gemm.moments),
            "kRun": self.run(gemm),
        }

    def always_takes(self, gemm: Gemm) -> bool:
        largest = [symbol.high or 2**31 for symbol in gemm.signature.symbols]
        return _has_rows_of_vectors(gemm) and self._has_workspace(gemm, largest)

    def __str__(self) -> str:
        tile = f"{self.tile_m}x{self.tile_n}x{self.row_bytes}B warp={self.warp_m}x{self.warp_n}"
        split = f" split={self.split_k}" * (self.split_k > 1)
        swizzle = f" swizzle={self.swizzle_size}" * (self.swizzle_size != SWIZZLE_SIZE)
        return f"mma.sync {tile} stages={self.stages}{split}{swizzle}"

    def run(self, gemm: Gemm) -> int:
        """How many neighbouring results a lane holds: 16 bytes, if the tensors allow."""
        views = [*gemm.outputs, *(view for s in gemm.epilogue.sources for view in s.vectors)]
        widest = min(16 // DTYPES[gemm.outputs[0].dtype].bytes, 8)
        run = math.gcd(widest, self.warp_n // 4 // (1 + gemm.is_paired))
        while run > 1 and not all(has_vectors(view, COLUMN, run) for view in views):
            run //= 2
        return run

    def _has_workspace(self, gemm: Gemm, values: Sequence[int]) -> bool:
        """Whether each tile has room for a Slot of kernels/gemm/mma_split_k.cuh."""
        if self.split_k == 1:
            return True
        m, n, batch = (size.at(values) for size in (gemm.m, gemm.n, gemm.batch))
        slot = self.split_k * (self.tile_m * self.tile_n * 4 + self.warps * 32 * 8) + 128
        slots = max(batch * ceil_div(m, self.tile_m) * ceil_div(n, self.tile_n), 1)
        return slots * slot <= gemm.signature.workspace_bytes

    @functools.cached_property
    def _row_major(self) -> Self:
        return replace(self, swizzle_size=1)

    @functools.cached_property
    def _tiling(self) -> np.ndarray:
        return np.array([getattr(self, name) for name in Tilings._fields])


def _has_rows_of_vectors(gemm: Gemm) -> bool:
    """Whether both operands have at most 16 bits, and lie along K in whole runs of 16 bytes."""
    size = DTYPES[gemm.a.dtype].bytes
    return (
        size <= 2
        and gemm.is_never_shallow
        and all(
            contiguous_axis(view) == COLUMN and has_vectors(view, COLUMN, 16 // size)
            for view in (gemm.a, gemm.b)
        )
    )

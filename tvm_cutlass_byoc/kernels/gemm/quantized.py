"""Configs of kernels/gemm/quantized.cuh."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ...gpus import GPUS, Gpu
from ...options import Options
from ...workloads import QuantizedGemm
from ...workloads.views import COLUMN
from ..config import Members
from .tiled import SplitKGemm, operand_members, slices_of_k

# Rows and columns of a block's tile and of a warp's.
_TILES = ((16, 128, 16, 32), (16, 256, 16, 32), (64, 128, 32, 64), (128, 128, 64, 32))
_LONE_STEP = 450  # The cycles of a step, where no other block hides its latencies.


@dataclass(frozen=True)
class AmpereQuantizedGemm(SplitKGemm[QuantizedGemm]):
    tile_m: int
    tile_n: int
    warp_m: int
    warp_n: int
    is_aligned: bool  # Operands move 16 bytes at a time.
    split_k: int = 1

    serves = QuantizedGemm
    stored_name = "AmpereQuantizedGemm"
    version = 1
    kernel = "QuantizedGemm", "kernels/gemm/quantized.cuh"
    tile_k = 64

    @classmethod
    def candidates(cls, gemm: QuantizedGemm, options: Options) -> Iterator[Self]:
        for tile in _TILES:
            yield from (cls(*tile, _is_aligned(gemm), n) for n in slices_of_k(gemm, options))

    @classmethod
    def plainest(cls, gemm: QuantizedGemm, options: Options) -> Self:
        return cls(*_TILES[0], is_aligned=False)

    def cycles(self, gemm: QuantizedGemm, gpu: Gpu) -> float:
        stage, stages = self._stage_bytes(gemm), self._stages(gemm)
        # Decoding a weight costs about as much as Hopper's multiplying it by 16 rows.
        rate = 900 / (1 / gpu.tensor_speed + 16 / self.warp_m)
        resident = gpu.shared_memory() // (stage * stages)
        return self._cycles(gemm, gpu, rate, 32, _LONE_STEP, resident)

    def members(self, gemm: QuantizedGemm) -> Members:
        return {
            **operand_members(gemm),
            "kBits": gemm.bits,
            "kGroup": gemm.group,
            "kTileM": self.tile_m,
            "kTileN": self.tile_n,
            "kTileK": self.tile_k,
            "kWarpM": self.warp_m,
            "kWarpN": self.warp_n,
            "kStages": self._stages(gemm),
            "kIsAligned": self.is_aligned,
        }

    def always_takes(self, gemm: QuantizedGemm) -> bool:
        return _is_aligned(gemm) or not self.is_aligned

    def __str__(self) -> str:
        split = f" split={self.split_k}" if self.split_k > 1 else ""
        return f"mma {self.tile_m}x{self.tile_n}{' unaligned' * (not self.is_aligned)}{split}"

    def _stage_bytes(self, gemm: QuantizedGemm) -> int:
        a = self.tile_m * (self.tile_k + 8) * 2
        b = self.tile_k * (self.tile_n * gemm.bits // 8 + 16)
        return a + b + self.tile_k // math.gcd(gemm.group, self.tile_k) * self.tile_n * 2

    def _stages(self, gemm: QuantizedGemm) -> int:
        """As many as the smallest supported GPU holds. Larger ones hold two such blocks."""
        return min(GPUS[80].block_limit // self._stage_bytes(gemm), 6)


def _is_aligned(gemm: QuantizedGemm) -> bool:
    vectors = (gemm.a, *filter(None, [gemm.scales]))
    is_whole = gemm.k.coefficient % 8 == 0 and gemm.n.coefficient * gemm.bits % 128 == 0
    return is_whole and all(view.is_aligned(COLUMN, 8) for view in vectors)

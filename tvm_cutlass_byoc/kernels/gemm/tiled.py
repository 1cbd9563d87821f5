"""Configs of kernels/gemm/tiled.cuh: CUTLASS's Ampere main loop, and one that takes anything."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self, TypeVar

from ...gpus import Gpu
from ...options import Options
from ...workloads import BlockScaledGemm, Gemm, GroupedGemm, View
from ...workloads.block_scaled import BLOCK
from ...workloads.dtypes import DTYPES, FLOAT8
from ...workloads.gemm import contiguous_axis
from ...workloads.views import COLUMN, ROW
from ..config import Config, Members, ceil_div
from ..convolution.configs import patches_member
from .mma_cost import DRAM_SHARE

G = TypeVar("G", bound=Gemm)
# Rows and columns of a block's tile and of a warp's, by the instructions that multiply.
_TENSOR_TILES = ((128, 256, 64, 64), (128, 128, 64, 64), (64, 128, 32, 64), (64, 64, 32, 32))
# Aligned 16-bit matrices that lie along K also come in steps of twice the depth.
_DEEP_TILES = ((128, 128, 64, 64), (128, 64, 64, 32), (64, 64, 32, 32), (32, 64, 16, 32))
_TILES = {
    "exact": ((128, 128, 32, 64), (64, 64, 32, 32)),
    # CUTLASS keeps a second set of sums, since tensor cores keep few bits of an fp8 sum.
    "float8": ((128, 128, 64, 32), (64, 128, 32, 64), (64, 64, 32, 32)),
    "3xtf32": ((128, 64, 64, 32), (64, 64, 32, 32)),
    "float64": ((128, 128, 64, 32), (64, 64, 32, 32), (32, 32, 16, 16)),
    "hopper_float64": (
        (128, 128, 64, 32),
        (128, 64, 32, 32),
        (64, 64, 32, 16),
        (64, 64, 32, 32),
        (32, 32, 16, 16),
    ),
}
# The instruction's shape, CUTLASS's operator, and the depth of a tile.
_INSTRUCTIONS = {
    "16bit": ((16, 8, 16), "OpMultiplyAdd", 32),
    "int8": ((16, 8, 32), "OpMultiplyAddSaturate", 64),
    "float8": ((16, 8, 32), "OpMultiplyAdd", 64),
    "exact": ((1, 1, 1), "OpMultiplyAdd", 8),
    "tf32": ((16, 8, 8), "OpMultiplyAdd", 16),
    "3xtf32": ((16, 8, 8), "OpMultiplyAddFastF32", 16),
    "float16": ((16, 8, 8), "OpMultiplyAddFastF16", 16),
    "float64": ((8, 8, 4), "OpMultiplyAdd", 16),
    "hopper_float64": ((16, 8, 4), "OpMultiplyAdd", 16),
}
# Multiply-adds a cycle that one of Hopper's multiprocessors reaches.
_RATES: dict[str, float] = {
    "16bit": 900,
    "int8": 1800,
    "tf32": 400,
    "float16": 450,
    "3xtf32": 150,
    "exact": 80,
}
_RATES["float8"] = _RATES["int8"]


def operand_members(gemm: Gemm) -> Members:
    moments = gemm.moments
    return {
        "A": DTYPES[gemm.a.dtype].cuda,
        "B": DTYPES[gemm.b.dtype].cuda,
        "Accumulator": DTYPES[gemm.accumulator].cuda,
        "Patches": patches_member(gemm),
        "End": DTYPES[gemm.ends.dtype].cuda if isinstance(gemm, GroupedGemm) else "void",
        "kTransposedA": contiguous_axis(gemm.a) == ROW,
        "kTransposedB": contiguous_axis(gemm.b) == ROW,
        "kPaired": gemm.is_paired,
        "kScalesBlocks": isinstance(gemm, BlockScaledGemm),
        "kScale": gemm.number_of(moments.scale if moments else None),
        "kMean": gemm.number_of(moments.mean if moments else None),
        "kSubtractsMean": bool(moments and moments.subtracts_mean),
    }


class SplitKGemm(Config[G]):
    """A GEMM whose blocks may each take a slice of K, which a second kernel then adds up."""

    tile_m: int
    tile_n: int
    split_k: int

    @property
    @abstractmethod
    def tile_k(self) -> int:
        """The depth of one step of the main loop."""

    @property
    def runtime_setting(self) -> int:
        return self.split_k

    def launch_count(self, gemm: G) -> int:
        return 1 + bool(gemm.moments) + (self.split_k > 1)

    def _stage_bytes(self, gemm: G) -> int:
        """The bytes that one step of the main loop loads."""
        return (self.tile_m + self.tile_n) * self.tile_k * DTYPES[gemm.a.dtype].bytes

    def _cycles(
        self, gemm: G, gpu: Gpu, rate: float, bandwidth: float, latency: float, resident: int
    ) -> float:
        """`resident` blocks share a multiprocessor, and hide each other's `latency` of a step."""
        m, n, k, batch = gemm.extents
        area, stage = self.tile_m * self.tile_n, self._stage_bytes(gemm)
        blocks = batch * ceil_div(m, self.tile_m) * ceil_div(n, self.tile_n) * self.split_k
        waves = ceil_div(blocks, gpu.multiprocessors)
        busy = max(area * self.tile_k / rate, stage / bandwidth) + stage / 256
        step = max(busy, latency / min(waves, resident))
        tile = step * ceil_div(k, self.tile_k * self.split_k) + area / 8
        summing = 3000 + batch * m * n * self.split_k / 300 if self.split_k > 1 else 0
        # Every config waits alike for B to come from memory, and the other families count that too.
        weights = batch * n * k * DTYPES[gemm.b.dtype].bytes / (DRAM_SHARE * gpu.card.bandwidth)
        return 5000 + waves * tile + summing + weights


@dataclass(frozen=True)
class AmpereGemm(SplitKGemm[Gemm]):
    tile_m: int
    tile_n: int
    warp_m: int
    warp_n: int
    stages: int
    math: str  # A key of _INSTRUCTIONS.
    alignment: int  # In elements.
    split_k: int = 1
    is_deep: bool = False

    serves = Gemm
    stored_name = "AmpereGemm"
    version = 2
    kernel = "AmpereGemm", "kernels/gemm/ampere.cuh"

    @classmethod
    def candidates(cls, gemm: Gemm, options: Options) -> Iterator[Self]:
        size, math = DTYPES[gemm.a.dtype].bytes, _math(gemm, options)
        is_transposed = ROW in map(contiguous_axis, (gemm.a, gemm.b))
        if (size == 1 and is_transposed) or isinstance(gemm, BlockScaledGemm):
            return
        # Hopper multiplies fp8 by wgmma alone, and would run mma.sync in fp16.
        if math == "float8" and (options.gpu.has_wgmma or not options.gpu.has_float8):
            return
        # cp.async moves 4, 8 or 16 bytes, and CUTLASS's fp64 and scalar loops one element.
        is_scalar = math == "exact" or size == 8
        alignments = [1] if is_scalar else [16 // size, 8 // size, 4 // size]
        alignments = [elements for elements in alignments if _is_aligned(gemm, elements)]
        for alignment in alignments[: None if options.profile_all_alignments else 1]:
            tiles = [(tile, False) for tile in _TILES.get(math, _TENSOR_TILES)]
            if math == "16bit" and alignment == 8 and _is_dense_along_k(gemm):
                tiles += [(tile, True) for tile in _DEEP_TILES]
            for tile, is_deep in tiles:
                stage_bytes = (tile[0] + tile[1]) * _INSTRUCTIONS[math][2] * (1 + is_deep) * size
                sums_bytes = tile[0] * (tile[1] + 8) * DTYPES[gemm.accumulator].bytes
                stages = min(options.gpu.block_limit // stage_bytes, 4)
                if stages >= 3 and sums_bytes <= options.gpu.block_limit:
                    for slices in slices_of_k(gemm, options):
                        yield cls(*tile, stages, math, alignment, slices, is_deep)

    def cycles(self, gemm: Gemm, gpu: Gpu) -> float:
        size = DTYPES[gemm.a.dtype].bytes
        bandwidth = 32 * (self.alignment * size / 16) ** 0.5 if size < 4 else 32
        resident = gpu.shared_memory() // (self._stage_bytes(gemm) * self.stages)
        rate, latency = _RATES.get(self.math, 100), 800 / (self.stages - 1)
        if self.math not in ("exact", "float64", "hopper_float64"):
            rate *= gpu.tensor_speed
        return self._cycles(gemm, gpu, rate, bandwidth, latency, resident)

    @property
    def tile_k(self) -> int:
        return _INSTRUCTIONS[self.math][2] * (1 + self.is_deep)

    def members(self, gemm: Gemm) -> Members:
        shape, operation, _ = _INSTRUCTIONS[self.math]
        return {
            **operand_members(gemm),
            "Cores": f"cutlass::arch::OpClass{'Simt' if self.math == 'exact' else 'TensorOp'}",
            "Instruction": f"cutlass::gemm::GemmShape<{', '.join(map(str, shape))}>",
            "Operation": f"cutlass::arch::{operation}",
            "kTileM": self.tile_m,
            "kTileN": self.tile_n,
            "kTileK": self.tile_k,
            "kWarpM": self.warp_m,
            "kWarpN": self.warp_n,
            "kStages": self.stages,
            "kAlignment": self.alignment,
        }

    def always_takes(self, gemm: Gemm) -> bool:
        return _is_aligned(gemm, self.alignment)

    def __str__(self) -> str:
        name = f"{'fma' if self.math == 'exact' else 'mma'} {self.tile_m}x{self.tile_n}"
        shape = f"warp={self.warp_m}x{self.warp_n} stages={self.stages} align={self.alignment}"
        split = f" split={self.split_k}" if self.split_k > 1 else ""
        return f"{name}{' deep' * self.is_deep} {shape}{split}"


@dataclass(frozen=True)
class AnyGemm(SplitKGemm[Gemm]):
    split_k: int = 1

    serves = Gemm
    stored_name = "AnyGemm"
    version = 2
    kernel = "AnyGemm", "kernels/gemm/any.cuh"
    tile_m = 64
    tile_n = 64
    tile_k = 32

    @classmethod
    def candidates(cls, gemm: Gemm, options: Options) -> Iterator[Self]:
        return map(cls, slices_of_k(gemm, options))

    @classmethod
    def plainest(cls, gemm: Gemm, options: Options) -> Self:
        return cls()

    def cycles(self, gemm: Gemm, gpu: Gpu) -> float:
        size = DTYPES[gemm.a.dtype].bytes
        rate = 300 * gpu.tensor_speed if size <= 2 else 30
        return self._cycles(gemm, gpu, rate, bandwidth=4 * size, latency=1000, resident=3)

    def members(self, gemm: Gemm) -> Members:
        return {**operand_members(gemm), "kTileM": self.tile_m, "kTileN": self.tile_n}

    def always_takes(self, gemm: Gemm) -> bool:
        return True

    def __str__(self) -> str:
        return "any" + (f" split={self.split_k}" if self.split_k > 1 else "")


def _math(gemm: Gemm, options: Options) -> str:
    float64 = "hopper_float64" if options.gpu.has_wgmma else "float64"
    names = {"float32": options.float32, "float64": float64, "int8": "int8", "uint8": "int8"}
    return (names | dict.fromkeys(FLOAT8, "float8")).get(gemm.a.dtype, "16bit")


def takes_width(gemm: Gemm, tile_n: int) -> bool:
    """A tile of a block-scaled GEMM must lie within one block of B."""
    return not isinstance(gemm, BlockScaledGemm) or BLOCK % tile_n == 0


def has_vectors(view: View, axis: int, elements: int) -> bool:
    """Whether an axis is made of whole, aligned vectors of this many elements."""
    return view.is_aligned(axis, elements) and view.shape[axis].coefficient % elements == 0


def _is_dense_along_k(gemm: Gemm) -> bool:
    is_plain = patches_member(gemm) == "void"
    return is_plain and ROW not in map(contiguous_axis, (gemm.a, gemm.b))


def _is_aligned(gemm: Gemm, elements: int) -> bool:
    are_whole = (has_vectors(view, contiguous_axis(view), elements) for view in (gemm.a, gemm.b))
    return gemm.is_never_shallow and all(are_whole)


def slices_of_k(gemm: Gemm, options: Options) -> list[int]:
    """The ways to cut K for which the workspace has room."""
    outputs = max(gemm.work.coefficient, 1) * DTYPES[gemm.accumulator].bytes
    most = min(
        gemm.signature.workspace_bytes // outputs, ceil_div(gemm.a.shape[COLUMN].coefficient, 64)
    )
    wanted = options.split_k_slices or (1, 2, 4, 8, 16, 32, 64)
    return [slices for slices in wanted if slices <= most] or [1]

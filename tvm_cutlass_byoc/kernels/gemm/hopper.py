"""Configs of kernels/gemm/hopper.cuh: TMA and wgmma."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from ...gpus import GPUS, Gpu
from ...options import Options
from ...workloads import BlockScaledGemm, Convolution, Gemm, GroupedGemm, View, Workload
from ...workloads.dtypes import DTYPES, FLOAT8
from ...workloads.gemm import contiguous_axis
from ...workloads.views import COLUMN, ROW
from ..config import Config, Members
from ..convolution.configs import tma_depth
from . import hopper_cost
from .hopper_cost import ROW_BYTES, SWIZZLE_SIZE, Tilings
from .tiled import has_vectors, operand_members, takes_width

_MIN_STAGES, _MAX_STAGES = 3, 16  # Fewer stages cannot hide TMA's latency.
_BARRIER_BYTES = 512
_SHORT_K = 4096
_MOST_SUMS = 192  # The registers that a thread has for its accumulators.

# Tile rows and columns, by how warpgroups divide the work.
_TILES: dict[str, dict[int, tuple[int, ...]]] = {
    "single": {64: (16, 32, 48, 64, 96, 128, 192)},
    "shared": {128: (32, 48, 64, 96, 128, 160, 192, 224, 256), 256: (64, 128)},
    "pingpong": {64: (64, 128, 192, 256), 128: (64, 96, 128, 160, 192)},
}
_RARE_WIDTHS = (48, 160, 224)  # CUTLASS keeps these atoms in a second header.
# Blocks along M, along N and along K. hopper_pipeline.cuh says why no cluster has two axes.
_CLUSTERS = ((1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 4, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8))
_ATOM_TYPES = {
    "float32": "TF32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int8": "S8",
    "uint8": "U8",
    "float8_e4m3fn": "E4M3",
    "float8_e5m2": "E5M2",
}


@dataclass(frozen=True)
class _Layout:
    """All that decides which tiles are legal. No size does, so a dynamic GEMM lists them once."""

    operand_bytes: int
    output_bytes: int
    axes: tuple[int, int]  # The contiguous ones of A and B.
    is_paired: bool
    source: int  # As `tma_source` gives it.
    has_byte_output: bool  # The second output has 8 bits, and TMA could write it.
    gathers: bool  # A's rows are picked from a table.
    scales_blocks: bool
    suits_wide_turns: bool  # A group's state, or a long tree's code, would not fit such a tile.

    @classmethod
    def of(cls, gemm: Gemm) -> Self:
        size = DTYPES[gemm.outputs[0].dtype].bytes
        axes = contiguous_axis(gemm.a), contiguous_axis(gemm.b)
        has_byte_output = any(
            DTYPES[view.dtype].bytes == 1 and _is_tma_aligned(view, COLUMN)
            for view in gemm.outputs[1:2]
        )
        operand_bytes, source = DTYPES[gemm.a.dtype].bytes, tma_source(gemm)
        kinds = _gathers(gemm), isinstance(gemm, BlockScaledGemm)
        is_short = hopper_cost.has_short_tree(gemm) and not isinstance(gemm, GroupedGemm)
        return cls(
            operand_bytes, size, axes, gemm.is_paired, source, has_byte_output, *kinds, is_short
        )


@dataclass(frozen=True)
class HopperGemm(Config[Gemm]):
    tile_m: int
    tile_n: int
    schedule: str
    stages: int
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    blocks_per_sm: int = 1
    # The raster order visits this many rows of tiles together, as a threadblock swizzle does.
    swizzle_size: int = field(default=SWIZZLE_SIZE, metadata={"stored_as": "band"})
    promotes: bool = False  # Each stage's fp8 sums are added up in fp32.
    staged: bool = True  # The output leaves by TMA, which needs it aligned.
    fuses_moments: bool = False  # The main loop finds them, and not a kernel before it.

    serves = Gemm
    stored_name = "HopperGemm"
    version = 3
    uses_tma = True
    fitted = hopper_cost.FITTED
    tiles: ClassVar = _TILES

    @classmethod
    def candidates(cls, gemm: Gemm, options: Options) -> Iterator[Self]:
        is_transposed = ROW in map(contiguous_axis, (gemm.a, gemm.b))
        if (
            not options.gpu.has_wgmma
            or gemm.a.dtype not in _ATOM_TYPES
            or (gemm.a.dtype == "float32" and options.float32 not in ("tf32", "float16"))
            or (is_transposed and DTYPES[gemm.a.dtype].bytes == 1)
            or not _has_tma_operands(gemm)
        ):
            return
        promotes, rows = promotes_sums(gemm, options), gemm.extents[0]
        # A split K needs a block for each tile, and only the device knows how many groups have.
        splits = (1,) if isinstance(gemm, GroupedGemm) else options.split_k_slices
        sees_rows = bool(gemm.moments) and contiguous_axis(gemm.a) == COLUMN
        for config in cls._legal(_Layout.of(gemm), promotes, _has_tma_output(gemm)):
            if config.split_k in (splits or (config.split_k,)) and takes_width(gemm, config.tile_n):
                is_tall = rows > 2 * config.swizzle_size * config.tile_m * config.cluster_m
                yield config
                if config.tile_m * config.cluster_m == 64 and rows > SWIZZLE_SIZE * 64:
                    yield config._in_tall_bands
                if is_tall:
                    yield config._row_major
                if sees_rows and config.split_k == 1 and not config._is_wide_in_turns:
                    yield config._with_moments
                    # In row-major order, a block finds the moments once for a run of tiles.
                    if rows > 2 * config.tile_m:
                        yield config._with_moments._row_major

    @classmethod
    @functools.cache
    def _legal(cls, layout: _Layout, promotes: bool, staged: bool) -> list[Self]:
        configs = (
            cls(tile_m, tile_n, schedule, 0, *cluster, blocks, promotes=promotes, staged=staged)
            for schedule, tiles in cls.tiles.items()
            for tile_m, widths in tiles.items()
            for tile_n, cluster, blocks in itertools.product(widths, _CLUSTERS, (1, 2))
        )
        deepest = (replace(config, stages=config._most_stages(layout)) for config in configs)
        return [config for config in deepest if config._is_legal(layout)]

    def cycles(self, gemm: Gemm, gpu: Gpu) -> float:
        return self.cycles_of([self], gemm, gpu)[0]

    @classmethod
    def cycles_of(cls, configs: Sequence[Self], gemm: Gemm, gpu: Gpu) -> Sequence[float]:
        tilings = Tilings(*np.array([config._tiling for config in configs]).T)
        return hopper_cost.cycles(tilings, cls.fitted, gemm, gpu).tolist()

    def launch_count(self, gemm: Gemm) -> int:
        return 1 + bool(gemm.moments and not self.fuses_moments)

    @property
    def consumers(self) -> int:
        return 1 if self.schedule == "single" else 2

    @property
    def atoms(self) -> int:
        """The 64-row pieces of a tile that one warpgroup computes."""
        return self.tile_m // 64 // (2 if self.schedule == "shared" else 1)

    def result_width(self, is_paired: bool) -> int:
        """The columns of the output that one block writes for a tile."""
        return self.tile_n // self.split_k // (1 + is_paired)

    @property
    def runtime_setting(self) -> int:
        return self.swizzle_size

    @property
    def atom_headers(self) -> list[str]:
        return ["cute/arch/mma_sm90_gmma_ext.hpp"] if self.tile_n in _RARE_WIDTHS else []

    def template(self, workload: Workload) -> tuple[str, ...]:
        if isinstance(workload, Convolution):
            return "HopperConvolution", "kernels/convolution/hopper.cuh", *self.atom_headers
        return "HopperGemm", "kernels/gemm/hopper.cuh", *self.atom_headers

    def members(self, gemm: Gemm) -> Members:
        return {
            **operand_members(gemm),
            "Atom": self._atom(gemm),
            "kTileM": self.tile_m,
            "kTileN": self.tile_n,
            "kStages": self.stages,
            "kConsumers": self.consumers,
            "kPingPong": self.schedule == "pingpong",
            "kClusterM": self.cluster_m,
            "kClusterN": self.cluster_n,
            "kSplitK": self.split_k,
            "kBlocksPerSm": self.blocks_per_sm,
            "kPromotedAtoms": self._promoted_atoms(_Layout.of(gemm)),
            "kFusesMoments": self.fuses_moments,
            "kHalvesLastWave": self._halves_last_wave(gemm),
            "kSlots": self._slots(_Layout.of(gemm))[0],
            "kByteSlots": self._byte_slots(_Layout.of(gemm)),
            "kStagedSource": self._staged_source(_Layout.of(gemm)),
        }

    def always_takes(self, gemm: Gemm) -> bool:
        return _has_tma_operands(gemm) and (_has_tma_output(gemm) or not self.staged)

    def __str__(self) -> str:
        parts = [f"wgmma {self.tile_m}x{self.tile_n} {self.schedule} stages={self.stages}"]
        if self.cluster_m * self.cluster_n > 1:
            parts.append(f"cluster={self.cluster_m}x{self.cluster_n}")
        extras = {
            "split": (self.split_k, 1),
            "blocks": (self.blocks_per_sm, 1),
            "swizzle": (self.swizzle_size, SWIZZLE_SIZE),
        }
        parts += [f"{name}={value}" for name, (value, usual) in extras.items() if value != usual]
        return " ".join(parts + ["moments"] * self.fuses_moments)

    def _atom(self, gemm: Gemm) -> str:
        size = DTYPES[gemm.a.dtype].bytes
        sums = "S32" if gemm.accumulator == "int32" else "F32"
        types = _ATOM_TYPES[gemm.a.dtype] + _ATOM_TYPES[gemm.b.dtype]
        name = f"gmma::MMA_64x{self.tile_n}x{32 // size}_{sums}{types}_SS"
        if size != 2:
            return f"{name}_TN" if sums == "S32" else f"{name}_TN<>"
        a, b = ("MN" if contiguous_axis(view) == ROW else "K" for view in (gemm.a, gemm.b))
        return f"{name}<gmma::Major::{a}, gmma::Major::{b}>"

    def _halves_last_wave(self, gemm: Gemm) -> bool:
        is_packed = gemm.signature.packing is not None and contiguous_axis(gemm.a) == COLUMN
        return is_packed and self.tile_m > 64 and self.split_k == 1

    def _staged_source(self, layout: _Layout) -> int:
        """The operand that TMA loads into the output's staging during the main loop, or -1."""
        values = self.tile_m * self.tile_n // (1 + layout.is_paired)
        # Past this, the staging would leave the main loop too few stages.
        return layout.source if self.staged and values * layout.output_bytes <= 64 * 1024 else -1

    def _slots(self, layout: _Layout) -> tuple[int, int]:
        """How many chunks of 16 rows each warp stages, and the bytes in a chunk's row."""
        row_bytes = self.result_width(layout.is_paired) * layout.output_bytes
        chunk_bytes = min(row_bytes & -row_bytes, 128)
        chunks = self.atoms * row_bytes // chunk_bytes
        if not self.staged or self._staged_source(layout) >= 0:
            return chunks * self.staged, chunk_bytes
        fitting = (n for n in range(chunks, 0, -1) if chunks % n == 0 and n * chunk_bytes <= 256)
        return next(fitting), chunk_bytes

    def _byte_slots(self, layout: _Layout) -> int:
        """How many chunks of the second output each warp stages."""
        slots, chunk_bytes = self._slots(layout)
        if not (slots and layout.has_byte_output and chunk_bytes // layout.output_bytes >= 16):
            return 0
        return 1 if slots % 2 else 2

    def _most_stages(self, layout: _Layout) -> int:
        slots, chunk_bytes = self._slots(layout)
        byte_chunks = self._byte_slots(layout) * chunk_bytes // layout.output_bytes
        staging = self.consumers * 64 * (slots * chunk_bytes + byte_chunks)
        partials = self.tile_m * self.tile_n // self.split_k * (self.split_k - 1) * 4
        room = GPUS[90].shared_memory(self.blocks_per_sm) - staging - partials - _BARRIER_BYTES
        return min(room // ((self.tile_m + self.tile_n) * ROW_BYTES), _MAX_STAGES)

    def _promoted_atoms(self, layout: _Layout) -> int:
        """The atoms whose partial sums a warpgroup holds at once, beside their totals."""
        # Promoting atom by atom stalls the tensor cores, unless a second warpgroup fills the gaps.
        # It leaves an epilogue few registers, and a block-scaled GEMM's needs none.
        is_crowded = self.atoms * self.tile_n > _MOST_SUMS
        is_by_atom = is_crowded and self.schedule == "shared" and layout.scales_blocks
        return (1 if is_by_atom else self.atoms) * self.promotes

    def _is_legal(self, layout: _Layout) -> bool:
        sums = (self.atoms + self._promoted_atoms(layout)) * self.tile_n // 2  # Registers.
        most_sums = _MOST_SUMS if self.blocks_per_sm == 1 else 128 // self.consumers
        size = layout.operand_bytes
        panel = ROW_BYTES // size if layout.axes[1] == ROW else 8 * self.cluster_m
        if size == 4 and ROW in layout.axes and self.blocks_per_sm > 1:
            return False  # The warps that transpose an operand leave too few registers.
        if self._is_wide_in_turns and not self._has_spare_registers(layout):
            return False
        if layout.gathers and not self._can_gather(layout):
            return False
        return (
            self.stages >= _MIN_STAGES
            and sums <= most_sums
            and self.tile_n % panel == 0
            and self.tile_n % (8 * self.split_k * (1 + layout.is_paired)) == 0
            and (self.split_k == 1 or self.schedule != "pingpong")
            and (not self.staged or self._slots(layout)[1] >= 16)
        )

    @property
    def _is_wide_in_turns(self) -> bool:
        return self.schedule == "pingpong" and self.atoms * self.tile_n > 256

    def _has_spare_registers(self, layout: _Layout) -> bool:
        """Beside a wide tile's accumulators, a source or the bytes of fp8 would spill."""
        rounds_to_bytes = layout.has_byte_output or (layout.output_bytes == 1 and self.tile_n > 160)
        return layout.suits_wide_turns and layout.source < 0 and not rounds_to_bytes

    def _can_gather(self, layout: _Layout) -> bool:
        """cp.async has no multicast, and its two warps hold an address for every eighth row."""
        has_warps = layout.operand_bytes < 4 or ROW not in layout.axes
        return has_warps and self.cluster_n == self.blocks_per_sm == 1 and self.tile_m <= 128

    @functools.cached_property
    def _row_major(self) -> Self:
        return replace(self, swizzle_size=1)

    @functools.cached_property
    def _in_tall_bands(self) -> Self:
        """Neighbouring blocks share the wider operand, whose loads L2 then merges."""
        return replace(self, swizzle_size=2 * SWIZZLE_SIZE)

    @functools.cached_property
    def _with_moments(self) -> Self:
        return replace(self, fuses_moments=True)

    @functools.cached_property
    def _tiling(self) -> np.ndarray:
        fields = (getattr(self, name) for name in Tilings._fields[:-2])
        return np.array([*fields, self.schedule == "shared", self.schedule == "pingpong"])


def promotes_sums(gemm: Gemm, options: Options) -> bool:
    """Tensor cores keep about 14 bits of an fp8 sum. Over a short K, quantizing loses far more."""
    if isinstance(gemm, BlockScaledGemm):  # Promotion is where its scales are applied.
        return True
    is_short = not gemm.k.symbols and gemm.k.coefficient <= _SHORT_K
    return gemm.a.dtype in FLOAT8 and not (options.use_fast_math or (options.quantize and is_short))


def tma_source(gemm: Gemm) -> int:
    """The first operand that TMA could load into the output's staging, or -1."""
    size = DTYPES[gemm.outputs[0].dtype].bytes
    first = len(gemm.inputs) - len(gemm.epilogue.views)
    sources = (
        number
        for number, source in enumerate(gemm.epilogue.sources, start=first)
        if source.kind == "Full"
        and DTYPES[source.view.dtype].bytes == size
        and _is_tma_aligned(source.view, COLUMN)
    )
    return next(sources, -1)


def _gathers(gemm: Gemm) -> bool:
    return isinstance(gemm, GroupedGemm) and gemm.picked is not None


def _is_tma_aligned(view: View, axis: int) -> bool:
    return view.is_aligned(axis, 16 // DTYPES[view.dtype].bytes)


def _has_tma_operands(gemm: Gemm) -> bool:
    are_aligned = all(_is_tma_aligned(view, contiguous_axis(view)) for view in (gemm.a, gemm.b))
    if _gathers(gemm) and not has_vectors(gemm.a, COLUMN, 16 // DTYPES[gemm.a.dtype].bytes):
        return False
    return gemm.is_never_shallow and are_aligned and tma_depth(gemm, ROW_BYTES) is not None


def _has_tma_output(gemm: Gemm) -> bool:
    """The other tensors of a staged epilogue move in pairs of columns."""
    sources = [s.view for s in gemm.epilogue.sources if s.kind in ("Full", "PerColumn")]
    return (
        gemm.n.coefficient % 2 == 0
        and _is_tma_aligned(gemm.outputs[0], COLUMN)
        and all(view.is_aligned(COLUMN, 2) for view in (*sources, *gemm.outputs))
    )

"""Configs of kernels/gemm/collective.cuh: CUTLASS's own kernels, for Hopper and Blackwell."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ...gpus import Gpu
from ...options import Options
from ...workloads import Gemm, View
from ...workloads.dtypes import DTYPES, FLOAT8, HALVES
from ...workloads.sizes import ONE, ZERO
from ...workloads.views import COLUMN, ROW
from ..config import Config, Members
from .hopper import tma_source
from .tiled import has_vectors, operand_members

# A block's tile has 128 rows. These are its columns, and the blocks of a cluster.
_TILES = ((256, 2), (128, 2), (128, 1))
# Blackwell's drivers may fault on a TMA view of a smaller allocation, which CUTLASS 4.2 allows.
_LEAST_BLACKWELL_BYTES = 128 << 10


@dataclass(frozen=True)
class CollectiveGemm(Config[Gemm]):
    tile_n: int
    cluster_m: int
    on_hopper: bool

    serves = Gemm
    stored_name = "CollectiveGemm"
    version = 1
    kernel = "CollectiveGemm", "kernels/gemm/collective.cuh"
    uses_tma = True
    needs_trial = True  # Its Blackwell kernels have never run.

    @classmethod
    def is_offered(cls, options: Options) -> bool:
        return options.collectives

    @classmethod
    def candidates(cls, gemm: Gemm, options: Options) -> Iterator[Self]:
        for tile_n, cluster_m in _TILES:
            config = cls(tile_n, cluster_m, options.gpu.has_wgmma)
            # Hopper keeps a second set of sums for fp8, and the widest tile leaves no registers.
            spills = config.on_hopper and gemm.a.dtype in FLOAT8 and tile_n == 256
            if config.always_takes(gemm) and not spills:
                yield config

    def cycles(self, gemm: Gemm, gpu: Gpu) -> float:
        raise NotImplementedError("Only a timing ranks a config that needs a trial.")

    def launch_count(self, gemm: Gemm) -> int:
        return 1 + bool(gemm.moments)

    def members(self, gemm: Gemm) -> Members:
        blocks = f"{self.cluster_m}Sm"
        kernel, epilogue = ["Cooperative"] * 2 if self.on_hopper else (f"{blocks}Sm100", blocks)
        return {
            **operand_members(gemm),
            "Schedule": f"cutlass::gemm::KernelTmaWarpSpecialized{kernel}",
            "EpilogueSchedule": f"cutlass::epilogue::TmaWarpSpecialized{epilogue}",
            "kTileN": self.tile_n,
            "kClusterM": self.cluster_m,
            "kStagedSource": _as_c(gemm),
            "kLeastBytes": self._least_bytes,
        }

    def always_takes(self, gemm: Gemm) -> bool:
        """A dense layer with one result. CUTLASS takes its count of rows from the host."""
        vectors = (view for source in gemm.epilogue.sources for view in source.vectors)
        return (
            type(gemm) is Gemm
            and gemm.a.dtype in (*HALVES, *FLOAT8)
            and gemm.outputs[0].dtype in (*HALVES, *FLOAT8, "float32")
            and (gemm.batch, len(gemm.outputs)) == (ONE, 1)
            and not gemm.is_paired
            and gemm.signature.packing is None
            and all(map(self._is_tma_matrix, (gemm.a, gemm.b, *gemm.outputs)))
            and all(view.is_aligned(COLUMN, 2) for view in vectors)
        )

    def __str__(self) -> str:
        return f"collective 128x{self.tile_n} cluster={self.cluster_m}x1"

    @property
    def _least_bytes(self) -> int:
        return 1 if self.on_hopper else _LEAST_BLACKWELL_BYTES

    def _is_tma_matrix(self, view: View) -> bool:
        size = DTYPES[view.dtype].bytes
        is_large = (view.shape[ROW] * view.shape[COLUMN]).coefficient * size >= self._least_bytes
        has_rows = view.strides[ROW] != ZERO or view.shape[ROW] == ONE
        return is_large and has_rows and has_vectors(view, COLUMN, 16 // size)


def _as_c(gemm: Gemm) -> int:
    """CUTLASS's C has the type of the result."""
    source = tma_source(gemm)
    return source if source >= 0 and gemm.operands[source].dtype == gemm.outputs[0].dtype else -1

"""An fp8 GEMM with a scale for each block of its operands, as DeepSeek's models are stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .gemm import Gemm
from .views import COLUMN, ROW, View

BLOCK = 128  # As kScaledBlock in kernels/gemm/block_scales.cuh.


@dataclass(frozen=True)
class BlockScaledGemm(Gemm):
    """A block of A is BLOCK values of one row, and a block of B is as deep and BLOCK rows high."""

    a_scales: View = field(kw_only=True)  # (outer, inner, m, blocks along K), in fp32
    b_scales: View = field(kw_only=True)  # (outer, inner, blocks along N, blocks along K)

    __hash__ = Gemm.__hash__

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.a, self.b, self.a_scales, self.b_scales, *self.epilogue.views)

    @property
    def stored_name(self) -> str:
        return super().stored_name.replace("batch_matmul", "batch_matmul_block_scaled")

    def read_a(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> np.ndarray:
        scales = self.a_scales.of(arrays, values).repeat(BLOCK, COLUMN)
        return super().read_a(arrays, values) * scales

    def read_b(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> np.ndarray:
        scales = self.b_scales.of(arrays, values).repeat(BLOCK, ROW).repeat(BLOCK, COLUMN)
        return super().read_b(arrays, values) * scales[:, :, : self.n.at(values)]

"""A dense layer on 16-bit activations whose weights stay in 8 or 4 bits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from .dtypes import rounded
from .gemm import Gemm
from .views import ROW, View

GROUP_MULTIPLE = 16  # One instruction is this deep, and its weights share their scales.


@dataclass(frozen=True)
class QuantizedGemm(Gemm):
    """B is a whole [K, N] buffer of signed values. With 4 bits, an even column is the low half
    of a byte, and B's strides count values.

    Each weight is its value times its group's scale, rounded to A's type. A scale for a whole
    column is part of the epilogue instead.
    """

    bits: int = field(kw_only=True)
    scales: View | None = field(kw_only=True)  # (1, 1, groups along K, N)

    __hash__ = Gemm.__hash__

    @property
    def group(self) -> int:
        """The rows of B that share a scale, or 0 with no scales."""
        return self.k.coefficient // self.scales.shape[ROW].coefficient if self.scales else 0

    @property
    def accumulator(self) -> str:
        return "float32"

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.a, self.b, *filter(None, [self.scales]), *self.epilogue.views)

    @property
    def fused_ops(self) -> list[str]:
        return ["dequantize", *super().fused_ops]

    @property
    def stored_name(self) -> str:
        return super().stored_name.replace("batch_matmul", f"batch_matmul_int{self.bits}")

    def by_token(self) -> tuple[list[View], list[View]]:
        varying, shared = super().by_token()
        return varying, [*shared, *filter(None, [self.scales])] if varying else []

    def with_preferred_layout(self) -> tuple[Self, list[int]]:
        return self, []

    def read_b(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> np.ndarray:
        weights = arrays[self.b.buffer].reshape(self.k.coefficient, -1)
        if self.bits == 4:
            weights = np.stack([weights << 4 >> 4, weights >> 4], -1).reshape(len(weights), -1)
        if self.scales:
            scales = self.scales.of(arrays, values)[0, 0].astype(np.float32)
            weights = rounded(weights * np.repeat(scales, self.group, 0), self.a.dtype)
        return weights.T.astype(np.float32)[None, None]

"""Where each token goes when the padding is dropped."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .base import Workload
from .mask import MASKED
from .sizes import Size
from .views import COLUMN, ROW, View


@dataclass(frozen=True)
class TokenPacking(Workload):
    """A sequence's span runs from its first needed token to its last, and the spans are packed.

    Holes within a span are moved too, and stay masked, so the distances that windows and relative
    biases measure do not change. The outputs are:

    1. The table that `Call::packing` in kernels/common/call.h describes.
    2. Each needed token's packed row.
    3. Each packed row's token.
    4. Whether each token is needed.
    5. Each sequence's bias, from the start of its span.
    """

    bias: View  # (1, 1, batch, length). The tokens that it does not mask are needed.
    needs_all: View | None  # One float32. If that is positive, so is every other token.

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.bias, self.needs_all) if self.needs_all else (self.bias,)

    @property
    def work(self) -> Size:
        return self.bias.shape[ROW] * self.bias.shape[COLUMN]

    @property
    def stored_name(self) -> str:
        return "packing"

    @property
    def fused_ops(self) -> list[str]:
        return ["greater", "cumsum", "take"]

    def dimensions(self) -> dict[str, Size]:
        return {"batch": self.bias.shape[ROW], "length": self.bias.shape[COLUMN]}

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        bias = self.bias.of(arrays, values)[0, 0]
        is_needed = bias.astype(np.float32) > MASKED
        if self.needs_all and self.needs_all.of(arrays, values).item() > 0:
            is_needed[:] = True
        is_begun = is_needed.cumsum(1) > 0
        is_spanned = is_begun & (is_needed[:, ::-1].cumsum(1)[:, ::-1] > 0)
        spans, batch = is_spanned.sum(1), len(bias)
        table = np.full(self.outputs[0].shape[COLUMN].at(values), spans.sum())
        table[1 : batch + 1] = spans.cumsum() - spans
        table[batch + 2 : 2 * batch + 2] = np.argsort(-spans, kind="stable")
        rows = np.where(is_needed.ravel(), is_spanned.cumsum() - 1, 0)
        origins = np.pad(np.flatnonzero(is_spanned), (0, bias.size - table[0]))
        sources = is_begun.argmax(1, keepdims=True) + np.arange(length := bias.shape[1])
        moved = np.take_along_axis(bias, sources.clip(max=length - 1), 1)
        return [table, rows, origins, is_needed.ravel(), moved]

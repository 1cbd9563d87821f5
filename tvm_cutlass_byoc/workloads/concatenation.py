"""A concat that copies nothing: each piece's own kernel writes into its slice of the result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .base import Workload
from .sizes import Size, product
from .views import View


@dataclass(frozen=True)
class Concatenation(Workload):
    pieces: tuple[Workload, ...]  # Their views are of this call's buffers, and in its symbols.

    @cached_property
    def parts(self) -> tuple[Workload, ...]:
        return tuple(replace(piece, signature=self.signature) for piece in self.pieces)

    @property
    def placed_parts(self) -> tuple[Workload, ...]:
        return self.parts

    @property
    def inputs(self) -> tuple[View, ...]:
        operands = (view for piece in self.pieces for view in piece.operands)
        return tuple(view for view in operands if view.buffer < self.outputs[0].buffer)

    @property
    def work(self) -> Size:
        return product(self.outputs[0].shape)

    @property
    def dtype(self) -> str:
        return self.outputs[0].dtype

    @property
    def flops(self) -> int:
        return sum(part.flops for part in self.parts)

    @property
    def stored_name(self) -> str:
        return "concat"

    @property
    def fused_ops(self) -> list[str]:
        return [part.label for part in self.parts]

    def dimensions(self) -> dict[str, Size]:
        return {"elements": self.work}

    def useful_workspace_bytes(self) -> int:
        """The parts run in turn, and so share it."""
        return max(part.useful_workspace_bytes() for part in self.parts)

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        for part in self.parts:
            part.reference(arrays, values)
        return [view.of(arrays, values) for view in self.outputs]

"""LayerNorm and RMSNorm over the last axis, between two elementwise trees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .base import Workload
from .sizes import Size, product
from .trees import Tree, split_by_row
from .views import COLUMN, ROW, View

# A row is held in the registers of one block.
MAX_WIDTH = 32768


@dataclass(frozen=True)
class Norm(Workload):
    prologue: Tree  # Gives the rows, such as a sum of embeddings.
    epilogue: Tree  # Takes the normalized rows. The gain and the shift are its first sources.
    epsilon: float
    subtracts_mean: bool

    @property
    def width(self) -> int:
        return self.outputs[0].shape[COLUMN].coefficient

    @property
    def inputs(self) -> tuple[View, ...]:
        return self.prologue.views + self.epilogue.views

    @property
    def trees(self) -> dict[str, Tree]:
        return {"Prologue": self.prologue, "Epilogue": self.epilogue}

    @property
    def fused_ops(self) -> list[str]:
        lookups = ["take" for source in self.prologue.sources if source.indices]
        return [*lookups, *self.prologue.ops, "norm", *self.epilogue.ops]

    @property
    def work(self) -> Size:
        return product(self.outputs[0].shape[:COLUMN])

    @property
    def scalar(self) -> float:
        return self.epsilon

    @property
    def stored_name(self) -> str:
        name = "layer_norm" if self.subtracts_mean else "rms_norm"
        if any(source.indices for source in self.prologue.sources):
            return f"embedding_{name}"
        return f"add_{name}" if any(step.op == "add" for step in self.prologue.steps) else name

    def by_token(self) -> tuple[list[View], list[View]]:
        sources = (*self.prologue.sources, *self.epilogue.sources)
        if self.work != self.outputs[0].shape[ROW] or any(source.indices for source in sources):
            return [], []
        varying, shared = split_by_row(sources)
        return [*varying, *self.outputs], shared

    def dimensions(self) -> dict[str, Size]:
        return {"rows": self.work, "width": Size(self.width)}

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        (rows,) = self.prologue.evaluate((), arrays, values)
        rows = rows.astype(np.float64)
        if self.subtracts_mean:
            rows = rows - rows.mean(axis=COLUMN, keepdims=True)
        spread = np.sqrt(np.square(rows).mean(axis=COLUMN, keepdims=True) + self.epsilon)
        return self.epilogue.evaluate([rows / spread], arrays, values)

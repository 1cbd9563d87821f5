"""Rotary positions on the heads of Q and K, after an optional RMSNorm of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .base import Workload
from .fused import Fused
from .gemm import Gemm
from .sizes import Size
from .views import COLUMN, ROW, Declined, View


@dataclass(frozen=True)
class Rotation:
    """y[j] = x[j] * table[j, 0] + x[partner of j] * table[j, 1], within each head."""

    head: int
    # 1 pairs neighbours. Any other pairs the halves of a head's first 2 * distance columns.
    distance: int
    columns: int  # Q and K have this many columns. The rest of a row passes through.
    epsilon: float | None = None  # The norm, if there is one, adds this.

    @property
    def partners(self) -> np.ndarray:
        columns, distance = np.arange(self.head), self.distance
        if distance == 1:
            return columns ^ 1
        return np.where(columns < 2 * distance, (columns + distance) % (2 * distance), columns)


@dataclass(frozen=True)
class Rotary(Workload):
    """Each view has a row for each token."""

    rows: View
    table: View  # Two entries for each column of a head.
    gain: View | None  # One row, with a value for each rotated column.
    rotation: Rotation

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.rows, self.table, *([self.gain] if self.gain else []))

    @property
    def work(self) -> Size:
        return self.rows.shape[ROW]

    @property
    def stored_name(self) -> str:
        return "rms_rotary" if self.gain else "rotary"

    @property
    def stored_variant(self) -> list[int]:
        return [self.rotation.distance, self.rotation.columns]

    @property
    def fused_ops(self) -> list[str]:
        return ["norm", "rotary"] if self.gain else ["rotary"]

    def dimensions(self) -> dict[str, Size]:
        head = Size(self.rotation.head)
        return {"rows": self.work, "width": self.rows.shape[COLUMN], "head": head}

    def by_token(self) -> tuple[list[View], list[View]]:
        return [self.rows, self.table, *self.outputs], list(self.inputs[2:])

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        rows, table, *gain = (view.of(arrays, values)[0, 0].astype(float) for view in self.inputs)
        head, columns = self.rotation.head, self.rotation.columns
        heads = rows[:, :columns].reshape(len(rows), columns // head, head)
        if gain:
            spread = np.sqrt(np.square(heads).mean(-1, keepdims=True) + self.rotation.epsilon)
            heads = heads / spread * gain[0].reshape(-1, head)
        own, other = table[:, None, ::2], table[:, None, 1::2]
        rotated = heads * own + heads[..., self.rotation.partners] * other
        return [np.hstack([rotated.reshape(len(rows), columns), rows[:, columns:]])]


class RotaryProjection(Fused[Gemm, Rotary]):
    """One kernel writes only the rotated projection."""

    kinds = Gemm, Rotary

    @property
    def operands(self) -> tuple[View, ...]:
        return (*replace(self.producer, outputs=self.outputs).operands, *self.consumer.inputs[1:])

    def dimensions(self) -> dict[str, Size]:
        return {**self.producer.dimensions(), "head": Size(self.consumer.rotation.head)}

    def check(self) -> None:
        gemm = self.producer
        if gemm.outputs != (self.consumer.rows,) or gemm.is_paired:
            raise Declined("the rotation does not read the dense layer's one result row by row")

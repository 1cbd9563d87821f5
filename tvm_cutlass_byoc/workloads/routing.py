"""What comes before a mixture's grouped GEMMs: the choice of experts, and the sort by expert."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .base import Workload
from .fused import Fused
from .sizes import Size
from .views import COLUMN, ROW, Declined, View

MOST_CHOSEN = 32  # A lane of a warp keeps each.
Shares = Literal["none", "chosen", "all"]  # The scores of a row that a softmax is over.


@dataclass(frozen=True)
class TopK(Workload):
    """The columns of each row's largest scores, in order. NaN is largest; the first tie wins.

    A second output, in fp32, has the share of each in a softmax.
    """

    scores: View  # (1, 1, rows, columns)
    shares: Shares

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.scores,)

    @property
    def work(self) -> Size:
        return self.scores.shape[ROW]

    @property
    def stored_name(self) -> str:
        return "top_k"

    @property
    def fused_ops(self) -> list[str]:
        return ["argsort", "strided_slice", *["softmax"] * (self.shares != "none")]

    def dimensions(self) -> dict[str, Size]:
        columns, count = (view.shape[COLUMN] for view in self.operands[:2])
        return {"rows": self.work, "columns": columns, "k": count}

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        scores = self.scores.of(arrays, values).astype(np.float64)
        order = scores.shape[COLUMN] - 1 - scores[..., ::-1].argsort(kind="stable")[..., ::-1]
        columns = order[..., : self.outputs[0].shape[COLUMN].at(values)]
        chosen = np.take_along_axis(scores, columns, COLUMN)
        terms = np.exp((scores if self.shares == "all" else chosen) - chosen[..., :1])
        shares = np.exp(chosen - chosen[..., :1]) / terms.sum(COLUMN, keepdims=True)
        return [columns, shares][: len(self.outputs)]


@dataclass(frozen=True)
class Routing(Workload):
    """A stable sort of rows by their groups. Each view is one row.

    The outputs are each group's end, each sorted row's source, and each given row's place.
    """

    ids: View
    wraps: bool  # An id that is no group's wraps round; otherwise it is clamped.
    repeats: int  # This many neighbours are copies of one source, as a token's are.

    @property
    def groups(self) -> Size:
        return self.outputs[0].shape[COLUMN]

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.ids,)

    @property
    def work(self) -> Size:
        return self.ids.shape[COLUMN]

    @property
    def stored_name(self) -> str:
        return "routing"

    @property
    def fused_ops(self) -> list[str]:
        return ["argsort", "cumsum"]

    def dimensions(self) -> dict[str, Size]:
        return {"groups": self.groups, "rows": self.work}

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        given, groups = self.ids.of(arrays, values).ravel(), self.groups.at(values)
        ids = given % groups if self.wraps else given.clip(0, groups - 1)
        order = ids.argsort(kind="stable")
        return [np.bincount(ids, minlength=groups).cumsum(), order // self.repeats, order.argsort()]


class Router(Fused[TopK, Routing]):
    """Only the sort reads the chosen experts."""

    kinds = TopK, Routing
    producer_name = "top k"

    @property
    def operands(self) -> tuple[View, ...]:
        return (*self.producer.operands, *self.consumer.operands)

    def dimensions(self) -> dict[str, Size]:
        return self.producer.dimensions()

    def check(self) -> None:
        ids = self.consumer.ids
        if self.producer.outputs[0].reshape(ids.shape) != ids:
            raise Declined("the sort does not read the chosen columns in their order")

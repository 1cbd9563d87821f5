"""Elementwise trees: a GEMM's epilogue, and what comes before and after a reduction."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .dtypes import HALVES, rounded, widened
from .elementwise import OPS
from .sizes import ONE, ZERO
from .views import COLUMN, ROW, View

_ARITHMETIC = {"add", "subtract", "multiply"}


@dataclass(frozen=True)
class Index:
    """Integers that give a table's coordinate along one axis, in place of the tree's own."""

    view: View
    axis: int
    wraps: bool = False  # An index outside the table wraps round; otherwise it is clamped.


@dataclass(frozen=True)
class Source:
    """A tensor that a tree reads. With `indices` it is a table, with its own size on their axes."""

    view: View
    indices: tuple[Index, ...] = ()

    @property
    def views(self) -> tuple[View, ...]:
        return (self.view, *(index.view for index in self.indices))

    @property
    def vectors(self) -> list[View]:
        """The views of which a thread loads several columns at once."""
        is_by_row = all(index.view.strides[COLUMN] == ZERO for index in self.indices)
        return [view for view in self.views[not is_by_row :] if view.strides[COLUMN] == ONE]

    @property
    def kind(self) -> str:
        """Its class in kernels/common/tree.cuh."""
        if self.indices:
            return "Gathered"
        if self.view.strides[COLUMN] == ZERO:
            return "PerRow"
        if self.view.strides[COLUMN] != ONE:
            return "Strided"
        return "PerColumn" if self.view.strides[ROW] == ZERO else "Full"

    def of(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> np.ndarray:
        data = self.view.of(arrays, values)
        if self.indices:
            places: list[np.ndarray] = list(np.indices(data.shape, sparse=True))
            for index in self.indices:
                given, size = index.view.of(arrays, values), data.shape[index.axis]
                chosen = given[tuple(slice(None if each else 1) for each in given.strides)]
                chosen = chosen.astype(np.int64)
                places[index.axis] = chosen % size if index.wraps else chosen.clip(0, size - 1)
            data = np.broadcast_to(data[tuple(places)], given.shape)
        return widened(data, self.view.dtype)


@dataclass(frozen=True)
class Step:
    """A row of OPS over earlier steps, or "anchor", "source", "constant" or "astype"."""

    op: str
    dtype: str
    arguments: tuple[int, ...] = ()
    value: float = 0  # A constant's value, or the number of a source or an anchor.


@dataclass(frozen=True)
class Tree:
    """Values narrower than fp32 are held in fp32, and rounded only by a store or by `rounds`."""

    steps: tuple[Step, ...]
    sources: tuple[Source, ...]
    results: tuple[int, ...]

    @property
    def views(self) -> tuple[View, ...]:
        return tuple(view for source in self.sources for view in source.views)

    @property
    def ops(self) -> list[str]:
        """What it fuses, for people."""
        names = []
        for step in self.steps:
            operands = [self.steps[argument] for argument in step.arguments]
            kinds = [self.sources[int(o.value)].kind for o in operands if o.op == "source"]
            if step.op == "add" and kinds in (["PerColumn"], ["Full"]):
                names.append("bias" if kinds == ["PerColumn"] else "residual")
            elif step.arguments:
                names.append(step.op.removeprefix("nn."))
        return names

    def evaluate(
        self, anchors: Sequence[np.ndarray], arrays: Sequence[np.ndarray], values: Sequence[int]
    ) -> list[np.ndarray]:
        known: list[np.ndarray] = []
        for number, step in enumerate(self.steps):
            arguments = [known[argument] for argument in step.arguments]
            if step.op == "anchor":
                result = anchors[int(step.value)]
            elif step.op == "source":
                result = self.sources[int(step.value)].of(arrays, values)
            elif step.op == "constant":
                result = np.asarray(step.value)
            elif step.op == "astype":
                result = rounded(arguments[0], step.dtype) if self.rounds(number) else arguments[0]
            else:
                result = OPS[step.op].numpy(*arguments)
            known.append(widened(result, step.dtype))
        return [known[result] for result in self.results]

    def rounds(self, cast: int) -> bool:
        """A cast from fp32 to 16 bits does not, if it only feeds arithmetic that stays in fp32."""
        step = self.steps[cast]
        is_narrowing = step.dtype in HALVES and self.steps[step.arguments[0]].dtype == "float32"
        readers = {each.op for each in self.steps if cast in each.arguments}
        return not (is_narrowing and cast not in self.results and readers <= _ARITHMETIC)


def split_by_row(sources: Sequence[Source]) -> tuple[list[View], list[View]]:
    """The views that differ from row to row, and those that all rows share."""
    views = [source.view for source in sources]
    varying = [view for view in views if view.strides[ROW] != ZERO]
    return varying, [view for view in views if view not in varying]

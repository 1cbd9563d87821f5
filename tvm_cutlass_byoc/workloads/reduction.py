"""A tree, a reduction and a tree. A norm is a case of it, and so is a tree with no reduction."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .base import Workload
from .dtypes import DTYPES
from .sizes import ONE, Shape, Size, product
from .trees import Tree, split_by_row
from .views import COLUMN, ROW, View

MAP = "map"  # The op of a tree with no reduction.
MAX_WIDTH = 32768  # A row of a Norm is held in the registers of one block.
MAX_GROUP = 256  # The columns of a group belong to one block.
# A split pays for at most this many statistics, each of more than this many values, by their axis.
_SPLITS = {ROW: (32768, 256), COLUMN: (256, 16384)}
_WORKSPACE_BYTES = 4 << 20  # Room for the partial statistics of every block that an H100 holds.

Axes = tuple[int, ...]


def _mean(x: np.ndarray, axes: Axes) -> np.ndarray:
    return x.sum(axes, keepdims=True) / np.prod([x.shape[axis] for axis in axes])


def _rms_norm(x: np.ndarray, axes: Axes, epsilon: float) -> np.ndarray:
    return x / np.sqrt(_mean(np.square(x), axes) + epsilon)


def _log_softmax(x: np.ndarray, axes: Axes, _: float) -> np.ndarray:
    x = x - x.max(axes, keepdims=True, initial=-np.inf)
    return x - np.log(np.exp(x).sum(axes, keepdims=True))


# Each gives the epilogue's anchor from values, their axes and an epsilon. In CamelCase, its name is
# that of its struct in kernels/reduction/statistics.cuh.
STATISTICS: dict[str, Callable[[np.ndarray, Axes, float], np.ndarray]] = {
    "sum": lambda x, axes, _: x.sum(axes, keepdims=True),
    "mean": lambda x, axes, _: _mean(x, axes),
    "max": lambda x, axes, _: x.max(axes, keepdims=True, initial=-np.inf),
    "min": lambda x, axes, _: x.min(axes, keepdims=True, initial=np.inf),
    "softmax": lambda *arguments: np.exp(_log_softmax(*arguments)),
    "log_softmax": _log_softmax,
    "rms_norm": _rms_norm,
    "layer_norm": lambda x, axes, epsilon: _rms_norm(x - _mean(x, axes), axes, epsilon),
}


@dataclass(frozen=True)
class Reduction(Workload):
    prologue: Tree  # Gives the values to reduce, such as a bag's embeddings. A map's is empty.
    epilogue: Tree  # Takes the statistic or the normalized values. A norm's gain is a source.
    epsilon: float
    op: str  # A row of STATISTICS, or MAP.
    axis: int = COLUMN  # The axis that is reduced, and that threads walk along.
    keeps_shape: bool = True  # Otherwise the epilogue and the outputs have size 1 on that axis.
    group: int = 1  # With the axis ROW, each run of this many columns shares a statistic.
    # Reductions that differ from this one in their tensors alone, and run in the same launch.
    branches: tuple["Reduction", ...] = ()

    @property
    def spanning_view(self) -> View:
        """An operand that has the whole shape, as a table or a total does not."""
        return self.outputs[0] if self.keeps_shape else self.prologue.sources[0].views[-1]

    @property
    def shape(self) -> Shape:
        return self.spanning_view.shape

    @property
    def inputs(self) -> tuple[View, ...]:
        return self.prologue.views + self.epilogue.views

    @property
    def operands(self) -> tuple[View, ...]:
        return tuple(v for each in (self, *self.branches) for v in (*each.inputs, *each.outputs))

    @property
    def written(self) -> tuple[View, ...]:
        return tuple(view for each in (self, *self.branches) for view in each.outputs)

    @property
    def trees(self) -> dict[str, Tree]:
        return {"Prologue": self.prologue, "Epilogue": self.epilogue}

    @property
    def fused_ops(self) -> list[str]:
        def ops(tree: Tree) -> list[str]:
            return [*("take" for source in tree.sources if source.indices), *tree.ops]

        own = [] if self.op == MAP else ["norm" if self.op.endswith("norm") else self.op]
        return [*ops(self.prologue), *own, *ops(self.epilogue)] or ["copy"]

    @property
    def work(self) -> Size:
        return product(self.shape)

    @property
    def dtype(self) -> str:
        floats = (view.dtype for view in self.operands if DTYPES[view.dtype].is_float)
        return next(floats, self.outputs[0].dtype)

    @property
    def scalar(self) -> float:
        return self.epsilon

    @property
    def stored_name(self) -> str:
        return self.op

    @property
    def stored_variant(self) -> object:
        return [self.axis, self.keeps_shape, self.group]

    @property
    def label(self) -> str:
        if self.op == MAP:
            ops = list(dict.fromkeys(op for op in self.fused_ops if op != "astype")) or ["astype"]
            name = "_".join(ops if len(ops) <= 3 else [*ops[:2], "etc"])
        else:
            name = "group_" * (self.group > 1) or "column_" * (self.axis == ROW)
            name += self.stored_name
        return f"{name}_x{1 + len(self.branches)}" if self.branches else name

    def dimensions(self) -> dict[str, Size]:
        *batch, rows, width = self.shape
        if self.op == MAP or self.axis == COLUMN or product(batch) == ONE:
            return {"rows": product(batch) * rows, "width": width}
        return {"batch": product(batch), "rows": rows, "width": width}

    @functools.cached_property
    def may_split(self) -> bool:
        """Whether, at some of its sizes, its statistics are too few to fill a GPU."""
        symbols, length = self.signature.symbols, self.shape[self.axis]
        others = product(size for axis, size in enumerate(self.shape) if axis != self.axis)
        fewest = others.at([max(symbol.low, 1) for symbol in symbols])
        longest = length.at([2**31 if symbol.high is None else symbol.high for symbol in symbols])
        most, shortest = _SPLITS[self.axis]
        return self.op != MAP and not self.branches and fewest <= most and longest > shortest

    def useful_workspace_bytes(self) -> int:
        return _WORKSPACE_BYTES * self.may_split

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        if self.op == MAP:
            return self.epilogue.evaluate((), arrays, values)
        shape = [size.at(values) for size in self.shape]
        (x,) = self.prologue.evaluate((), arrays, values)
        runs = np.broadcast_to(x, shape).astype(np.float64)
        runs = runs.reshape(*shape[:COLUMN], shape[COLUMN] // self.group, self.group)
        anchor = STATISTICS[self.op](runs, (self.axis, -1), self.epsilon)
        if self.keeps_shape:
            anchor = np.broadcast_to(anchor, runs.shape).reshape(shape)[..., None]
        return self.epilogue.evaluate([anchor[..., 0]], arrays, values)

    def reference(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> None:
        for each in (self, *self.branches):
            Workload.reference(each, arrays, values)


@dataclass(frozen=True)
class Norm(Reduction):
    """A reduction that keeps its shape, over rows of a static width of at most MAX_WIDTH."""

    @property
    def width(self) -> int:
        return self.shape[COLUMN].coefficient

    @property
    def work(self) -> Size:
        return product(self.shape[:COLUMN])

    @property
    def stored_name(self) -> str:
        if any(source.indices for source in self.prologue.sources):
            return f"embedding_{self.op}"
        has_sum = any(step.op == "add" for step in self.prologue.steps)
        return f"add_{self.op}" if has_sum else self.op

    @property
    def stored_variant(self) -> object:
        return False

    def useful_workspace_bytes(self) -> int:
        return 0

    def by_token(self) -> tuple[list[View], list[View]]:
        sources = (*self.prologue.sources, *self.epilogue.sources)
        if self.work != self.shape[ROW] or any(source.indices for source in sources):
            return [], []
        varying, shared = split_by_row(sources)
        return [*varying, *self.outputs], shared

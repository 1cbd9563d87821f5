"""Reads a tensor as a mix of another's columns, whatever slices, joins and products spell it.

Rotary positions are such a mix: each column of the result is two columns of the source, each times
a column of a table.
"""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...graph import Graph, Node, ops, sizes
from ...workloads import Declined
from ..simplify import views


@dataclass(frozen=True)
class Weight:
    """`factor` times a column of `table`. Without a table, `factor` alone."""

    factor: float
    table: Node | None = None
    column: int = 0


Mix = dict[int, Weight]  # By the column of the source.
# Far past any rotation. Steps may be shared, in a number of ways that doubles with each.
_MOST_STEPS = 128


@dataclass
class MixReader:
    """The axes `leading` run over rows. `activations` are the nodes that are no table."""

    graph: Graph
    leading: sizes.Extents
    activations: Container[Node]
    source: Node | None = None
    steps: int = 0

    def read(self, node: Node) -> np.ndarray:
        """A Mix for each element of a row of `node`."""
        rank, first = len(self.leading), node.args[0] if node.args else node
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise Declined(f"it takes over {_MOST_STEPS} steps")
        if ops.is_float_cast(node):
            return self.read(first)
        if node.op == "negative":
            return _times(self.read(first), Weight(-1))
        if node.op == "multiply":
            for x, table in ops.either_order(node):
                if table not in self.activations and x.shape == node.shape:
                    return _times(self.read(x), self._weights(table, node))
        are_rows = all(arg in self.activations and arg.shape == node.shape for arg in node.args)
        if node.op in ("add", "subtract") and are_rows:
            left, right = map(self.read, node.args)
            return _plus(left, _times(right, Weight(-1)) if node.op == "subtract" else right)
        if node.op == "reshape" and self._has_rows(first):
            return self.read(first).reshape(self._trailing(node))
        if node.op == "permute_dims" and (axes := ops.axes_of(node))[:rank] == list(range(rank)):
            return self.read(first).transpose([axis - rank for axis in axes[rank:]])
        if node.op == "flip" and (axis := node.attrs.axis % node.rank) >= rank:
            return np.flip(self.read(first), axis - rank)
        if node.op == "concat" and (axis := node.attrs.axis % node.rank) >= rank:
            return np.concatenate(list(map(self.read, first.args)), axis - rank)
        if (part := self._part(node)) is not None:
            return part
        source = self._without_casts(node)
        is_row = node in self.activations and node.rank == rank + 1
        if not is_row or self.source not in (None, source):
            raise Declined("it mixes more than one tensor's columns")
        self.source = source
        return np.array([{column: Weight(1)} for column in range(self._trailing(node)[0])])

    def _without_casts(self, node: Node) -> Node:
        """Two terms may read one tensor through the same views, but in different types."""
        chain = []
        while (node := ops.uncast(node)).op in ops.VIEWS:
            chain.append(node)
            node = node.args[0]
        return views.replay(self.graph, chain[::-1], node)

    def _part(self, node: Node) -> np.ndarray | None:
        """A slice, or a piece of a split, within each row."""
        rank = len(self.leading)
        if node.op == "strided_slice":
            axes, *bounds = ([each.number for each in arg.args] for arg in node.args[1:])
            whole, cuts = node.args[0], dict(zip(axes, map(slice, *bounds), strict=True))
            is_static = not any(None in each for each in bounds)
        elif node.op == "item" and node.args[0].op == "split":
            split, index = node.args[0], node.expr.index
            whole, axis = split.args[0], split.attrs.axis % node.rank
            lengths = [sizes.from_expr(piece.shape.values[axis]) for piece in split.expr.ty.fields]
            static = [length for length in lengths if isinstance(length, int)]
            cuts = {axis: slice(sum(static[:index]), sum(static[: index + 1]))}
            is_static = static == lengths and sum(static) == whole.shape[axis]
        else:
            return None
        if not is_static or min(cuts, default=0) < rank or not self._has_rows(whole):
            return None
        return self.read(whole)[tuple(cuts.get(a, slice(None)) for a in range(rank, node.rank))]

    def _has_rows(self, node: Node) -> bool:
        return node.rank > len(self.leading) and node.shape[: len(self.leading)] == self.leading

    def _trailing(self, node: Node) -> list[int]:
        trailing = node.shape[len(self.leading) :]
        if not all(isinstance(extent, int) for extent in trailing):
            raise Declined("its heads have a dynamic size")
        return [extent for extent in trailing if isinstance(extent, int)]

    def _weights(self, table: Node, product: Node) -> Weight | np.ndarray:
        if table.number is not None:
            return Weight(table.number)
        # The table's trailing axes become one, and its leading ones are as many as the rows'.
        shape, rank = sizes.pad(table.shape, product.rank), len(self.leading)
        trailing = np.minimum(self._trailing(product), shape[rank:])  # type: ignore[arg-type]
        width = math.prod(trailing.tolist())
        table = self.graph.reshape(table, (*shape[:rank], width))
        return np.array([Weight(1, table, column) for column in range(width)]).reshape(trailing)


def _scaled_mix(mix: Mix, by: Weight) -> Mix:
    if by.table and any(weight.table for weight in mix.values()):
        raise Declined("a column is multiplied by two tables")
    return {n: replace(by if by.table else w, factor=w.factor * by.factor) for n, w in mix.items()}


def _sum_of_mixes(a: Mix, b: Mix) -> Mix:
    if a.keys() & b.keys():
        raise Declined("a column is added to itself")
    return a | b


# Arrays of mixes must broadcast as the model's own ops do, so their arithmetic is in ufuncs.
_times: Callable[..., Any] = np.frompyfunc(_scaled_mix, 2, 1)
_plus: Callable[..., Any] = np.frompyfunc(_sum_of_mixes, 2, 1)

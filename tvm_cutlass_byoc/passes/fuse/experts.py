"""Rows that each pick a matrix are sorted by their pick, and multiplied by one grouped GEMM.

    h = act(take(up, ids) @ x)          ends, sources, places = routing(ids)
    y = take(down, ids) @ h       =>    h = act(grouped_matmul(take(x, sources), up, ends))
                                        y = take(grouped_matmul(h, down, ends), places)

Rows stay sorted from one layer to the next. What reads `y`, such as the sum over each token's
experts, then takes the last gather in, and so keeps its own order of addition.
"""

from dataclasses import dataclass

import numpy as np
from tvm import relax
from tvm.relax import op

from ...graph import Extent, Graph, Node, ops, sizes
from ...graph.own_ops import Route
from ...patterns.operands import is_elementwise, is_lookup, is_view
from ...workloads import Declined
from ...workloads.gemm import ACCUMULATORS
from ..simplify.order import TIDY
from ..simplify.ramps import Ramp, ramp_of
from .columns import columns_read, under_views
from .routers import fuse_routers
from .unsorting import drop_sorts

_FUSION = "experts"
_MOST_GROUPS = 4096  # Each block of a GEMM walks the groups, and the sort has a block for each.
_ENDS, _SOURCES, _PLACES = range(3)  # The results of `routing`.
Cut = tuple[int, ...] | None  # Some columns of each row, or all.


@dataclass(frozen=True)
class _Pick:
    """One of `groups` for each row, as the indices of a `take` say."""

    ids: Node
    groups: int
    wraps: bool

    @classmethod
    def of(cls, take: Node) -> "_Pick | None":
        groups = take.args[0].shape[0] if is_lookup(take) else None
        if not isinstance(groups, int) or not groups or take.attrs.axis % take.args[0].rank:
            return None
        ids = ops.under(take.args[1], "reshape")
        raised = _before(ids, "minimum", groups - 1)
        if unclamped := raised and _before(raised, "maximum", 0):
            return cls(ops.under(unclamped, "reshape"), groups, wraps=False)
        return cls(ids, groups, take.attrs.mode == "wrap")


def _before(node: Node, name: str, bound: int) -> Node | None:
    """`x`, if the node is the op of that name on `x` and this number."""
    is_bounded = node.op == name and node.args[1].number == bound
    return node.args[0] if is_bounded and node.args[0].shape == node.shape else None


@dataclass(frozen=True)
class _Layer:
    pick: _Pick
    weights: Node  # [groups, N, K]
    x: Node  # A vector of K for each row.


def route_experts(graph: Graph) -> None:
    drop_sorts(graph)
    layers: dict[Node, _Layer] = {}
    for node in graph.nodes():
        with graph.attempt(_FUSION, node):
            is_product = node.op == "matmul" and not node.is_fixed and 0 not in node.shape
            if is_product and (layer := _layer_of(graph, node)):
                layers[node] = layer
    if layers:
        picks = dict.fromkeys(layer.pick for layer in layers.values())
        sorts = {pick: _Sort(graph, pick, layers) for pick in picks}
        graph.substitute({node: sorts[each.pick].result(node) for node, each in layers.items()})
        graph.apply(TIDY)
        fuse_routers(graph)
        graph.apply(TIDY)


def _layer_of(graph: Graph, matmul: Node) -> _Layer | None:
    """`take(w, ids) @ column` or `row @ take(w, ids)`, where the matrices may be transposed."""
    for side, (matrices, x) in enumerate(ops.either_order(matmul)):
        is_turned = ops.is_permute(matrices, ops.transposition(matrices.rank))
        take = ops.under(matrices.args[0] if is_turned else matrices, "reshape")
        pick = _Pick.of(take)
        if not pick or take.args[0].rank != 3 or x.rank < 2 or x.shape[-1 - side] != 1:
            continue
        table, rows = take.args[0], matmul.shape[:-2]
        has_all = (matrices.args[0] if is_turned else matrices).shape[-2:] == table.shape[1:]
        if not has_all or sizes.pad(matrices.shape[:-2], len(rows)) != rows:
            continue
        if (x.dtype, table.dtype) not in ACCUMULATORS:
            raise Declined(f"no kernel multiplies {x.dtype} by {table.dtype}")
        if pick.groups > _MOST_GROUPS:
            raise Declined(f"it picks among more than {_MOST_GROUPS} matrices")
        weights = graph.permute(table, (0, 2, 1)) if side != is_turned else table
        return _Layer(pick, weights, graph.broadcast(x, (*rows, *x.shape[-2:])))
    return None


class _Sort:
    """Gives tensors with their rows in the order of one pick."""

    def __init__(self, graph: Graph, pick: _Pick, layers: dict[Node, _Layer]) -> None:
        self._graph, self._pick, self._count = graph, pick, sizes.product(pick.ids.shape)
        self._layers = {node: layer for node, layer in layers.items() if layer.pick == pick}
        self._known: dict[tuple[Node, Cut], Node] = {}
        # What comes from a layer or a table's row by ops that may keep rows apart.
        self._follows = set(self._layers)
        for node in graph.nodes():
            is_simple = is_elementwise(node) or is_view(node)
            if _Pick.of(node) == pick or (is_simple and not self._follows.isdisjoint(node.args)):
                self._follows.add(node)
        self._given_ends = _ends_behind(pick)
        self._repeats = self._copied(next(iter(self._layers.values())).x)[1]

    def result(self, layer: Node) -> Node:
        product = self._sorted(layer)
        if not self._given_ends:
            product = self._graph.take_rows(product, self._routing(_PLACES))
        return self._graph.reshape(product, layer.shape)

    def _sorted(self, node: Node, cut: Cut = None) -> Node:
        """The node as a matrix of sorted rows. A cut moves up into the weights where it can."""
        if (node, cut) not in self._known:
            found = self._through(node, cut) if node in self._follows else None
            self._known[node, cut] = found or self._columns(self._gathered(node), cut)
        return self._known[node, cut]

    def _through(self, node: Node, cut: Cut) -> Node | None:
        graph, axes = self._graph, self._row_axes(node)
        if axes is None:
            return None
        if layer := self._layers.get(node):
            if cut and not layer.weights.is_fixed:
                return self._columns(self._sorted(node), cut)
            args = [self._sorted(layer.x), self._columns(layer.weights, cut), self._ends]
            return self._own_op("grouped_matmul", args, node.dtype)
        if node.op == "take":
            table = graph.reshape(
                node.args[0], (self._pick.groups, sizes.product(node.shape[axes:]))
            )
            return self._own_op("by_group", [self._columns(table, cut), self._ends], node.dtype)
        if is_elementwise(node):
            operands = [self._operand(node, arg, axes, cut) for arg in node.args]
            return None if None in operands else graph.rebuild(node, [*filter(None, operands)])
        base = under_views(node)
        width = sizes.quotient(sizes.product(base.shape), self._count)
        if self._row_axes(base) is None:
            return None
        if ops.under(node, "reshape", "astype") is not base:
            if not isinstance(width, int):
                return None
            try:
                columns = columns_read(base, node, axes, width)
            except Declined:
                return None
            cut = tuple(columns[list(cut) if cut else ...].tolist())
        return graph.cast(self._sorted(base, cut), node.dtype)

    def _operand(self, node: Node, arg: Node, axes: int, cut: Cut) -> Node | None:
        """An elementwise op's operand must vary over all rows or none, and likewise within one."""
        if not arg.is_tensor or arg.is_scalar:
            return self._graph.reshape(arg, ()) if arg.is_tensor else arg
        shape = sizes.pad(arg.shape, node.rank)
        rows, inner = shape[:axes], shape[axes:]
        if inner != node.shape[axes:] and sizes.squeezed(inner):
            return None
        cut = cut if inner == node.shape[axes:] else None
        if rows == node.shape[:axes]:
            return self._sorted(arg, cut)
        if sizes.squeezed(rows):
            return None
        return self._columns(self._graph.reshape(arg, (1, sizes.product(inner))), cut)

    def _gathered(self, node: Node) -> Node:
        graph = self._graph
        source, repeats = (node, 1) if self._given_ends else self._copied(node)
        axes = self._row_axes(node)
        width = sizes.product(node.shape[axes:])
        count = sizes.quotient(self._count, repeats)
        assert count is not None
        rows = graph.reshape(source, (count, width))
        return rows if self._given_ends else graph.take_rows(rows, self._sources(repeats))

    def _sources(self, repeats: int) -> Node:
        """The sort gives the first layer's sources. Any others follow from the places."""
        graph = self._graph
        if repeats == self._repeats:
            return self._routing(_SOURCES)
        rows = graph.arange(self._count, "int32")
        order = graph.call(op.scatter_elements, rows, self._routing(_PLACES), rows)
        return graph.call(op.floor_divide, order, graph.const(repeats, "int32"))

    def _copied(self, node: Node) -> tuple[Node, int]:
        """What has each of the node's rows once, and how many neighbours are copies of it."""
        spread = ops.under(node, "reshape")
        axes = self._row_axes(spread)
        if spread.op == "broadcast_to" and axes is not None:
            small = sizes.pad(spread.args[0].shape, spread.rank)
            for first in range(axes):
                repeats = sizes.product(spread.shape[first:axes])
                kept = (*spread.shape[:first], *[1] * (axes - first), *spread.shape[axes:])
                if small == kept and isinstance(repeats, int) and repeats:
                    return spread.args[0], repeats
        return node, 1

    def _row_axes(self, node: Node) -> int | None:
        """How many leading axes run over the rows."""
        counts = (sizes.product(node.shape[:axes]) for axes in range(node.rank + 1))
        return next((axes for axes, count in enumerate(counts) if count == self._count), None)

    def _columns(self, x: Node, cut: Cut) -> Node:
        """A cut along axis 1. A slice is a view, where a lookup is a copy."""
        if cut is None:
            return x
        if cut == tuple(range(cut[0], cut[-1] + 1)):
            return self._graph.slice(x, 1, cut[0], cut[-1] + 1)
        return self._graph.call(op.take, x, self._graph.const(np.array(cut), "int64"), 1, "clip")

    def _own_op(self, name: str, args: list[Node], dtype: str) -> Node:
        shape = self._count, args[-2].shape[1]
        return self._graph.own_op(name, args, dtype, _tensor(shape, dtype))

    @property
    def _ends(self) -> Node:
        return self._given_ends or self._routing(_ENDS)

    def _routing(self, field: int) -> Node:
        graph, pick = self._graph, self._pick
        lengths = pick.groups, self._count, self._count
        ty = relax.TupleType([_tensor((length,), "int32") for length in lengths])
        ids, route = graph.reshape(pick.ids, (self._count,)), Route(pick.wraps, self._repeats)
        return graph.item(graph.own_op("routing", [ids], route, ty), field)


def _ends_behind(pick: _Pick) -> Node | None:
    """The `ends` of ids that are `min(where(row < ends, group, last group))`, and so are sorted."""
    ids = pick.ids
    if ids.op != "min" or ids.args[0].op != "where" or not ops.is_last_axis(ids.attrs.axis, 2):
        return None
    is_before, groups, last = ids.args[0].args
    if is_before.op != "less" or is_before.shape[1:] != (pick.groups,):
        return None
    rows, ends = is_before.args
    ramps = [(ramp := ramp_of(each)) and ramp.padded(2) for each in (rows, groups)]
    steps = [int(size != 1) for size in is_before.shape]
    is_count = ramps == [Ramp(0, (steps[0], 0)), Ramp(0, (0, steps[1]))]
    ends = ops.under(ends, "reshape")
    ends = ends.args[0] if ends.op == "astype" and ends.args[0].dtype == "int32" else ends
    is_vector = ends.shape == (pick.groups,) and sizes.pad(is_before.args[1].shape, 2)[0] == 1
    is_whole = ids.args[0].shape == is_before.shape and last.number == pick.groups - 1
    return ends if is_count and is_vector and is_whole else None


def _tensor(shape: tuple[Extent, ...], dtype: str) -> relax.TensorType:
    return relax.TensorType([*map(sizes.to_expr, shape)], dtype)

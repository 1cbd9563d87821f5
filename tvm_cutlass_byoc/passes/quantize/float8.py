"""Runs dense layers in e4m3, with a scale for their input and one for each column of a weight.

    x = gelu(...)                  x8 = float8(gelu(...) / scale)
    y = x @ w             =>       y = (x8 @ float8(w / columns)) * (scale * columns)

The first line is the epilogue of the kernel that gives `x`, and the weights are rounded at load.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from tvm import relax
from tvm.relax import op

from ...errors import CutlassError
from ...graph import HALVES, Graph, Node, Users, ops, post_order, reachable
from ...patterns.regions import fused_into
from ...patterns.table import PATTERNS, is_anchor
from ...workloads import Declined
from .. import Program
from ..simplify.linear import is_dense, is_layer, rows_of

FLOAT8, LARGEST = "float8_e4m3fn", 448.0
SMALLEST_PEAK = 1e-30  # A column of zeros gets this peak, so that nothing divides by zero.
_FUSION = "float8"
_ALIGNMENT = 16  # Elements in the 16 bytes that tensor cores' loaders move.


@dataclass(frozen=True)
class Readers:
    """The dense layers that read one tensor. They share its copy in fp8."""

    graph: Graph
    rows: Node
    layers: tuple[Node, ...]
    can_scale: bool  # Attention's results are means of its values, so they need no scale.


def quantize(program: Program) -> None:
    if program.recipe is None:
        return
    found = find_readers(program)
    if len(found) != len(program.recipe):
        raise CutlassError("This fp8 build's scales are not for this model. Compile it again.")
    for graph in program.functions["main"].graphs:
        scales = {}
        for readers, scale in zip(found, program.recipe, strict=True):
            for layer in readers.layers if readers.graph is graph else ():
                if isinstance(scale, str):
                    graph.decline(_FUSION, layer, scale)
                else:
                    scales[layer] = scale
        graph.apply((), _Quantizer(graph, scales).rebuild)


def find_readers(program: Program) -> list[Readers]:
    """The layers that could run in fp8, in order. Records why each other dense layer cannot."""
    return [each for graph in program.functions["main"].graphs for each in _readers_in(graph)]


def _readers_in(graph: Graph) -> Iterator[Readers]:
    nodes, users, anchors = graph.nodes(), graph.users(), fused_into(graph)
    # What a later kernel reads. Any other dense layer is a head.
    inner = set(post_order([arg for node in nodes if is_anchor(node.op) for arg in node.args]))
    choices = (node.args[0] for node in nodes if node.op in ("top_k", "argsort"))
    scores = reachable(choices, lambda node: () if is_anchor(node.op) else node.args)
    layers = defaultdict(list)
    for node in (n for n in nodes if is_layer(n) and n.args[1].is_fixed and not n.is_fixed):
        with graph.attempt(_FUSION, node):
            _require_float8_kernel(node, node in inner)
            if node in scores:
                raise Declined("it is a router, whose rounding would change the choice of experts")
            can_scale = _can_scale(node.args[0], users, anchors)
            layers[node.args[0], can_scale].append(node)
    for (rows, can_scale), each in layers.items():
        yield Readers(graph, rows, tuple(each), can_scale)


def _require_float8_kernel(layer: Node, is_inner: bool) -> None:
    x, weight, *_ = layer.args
    if x.dtype not in HALVES or weight.dtype != x.dtype:
        raise Declined("only a 16-bit layer is quantized")
    if not is_inner:
        raise Declined("it is a head, which keeps its precision")
    sides = weight.shape[-2:]
    if not all(isinstance(size, int) and size and size % _ALIGNMENT == 0 for size in sides):
        raise Declined(f"its sizes are no multiples of {_ALIGNMENT}")


def _can_scale(rows: Node, users: Users, anchors: Mapping[Node, Node]) -> bool:
    """Raises Declined unless the kernel that gives `rows` can write them in fp8."""
    anchor = anchors.get(source := ops.under(_before_gather(rows, users), "reshape"))
    if anchor and is_anchor(anchor.op, "attention"):
        is_sole_result = source is rows or len(users[source]) == 1
        if is_sole_result and all(map(is_dense, users[rows])):
            return False
    elif anchor and PATTERNS[anchor.op].epilogue_takes and not anchor.is_fixed:
        return True
    elif _before_gather(rows, users) is not rows:
        return True  # Experts read each row several times, which pays for a kernel.
    raise Declined("no kernel of ours writes its input, so converting that would cost one")


def _before_gather(rows: Node, users: Users) -> Node:
    """The table, if the rows are looked up for experts alone. Their loader then does that."""
    is_gather = rows.op == "take" and all(user.op == "grouped_matmul" for user in users[rows])
    return rows.args[0] if is_gather else rows


class _Quantizer:
    """Rebuilds a graph with these layers in fp8. Each has the scale of its input."""

    def __init__(self, graph: Graph, layers: Mapping[Node, float]) -> None:
        self._graph, self._layers, self._users = graph, layers, graph.users()
        self._scales = {layer.args[0]: scale for layer, scale in layers.items()}
        self._new: dict[Node, Node] = {}
        self._copies: dict[Node, Node] = {}

    def rebuild(self, node: Node, args: list[Node]) -> Node:
        graph = self._graph
        if node in self._layers:
            result = graph.cast(self._product(node, self._layers[node]), node.dtype)
        elif node.op == "multiply" and self._is_folded_norm(*node.args):
            # The copy's own moments undo its scale.
            product = self._product(node.args[0], 1)
            result = graph.call(op.multiply, product, self._moment_of_copy(node.args[1]))
        elif (rows := _rows_of_moment(node)) and (scale := self._scales.get(rows)):
            result, factor = self._moment_of_copy(node), (1 / scale, scale)[node.expr.index]
            if factor != 1:
                result = graph.call(op.multiply, result, as_operand(graph, factor, result.dtype))
        else:
            result = graph.rebuild(node, args)
        self._new[node] = result
        return result

    def _is_folded_norm(self, layer: Node, factor: Node) -> bool:
        is_moment = layer in self._layers and _rows_of_moment(factor) is layer.args[0]
        return is_moment and factor.expr.index == 0

    def _copy(self, rows: Node) -> Node:
        if rows not in self._copies:
            graph, scale, table = self._graph, self._scales[rows], _before_gather(rows, self._users)
            new = self._new[table]
            is_sole_copy = all(user in self._layers for user in self._users[table])
            x = ops.under(new, "reshape")
            if is_sole_copy and x is new and ops.is_float_cast(x) and x.args[0].dtype == "float32":
                x = x.args[0]
            if scale != 1:
                x = graph.call(op.multiply, x, as_operand(graph, 1 / scale, x.dtype))
            copy = graph.reshape(graph.cast(x, FLOAT8), new.shape)
            if table is not rows:
                gather = self._new[rows]
                copy = graph.rebuild(gather, [copy, *gather.args[1:]])
            self._copies[rows] = copy
        return self._copies[rows]

    def _product(self, layer: Node, scale: float) -> Node:
        graph, call = self._graph, self._graph.call
        new = graph.rebuild(layer, [self._new[arg] for arg in layer.args])
        rows = graph.cast(rows_of(graph, new), "float32")
        peaks = call(op.max, call(op.abs, rows), rows.rank - 1)
        peaks = call(op.maximum, peaks, graph.const(SMALLEST_PEAK, "float32"))
        columns = call(op.divide, peaks, graph.const(LARGEST, "float32"))
        rows = call(op.divide, rows, graph.reshape(columns, (*columns.shape, 1)))
        x, rows, scales = (
            self._copy(layer.args[0]),
            graph.cast(rows, FLOAT8),
            graph.times(columns, scale),
        )
        if is_dense(layer):
            product = call(op.matmul, x, graph.permute(rows, (1, 0)), out_dtype="float32")
        else:
            ends, ty = new.args[2], relax.TensorType(new.expr.ty.shape, "float32")
            product = graph.own_op("grouped_matmul", [x, rows, ends], "float32", ty)
            scales = graph.own_op("by_group", [scales, ends], "float32", ty)
        return call(op.multiply, product, scales)

    def _moment_of_copy(self, item: Node) -> Node:
        """An outlier that fills a row's variance then takes its own rounding error out again."""
        moments, rows = item.args[0], item.args[0].args[0]
        epsilon, subtracts_mean = moments.attrs
        attributes = epsilon / self._scales[rows] ** 2, subtracts_mean
        both = self._graph.own_op("moments", [self._copy(rows)], attributes, moments.expr.ty)
        return self._graph.item(both, item.expr.index)


def _rows_of_moment(node: Node) -> Node | None:
    return node.args[0].args[0] if node.op == "item" and node.args[0].op == "moments" else None


def as_operand(graph: Graph, number: float, dtype: str) -> Node:
    """A scalar that is computed at load. A constant would give each layer a kernel of its own."""
    return graph.call(op.max, graph.const(np.full(2, number), dtype))

"""Runs dense layers in e4m3, with a scale for their input and one for each column of a weight.

    x = gelu(...)                  x8 = float8(gelu(...) / scale)
    y = x @ w             =>       y = (x8 @ float8(w / columns)) * (scale * columns)

The first line is the epilogue of the kernel that gives `x`, and the weights are rounded at load.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tvm.relax import op

from ..errors import CutlassError
from ..graph import HALVES, Graph, Node
from ..patterns.anchors import ANCHORS
from ..patterns.operands import is_elementwise
from ..program import Program
from ..rewrites import ops
from ..rewrites.linear import is_dense, weight_rows
from ..rewrites.merging import Users
from ..workloads import Declined

FLOAT8, LARGEST = "float8_e4m3fn", 448.0
SMALLEST_PEAK = 1e-30  # That of a column of zeros, which would otherwise divide by zero.
_FUSION = "float8"
_ALIGNMENT = 16  # Elements in the 16 bytes that tensor cores' loaders move.


@dataclass(frozen=True)
class Readers:
    """The dense layers that read one tensor. They share its copy in fp8."""

    graph: Graph
    rows: Node
    layers: tuple[Node, ...]
    can_scale: bool  # Attention can only round its result.


def quantize(program: Program) -> None:
    if program.recipe is None:
        return
    found = find_readers(program)
    if len(found) != len(program.recipe):
        raise CutlassError("This fp8 build's scales are not for this model. Compile it again.")
    for graph in program.functions["main"].graphs:
        users, replacements = graph.users(), {}
        for readers, scale in zip(found, program.recipe, strict=True):
            for layer in readers.layers if readers.graph is graph else ():
                if isinstance(scale, str):
                    graph.decline(_FUSION, layer, scale)
                else:
                    replacements[layer] = scale, set(users[readers.rows]) == set(readers.layers)
        _replace(graph, replacements)


def find_readers(program: Program) -> list[Readers]:
    """Those that could run in fp8, in order. Records why each other dense layer cannot."""
    return [each for graph in program.functions["main"].graphs for each in _readers_in(graph)]


def _readers_in(graph: Graph) -> Iterator[Readers]:
    nodes, users = graph.nodes(), graph.users()
    # What a later kernel reads. Any other dense layer is a head.
    inner: set[Node] = set()
    for node in reversed(nodes):
        if node in inner or node.op in ANCHORS:
            inner.update(node.args)
    layers = defaultdict(list)
    for node in (n for n in nodes if is_dense(n) and n.args[1].is_fixed and not n.is_fixed):
        try:
            _require_float8_kernel(node, node in inner)
            can_scale = _can_scale(node.args[0], users)
        except Declined as declined:
            graph.decline(_FUSION, node, str(declined))
        else:
            layers[node.args[0], can_scale].append(node)
    return (
        Readers(graph, rows, tuple(each), can_scale) for (rows, can_scale), each in layers.items()
    )


def _require_float8_kernel(layer: Node, is_inner: bool) -> None:
    x, weight = layer.args
    if x.dtype not in HALVES or weight.dtype != x.dtype:
        raise Declined("only a 16-bit layer is quantized")
    if not is_inner:
        raise Declined("it is a head, which keeps its precision")
    if not all(isinstance(size, int) and size and size % _ALIGNMENT == 0 for size in weight.shape):
        raise Declined(f"its sizes are no multiples of {_ALIGNMENT}")


def _can_scale(rows: Node, users: Users) -> bool:
    """Raises Declined unless the kernel that gives `rows` can write them in fp8."""
    source = rows
    while source.op == "reshape" and len(users[source.args[0]]) == 1:
        source = source.args[0]
    if (
        source.op in ANCHORS
        and ANCHORS[source.op].writes_float8
        and all(map(is_dense, users[rows]))
    ):
        return False
    pending, seen = [ops.under(rows, "reshape")], set()
    while pending:
        node = pending.pop()
        if node.op in ANCHORS and ANCHORS[node.op].has_epilogue and not node.is_fixed:
            return True
        if node not in seen and is_elementwise(node):
            seen.add(node)
            pending += (arg for arg in node.args if arg.shape == node.shape)
    raise Declined("no kernel of ours writes its input, so converting that would cost one")


def _replace(graph: Graph, layers: dict[Node, tuple[float, bool]]) -> None:
    """Each layer has its input's scale, and whether nothing but such layers reads that input."""
    copies: dict[Node, Node] = {}

    def rebuild(node: Node, args: list[Node]) -> Node:
        if node not in layers:
            return graph.rebuild(node, args)
        (x, weight), (scale, is_sole_copy) = args, layers[node]
        if x not in copies:
            copies[x] = _in_float8(graph, x, scale, is_sole_copy)
        return graph.cast(_product(graph, copies[x], weight, scale), node.dtype)

    graph.apply((), rebuild)


def _in_float8(graph: Graph, rows: Node, scale: float, is_sole_copy: bool) -> Node:
    x = ops.under(rows, "reshape")
    if is_sole_copy and x is rows and ops.is_float_cast(x) and x.args[0].dtype == "float32":
        x = x.args[0]
    if scale != 1:
        # A vector, since a number would be compiled in, and each layer would need its own kernel.
        width = x.shape[-1] if isinstance(x.shape[-1], int) else ()
        x = graph.call(op.multiply, x, graph.const(np.full(width, 1 / scale), x.dtype))
    return graph.reshape(graph.cast(x, FLOAT8), rows.shape)


def _product(graph: Graph, x: Node, weight: Node, scale: float) -> Node:
    call, rows = graph.call, graph.cast(weight_rows(graph, weight), "float32")
    peaks = call(
        op.maximum, call(op.max, call(op.abs, rows), 1), graph.const(SMALLEST_PEAK, "float32")
    )
    columns = call(op.divide, peaks, graph.const(LARGEST, "float32"))
    rows = call(op.divide, rows, graph.reshape(columns, (*columns.shape, 1)))
    product = call(
        op.matmul, x, graph.permute(graph.cast(rows, FLOAT8), (1, 0)), out_dtype="float32"
    )
    return call(op.multiply, product, call(op.multiply, columns, graph.const(scale, "float32")))

"""Two dense layers whose results meet elementwise become one GEMM that writes only what they give.

    silu(x @ gate) * (x @ up)    =>    first, second = paired_matmul(x, interleave(gate, up))
                                       silu(first) * second

The rest is the GEMM's epilogue, so any activation, bias or folded norm comes along.
"""

import numpy as np
from tvm import relax
from tvm.relax import op

from ...graph import HALVES, Graph, Node, Users, sizes
from ...patterns.operands import is_elementwise, is_view
from ...patterns.regions import fused_into
from ...workloads import Declined
from ...workloads.dtypes import FLOAT8
from ...workloads.gemm import PAIRED_RUN
from ..simplify.linear import is_dense, is_layer, rows_of
from .columns import Columns
from .merging import projection_of


def unpack_gates(graph: Graph) -> None:
    """a, b = split(x @ packed), each read elementwise  ->  x @ packed[:, :n], x @ packed[:, n:]"""
    users, replacements = graph.users(), {}
    for node in graph.nodes():
        layer = projection_of(node, users) if is_dense(node) and not node.is_fixed else None
        parts = _views_read(layer.result, users) if layer else []
        if len(parts) != 2 or not all(is_elementwise(u) for part in parts for u in users[part]):
            continue
        with graph.attempt("gate", node):
            found = [Columns.of(part, part.rank - 1) for part in parts]
            if not np.intersect1d(found[0].indices, found[1].indices).size:
                for part, columns in zip(parts, found, strict=True):
                    replacements[part] = graph.reshape(columns.as_layer(graph), part.shape)
    graph.substitute(replacements)


def pair_gates(graph: Graph) -> None:
    anchors, replacements = fused_into(graph), dict[Node, Node]()
    for node in filter(is_elementwise, graph.nodes()):
        found = (anchors[arg] for arg in node.args if arg in anchors and arg.shape == node.shape)
        layers = [each for each in dict.fromkeys(found) if is_layer(each) and not each.is_fixed]
        is_free = len(layers) == 2 and replacements.keys().isdisjoint(layers)
        # The operands beside the weights are the input, and any groups' ends.
        if is_free and layers[0].args[::2] == layers[1].args[::2]:
            with graph.attempt("gate", layers[0]):
                replacements |= zip(layers, _paired(graph, *layers), strict=True)
    graph.substitute(replacements)


def _views_read(node: Node, users: Users) -> list[Node]:
    """The last of each chain of views on `node`."""
    lasts, pending = [], [node]
    while pending:
        if all(map(is_view, users[view := pending.pop()])):
            pending += reversed(users[view])
        else:
            lasts.append(view)
    return lasts


def _paired(graph: Graph, *matmuls: Node) -> list[Node]:
    first, second = matmuls
    x, weight, *ends = first.args
    if not all(each.args[1].is_fixed and isinstance(each.shape[-1], int) for each in matmuls):
        raise Declined("its two matrices are not both weights")
    is_alike = first.dtype == second.dtype and x.dtype == weight.dtype == second.args[1].dtype
    if not is_alike or x.dtype not in (*FLOAT8, *HALVES, "float32"):
        raise Declined("its two products are not of one floating-point type")
    *groups, width, depth = rows_of(graph, first).shape
    if not isinstance(width, int) or width % PAIRED_RUN:
        raise Declined(f"its width is no multiple of {PAIRED_RUN}")
    runs = (sizes.product((*groups, width // PAIRED_RUN)), 1, PAIRED_RUN, depth)
    rows = [graph.reshape(rows_of(graph, each), runs) for each in matmuls]
    interleaved = graph.reshape(graph.call(op.concat, rows, axis=1), (*groups, 2 * width, depth))
    ty = relax.TupleType([first.expr.ty] * 2)
    if groups:
        both = graph.own_op("grouped_matmul", [x, interleaved, *ends], first.dtype, ty)
    else:
        args = [x, graph.permute(interleaved, (1, 0))]
        both = graph.own_op("paired_matmul", args, first.dtype, ty)
    return [graph.item(both, index) for index in (0, 1)]

"""Reads the choice of experts, the sort by expert and the packing of tokens as workloads."""

from collections.abc import Sequence

from ..graph import Node
from ..workloads import Declined, Routing, Signature, TokenPacking, TopK, View
from .operands import Operands


def read_top_k(operands: Operands, node: Node, results: Sequence[Node]) -> TopK:
    scores = operands.view(node.args[0]).as_rows()
    return TopK(Signature(()), _fields(operands, node, results), scores, node.attrs)


def read_routing(operands: Operands, node: Node, results: Sequence[Node]) -> Routing:
    ids, route = operands.view(node.args[0]).as_rows(), node.attrs
    return Routing(Signature(()), _fields(operands, node, results), ids, route.wraps, route.repeats)


def read_packing(operands: Operands, node: Node, results: Sequence[Node]) -> TokenPacking:
    bias, *flags = (operands.view(arg).as_rows() for arg in node.args)
    outputs = _fields(operands, node, results)
    return TokenPacking(Signature(()), outputs, bias, flags[0] if flags else None)


def _fields(operands: Operands, node: Node, results: Sequence[Node]) -> tuple[View, ...]:
    """Where each item of the node's tuple is written."""
    if len(results) != len(node.expr.ty.fields):
        raise Declined("one of its results is not read")
    numbered = sorted(enumerate(results, operands.count), key=lambda pair: pair[1].expr.index)
    return tuple(View.whole(number, x.dtype, operands.shape(x)).as_rows() for number, x in numbered)

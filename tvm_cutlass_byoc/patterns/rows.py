"""Reads a rotation, whose kernel works row by row, as a workload."""

from collections.abc import Sequence

from ..graph import Node
from ..workloads import Declined, Rotary, Signature
from .operands import Operands, outputs_of


def read_rotary(operands: Operands, node: Node, results: Sequence[Node]) -> Rotary:
    (output,) = outputs_of(operands, results, operands.shape(node))
    rows, table, *gain = map(operands.view, node.args)
    if not all(view.is_whole for view in (rows, table, *gain)):
        raise Declined("an operand is not contiguous")
    views = rows.as_rows(), table.as_rows(), gain[0].as_rows() if gain else None
    return Rotary(Signature(()), (output.as_rows(),), *views, node.attrs)

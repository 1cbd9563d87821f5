"""Reads a norm or a rotation, whose kernels work row by row, as a workload."""

from collections.abc import Sequence

from ..graph import HALVES, Node
from ..graph.ops import is_last_axis
from ..workloads import Declined, Norm, Rotary, Signature, Step
from ..workloads.norm import MAX_WIDTH
from ..workloads.views import to_four_axes
from .operands import Operands, TreeBuilder, outputs_of


def read_norm(operands: Operands, node: Node, results: Sequence[Node]) -> Norm:
    shape, dtype = operands.shape(node), operands.dtype(node)
    if not is_last_axis(node.attrs.axes, node.rank):
        raise Declined("only the last axis can be normalized")
    if shape[-1].symbols or not 0 < shape[-1].coefficient <= MAX_WIDTH:
        raise Declined(f"the width must be static, and at most {MAX_WIDTH}")
    if dtype not in (*HALVES, "float32"):
        raise Declined(f"no norm kernel takes {dtype}")

    before, after = TreeBuilder(operands, shape), TreeBuilder(operands, shape)
    rows = before.read(node.args[0])
    step = after.add(Step("anchor", dtype))
    is_layer_norm = node.op == "nn.layer_norm"
    if is_layer_norm and not (node.attrs.scale and node.attrs.center):
        # TVM's own lowering ignores these flags, so their meaning is in doubt.
        raise Declined("the norm has center or scale switched off")
    for op, argument in zip(("multiply", "add"), node.args[1:], strict=False):
        step = after.add(Step(op, dtype, (step, after.read(argument))))
    after.steps_of[node] = step
    steps = [after.read(result) for result in results]

    views = to_four_axes([*before.views, *after.views, *outputs_of(operands, results, shape)])
    first, last = len(before.views), len(views) - len(results)
    trees = before.build([rows], views[:first]), after.build(steps, views[first:last])
    return Norm(Signature(()), tuple(views[last:]), *trees, node.attrs.epsilon, is_layer_norm)


def read_rotary(operands: Operands, node: Node, results: Sequence[Node]) -> Rotary:
    (output,) = outputs_of(operands, results, operands.shape(node))
    rows, table, *gain = map(operands.view, node.args)
    if not all(view.is_whole for view in (rows, table, *gain)):
        raise Declined("an operand is not contiguous")
    views = rows.as_rows(), table.as_rows(), gain[0].as_rows() if gain else None
    return Rotary(Signature(()), (output.as_rows(),), *views, node.attrs)

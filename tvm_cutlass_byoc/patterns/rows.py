"""Reads a norm or a rotation, whose kernels work row by row, as a workload."""

from collections.abc import Sequence

from ..graph import HALVES, Node
from ..graph.ops import is_last_axis
from ..workloads import Declined, Norm, Rotary, Signature, Step, View
from ..workloads.norm import MAX_WIDTH
from ..workloads.sizes import ONE, product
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
    if any(
        view != View.whole(view.buffer, view.dtype, view.shape) for view in (rows, table, *gain)
    ):
        raise Declined("an operand is not contiguous")

    def by_token(view: View) -> View:
        return view.reshape((ONE, ONE, product(view.shape[:-1]), view.shape[-1]))

    views = by_token(rows), by_token(table), by_token(gain[0]) if gain else None
    return Rotary(Signature(()), (by_token(output),), *views, node.attrs)

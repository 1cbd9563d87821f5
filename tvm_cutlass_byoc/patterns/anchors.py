"""The pattern table: the ops that a kernel is built round, and how each becomes a Workload."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..graph import Node
from ..graph.ops import ATTENTIONS, VAR_LEN_ATTENTION, is_last_axis, under
from ..passes.quantize import packed_weights
from ..workloads import (
    Attention,
    Declined,
    Norm,
    Rotary,
    Signature,
    Step,
    View,
    Workload,
)
from ..workloads.norm import MAX_WIDTH
from ..workloads.sizes import ONE, product
from ..workloads.views import to_four_axes
from .attention import read_attention
from .convolution import POOLS, read_convolution, read_pool
from .matmul import read_matmul, read_quantized_matmul
from .narrowing import narrowing_of
from .operands import RESHAPES, Operands, TreeBuilder, outputs_of

# A reader takes the anchor and the region's results. The caller fills the signature in.
Reader = Callable[[Operands, Node, Sequence[Node]], Workload]
_UNSIGNED = Signature(())


@dataclass(frozen=True)
class Anchor:
    read: Reader
    has_prologue: bool = False
    has_epilogue: bool = True
    narrows: bool = False  # With no epilogue, it can still round its one result to 8 bits.


def read_region(
    anchor: Node,
    arguments: Sequence[Node],
    results: Sequence[Node],
    lows: Mapping[str, int],
    highs: Mapping[str, int],
) -> Workload:
    """What takes `arguments` to `results`. Raises Declined if no kernel can."""
    operands = Operands(arguments, results)
    buffers = tuple(map(operands.buffer, (*arguments, *results)))
    signature = Signature(buffers, operands.symbols(lows, highs))
    for symbol in range(len(signature.symbols)):
        signature.locate(symbol)
    # Outputs are contiguous, so a reshape of one changes nothing that a kernel sees.
    computed = [under(result, *RESHAPES) for result in results]
    return replace(ANCHORS[anchor.op].read(operands, anchor, computed), signature=signature)


def _read_attention(operands: Operands, node: Node, results: Sequence[Node]) -> Attention:
    narrowing = narrowing_of(results[0], node)
    if len(results) != 1 or not (results[0] is node or narrowing):
        raise Declined("attention takes no epilogue")
    (output,) = outputs_of(operands, results, operands.shape(node))
    attention = read_attention(operands, node, output)
    if narrowing is None:
        return attention
    scale, zero = (
        operands.view(each).broadcast((ONE,) * 4) if each else None
        for each in (narrowing.scale, narrowing.zero)
    )
    return replace(attention, output_scale=scale, output_zero=zero)


def _read_norm(operands: Operands, node: Node, results: Sequence[Node]) -> Norm:
    shape, dtype = operands.shape(node), operands.dtype(node)
    if not is_last_axis(node.attrs.axes, node.rank):
        raise Declined("only the last axis can be normalized")
    if shape[-1].symbols or not 0 < shape[-1].coefficient <= MAX_WIDTH:
        raise Declined(f"the width must be static, and at most {MAX_WIDTH}")
    if dtype not in ("float16", "bfloat16", "float32"):
        raise Declined(f"no norm kernel takes {dtype}")

    before, after = TreeBuilder(operands, shape), TreeBuilder(operands, shape)
    rows = before.read(node.args[0])
    step = after.add(Step("anchor", dtype))
    is_layer_norm = node.op == "nn.layer_norm"
    if is_layer_norm and not (node.attrs.scale and node.attrs.center):
        # TVM's own lowering ignores these flags, so their meaning is not settled.
        raise Declined("the norm has center or scale switched off")
    for op, argument in zip(("multiply", "add"), node.args[1:], strict=False):
        step = after.add(Step(op, dtype, (step, after.read(argument))))
    after.steps_of[node] = step
    steps = [after.read(result) for result in results]

    views = to_four_axes([*before.views, *after.views, *outputs_of(operands, results, shape)])
    first, last = len(before.views), len(views) - len(results)
    trees = before.build([rows], views[:first]), after.build(steps, views[first:last])
    return Norm(_UNSIGNED, tuple(views[last:]), *trees, node.attrs.epsilon, is_layer_norm)


def _read_rotary(operands: Operands, node: Node, results: Sequence[Node]) -> Rotary:
    (output,) = outputs_of(operands, results, operands.shape(node))
    rows, table, *gain = map(operands.view, node.args)
    if any(
        view != View.whole(view.buffer, view.dtype, view.shape) for view in (rows, table, *gain)
    ):
        raise Declined("an operand is not contiguous")

    def by_token(view: View) -> View:
        return view.reshape((ONE, ONE, product(view.shape[:-1]), view.shape[-1]))

    views = by_token(rows), by_token(table), by_token(gain[0]) if gain else None
    return Rotary(_UNSIGNED, (by_token(output),), *views, node.attrs)


MATMULS = ("matmul", "paired_matmul")
ANCHORS = {
    **dict.fromkeys(MATMULS, Anchor(read_matmul)),
    packed_weights.OP: Anchor(read_quantized_matmul),
    "nn.conv2d": Anchor(read_convolution),
    **dict.fromkeys(POOLS, Anchor(read_pool)),
    "rotary": Anchor(_read_rotary, has_epilogue=False),
    **dict.fromkeys(
        (*ATTENTIONS, VAR_LEN_ATTENTION, "masked_attention"),
        Anchor(_read_attention, has_epilogue=False, narrows=True),
    ),
    "nn.layer_norm": Anchor(_read_norm, has_prologue=True),
    "nn.rms_norm": Anchor(_read_norm, has_prologue=True),
}

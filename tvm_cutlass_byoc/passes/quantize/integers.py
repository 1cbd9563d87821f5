"""Makes the steps into and out of 8-bit integers cheap, in a model that came quantized.

    int8(clip(round(float(x) / scale) + zero))   ->   int8(clip(round(x * (1 / scale) + zero)))

A division costs ten instructions, and a kernel's store does the last three steps in one. Only a
16-bit model is changed, since its `x` is already further off than this moves it.
"""

from tvm.relax import op

from ...graph import BYTES, Graph, Node, ops, rule
from ..simplify.casts import unwidened
from .float8 import as_operand

_WIDE = "float32"


def simplify_requantizing(graph: Graph) -> None:
    if any(node.op == "matmul" and node.args[0].dtype in BYTES for node in graph.nodes()):
        graph.apply((_multiply_by_reciprocal, _read_scale_as_operand))


@rule("astype")
def _multiply_by_reciprocal(graph: Graph, node: Node) -> Node | None:
    clip, zero = node.args[0], None
    if node.is_fixed or node.dtype not in BYTES or clip.op != "clip" or clip.dtype != _WIDE:
        return None
    whole = clip.args[0]
    if whole.op == "add" and whole.args[1].is_fixed:
        whole, zero = whole.args
    quotient = whole.args[0] if whole.op == "round" else whole
    if whole.op != "round" or quotient.op != "divide" or not quotient.args[1].is_fixed:
        return None
    x, scale = quotient.args
    if not unwidened(ops.under(x, *ops.VIEWS)):
        return None
    if not scale.rank and not (zero and zero.rank):  # A reshape would keep it out of the kernel.
        x = ops.under(x, "reshape")
    scaled = graph.call(op.multiply, x, graph.call(op.divide, graph.const(1, _WIDE), scale))
    if zero and zero.is_scalar and float(zero.number).is_integer():
        scaled, zero = graph.call(op.add, scaled, as_operand(graph, zero.number, _WIDE)), None
    whole = graph.call(op.round, scaled)
    whole = graph.call(op.add, whole, zero) if zero else whole
    clipped = graph.rebuild(clip, [whole, *clip.args[1:]])
    return graph.reshape(graph.cast(clipped, node.dtype), node.shape)


@rule("multiply", "subtract")
def _read_scale_as_operand(graph: Graph, node: Node) -> Node | None:
    """A dequantizing step reads its scale and its zero point from memory."""
    source, number = node.args
    while source.op in ("astype", "subtract") and source.dtype not in BYTES:
        source = source.args[0]
    is_integral = (source.args[0] if source.op == "matmul" else source).dtype in BYTES
    if node.is_fixed or not is_integral or not number.is_scalar or number.rank:
        return None
    return graph.rebuild(node, [node.args[0], as_operand(graph, number.number, number.dtype)])

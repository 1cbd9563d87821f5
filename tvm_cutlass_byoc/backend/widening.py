"""16-bit ops that are left to TVM compute in fp32, as the kernels do."""

import math

import numpy as np
import tvm
from tvm import relax

from ..graph import HALVES, Graph, Node, map_functions, map_regions, ops, relax_ir, rule, sizes
from ..passes.simplify.attention import SWAP_HEADS
from . import edges

_IN_FP32 = (
    *ops.NORMS,
    *ops.REDUCTIONS,
    *ops.SEVERAL_STEPS,
    "round",  # TVM calls it hnearbyint in 16 bits, which CUDA lacks.
    *("mod", "isnan", "isinf", "isfinite", "log_add_exp", "nn.softmax", "nn.log_softmax"),
    *("nn.group_norm", "nn.instance_norm", "nn.avg_pool1d", "nn.avg_pool2d", "nn.avg_pool3d"),
    *("nn.adaptive_avg_pool1d", "nn.adaptive_avg_pool2d", "nn.adaptive_avg_pool3d", "nn.selu"),
)
_CONVOLUTIONS = ("nn.conv1d", "nn.conv2d", "nn.conv3d")


def widen(mod: tvm.IRModule) -> tvm.IRModule:
    """Make sums, softmax, norms, GELU and attention compute in fp32 outside `Codegen` functions.

    The ops of `edges` are respelled there too.
    """
    widened = {*edges.SPELLINGS, *(op for each in _RULES for op in each.ops)}

    def respell(graph: Graph) -> None:
        edges.respell(graph)
        graph.apply(_RULES)

    def widen_function(function: relax.Function) -> relax.Function:
        return map_regions(
            function,
            respell,
            skip=lambda each: "Codegen" in each.attrs,
            only=lambda value: relax_ir.op_name(value) in widened,
        )

    return map_functions(mod, widen_function)


@rule("matmul")
def sum_in_fp32(graph: Graph, node: Node) -> Node | None:
    """matmul(a, b)  ->  half(matmul(a, b, out_dtype="float32"))"""
    if node.dtype not in HALVES:
        return None
    return graph.cast(graph.call(relax.op.matmul, *node.args, out_dtype="float32"), node.dtype)


@rule(*_IN_FP32, *_CONVOLUTIONS)
def compute_in_fp32(graph: Graph, node: Node) -> Node | None:
    """softmax(x)  ->  half(softmax(float(x)))"""
    names_type = getattr(node.attrs, "dtype", None) or getattr(node.attrs, "out_dtype", None)
    if node.args[0].dtype not in HALVES or names_type:
        return None
    wide = graph.rebuild(node, [graph.cast(arg, "float32") for arg in node.args])
    return graph.cast(wide, node.dtype)


@rule(*ops.ATTENTIONS)
def expand_attention(graph: Graph, node: Node) -> Node | None:
    """attention(q, k, v, bias)  ->  two matmuls, and a softmax that gives zeros for a masked row

    TVM's own lowering sums in 16 bits, gives NaN for such a row, and loses precision under a
    causal mask.
    """
    if node.attrs.window_size is not None and not ops.window_of(node):
        return None
    op, call = relax.op, graph.call
    dtype = "float64" if node.dtype == "float64" else "float32"
    scores, v = scores_and_values(graph, node, dtype, dtype)
    peak = call(op.max, scores, axis=3, keepdims=True)
    peak = call(op.maximum, peak, graph.const(np.finfo(dtype).min, dtype))
    weights = call(op.exp, call(op.subtract, scores, peak))
    # The peak adds one to the sum, so only a masked row's sum is raised.
    total = call(op.maximum, call(op.sum, weights, axis=3, keepdims=True), graph.const(1, dtype))
    mixed = call(op.matmul, call(op.divide, weights, total), v)
    return graph.cast(graph.permute(mixed, SWAP_HEADS), node.dtype)


def scores_and_values(graph: Graph, node: Node, operands: str, dtype: str) -> tuple[Node, Node]:
    """An attention's masked scores, summed in `dtype`, and its values, with heads before tokens."""
    op, call = relax.op, graph.call
    heads, depth = node.args[0].shape[2:]
    q, k, v = (_per_query_head(graph, graph.cast(x, operands), heads) for x in node.args[:3])
    scores = call(op.matmul, q, graph.permute(k, (0, 1, 3, 2)), out_dtype=dtype)
    if node.attrs.scale is None:
        root = call(op.sqrt, graph.cast(graph.extent(depth, "int64"), dtype))
        scores = call(op.divide, scores, root)
    else:
        scores = call(op.multiply, scores, graph.const(node.attrs.scale.value, dtype))
    for bias in node.args[3:]:
        scores = call(op.add, scores, graph.cast(bias, dtype))
    if node.attrs.causal_mask is not None:
        visible = _causal_mask(graph, node, scores.shape[2], scores.shape[3])
        scores = call(op.where, visible, scores, graph.const(-math.inf, dtype))
    return scores, v


def _per_query_head(graph: Graph, x: Node, heads: sizes.Extent) -> Node:
    """[B, S, N, H] as [B, heads, S, H]: grouped queries share a key and a value."""
    x = graph.permute(x, SWAP_HEADS)
    batch, groups, *rest = x.shape
    if groups == heads:
        return x
    repeats = sizes.from_expr(sizes.to_expr(heads) // sizes.to_expr(groups))
    x = graph.reshape(x, (batch, groups, 1, *rest))
    x = graph.broadcast(x, (batch, groups, repeats, *rest))
    return graph.reshape(x, (batch, heads, *rest))


def _causal_mask(graph: Graph, node: Node, queries: sizes.Extent, keys: sizes.Extent) -> Node:
    rows, columns = graph.arange(queries, "int64"), graph.arange(keys, "int64")
    if node.attrs.causal_mask == "BottomRight":
        lead = graph.call(relax.op.subtract, *(graph.extent(n, "int64") for n in (keys, queries)))
        rows = graph.call(relax.op.add, rows, graph.call(relax.op.abs, lead))
    lag = graph.call(relax.op.subtract, graph.reshape(rows, (queries, 1)), columns)
    visible = graph.call(relax.op.greater_equal, lag, graph.const(0, "int64"))
    if size := ops.window_of(node):
        is_near = graph.call(relax.op.less, lag, graph.const(size, "int64"))
        return graph.call(relax.op.logical_and, visible, is_near)
    return visible


_RULES = (sum_in_fp32, compute_in_fp32, expand_attention)

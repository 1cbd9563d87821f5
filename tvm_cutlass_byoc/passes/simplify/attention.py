"""Attention, from its two matmuls and its softmax, as one op in BSNH layout."""

import math

import numpy as np
import tvm
from tvm import relax

from ...graph import HALVES, Extents, Graph, Node, ops, rule, sizes
from . import masks, views
from .broadcasts import compact
from .casts import unwidened
from .guards import unguarded
from .scores import MAX_STEPS, bias_of, read_scores, with_swallowing_fills, without_filled_keys

SWAP_HEADS = (0, 2, 1, 3)


@rule("matmul", "astype")
def recognize_attention(graph: Graph, node: Node) -> Node | None:
    """softmax(q @ k.T * scale + mask) @ v  ->  attention(q, k, v, mask, scale)"""
    mix = node.args[0] if node.op == "astype" else node
    if mix.op != "matmul" or mix.rank < 3 or node.dtype not in (*HALVES, "float32"):
        return None
    weights, v = mix.args
    softmax = _softmax_under(weights)
    scores = read_scores(graph, softmax.args[0]) if softmax else None
    if scores is None or graph.is_shared(weights) or not 0 < scores.scale < math.inf:
        return None
    q, k = scores.product.args
    if any(x.rank < 3 for x in (q, k, v)) or weights.shape[-2:] != scores.product.shape[-2:]:
        return None
    # One head of keys and values may serve all the queries' heads by broadcasting.
    k = graph.broadcast(k, scores.product.shape[:-2] + k.shape[-2:])
    v = graph.broadcast(v, mix.shape[:-2] + v.shape[-2:])
    if len({sizes.product(x.shape[:-2]) for x in (q, k, v, weights, scores.product, mix)}) > 1:
        return None
    operands = [_in_dtype(graph, x, node.dtype) for x in (q, k, v)]
    if None in operands:
        return None

    heads = _batch_and_heads(q, [weights.shape, *(term.frame for term in scores.terms)])
    q, k, v = (graph.reshape(x, heads + x.shape[-2:]) for x in operands if x)
    shape, terms = heads + weights.shape[-2:], with_swallowing_fills(scores.terms, node.dtype)
    keys = k if terms is not None else without_filled_keys(graph, k, scores.terms, shape)
    if keys is None:
        return None
    bias = bias_of(graph, terms or scores.terms, shape, node.dtype)
    q, v = graph.permute(q, SWAP_HEADS), graph.permute(v, SWAP_HEADS)
    result = _attention(graph, q, graph.permute(keys, (0, 3, 1, 2)), v, bias, scores.scale, None)
    return graph.reshape(graph.permute(result, SWAP_HEADS), node.shape)


@rule(*ops.ATTENTIONS)
def simplify_attention(graph: Graph, node: Node) -> Node | None:
    """attention(q * a, k * b, v, expanded mask)  ->  attention(q, k, v, [B,1,1,S], a*b, causal)"""
    q, k, v, *rest = node.args
    scale, causal = node.attrs.scale, node.attrs.causal_mask
    if node.attrs.window_size is not None or not q.is_float or q.dtype == "float64":
        return None
    if scale is None and not (isinstance(q.shape[-1], int) and q.shape[-1]):
        return None
    scale = q.shape[-1] ** -0.5 if scale is None else scale.value  # type: ignore[operator]
    (q, q_scale), (k, k_scale) = _unscaled(graph, q), _unscaled(graph, k)
    k, v = _ungrouped(graph, k, v)

    bias = compact(graph, rest[0]) if rest else None
    if bias is not None and causal is None and q.shape[1] == k.shape[1]:
        is_causal, bias = masks.split_causal(graph, bias, q.shape[1], q.dtype)
        causal = "TopLeft" if is_causal else None
    if bias is not None and bias.number == 0:
        bias = None
    if bias is not None:
        bias = _in_dtype(graph, bias, q.dtype) or bias
        shape = sizes.pad(bias.shape, 4)
        bias = graph.broadcast(graph.reshape(bias, shape), (*shape[:3], k.shape[1]))
    return _attention(graph, q, k, v, bias, scale * q_scale * k_scale, causal)


@rule("strided_slice")
def slice_before_copying(graph: Graph, node: Node) -> Node | None:
    """reshape(permute(qkv), [3, b * heads, s, d])[0]  ->  reshape(permute(qkv)[0])

    That reshape needs a copy, which the reshape back to four axes then makes needless.
    """
    merged, axes = node.args[0], [each.number for each in node.args[1].args]
    if merged.op != "reshape" or axes != [0] or merged.args[0].op != "permute_dims":
        return None
    if merged.shape[0] != merged.args[0].shape[0]:
        return None
    return graph.reshape(graph.rebuild(node, [merged.args[0], *node.args[1:]]), node.shape)


def note_unfused(graph: Graph) -> None:
    """Says why a product of a softmax is still no attention."""
    for node in graph.nodes():
        softmax = _softmax_under(node.args[0]) if node.op == "matmul" and node.rank > 2 else None
        if softmax and graph.is_shared(node.args[0]):
            graph.decline("attention", softmax, "its result has another reader")
        elif softmax and read_scores(graph, softmax.args[0]):
            graph.decline("attention", softmax, "its types, its shapes or its mask fit no kernel")
        elif softmax:
            graph.decline("attention", softmax, "its scores are no scaled and masked product")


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


def softmax_or_zeros(graph: Graph, scores: Node) -> Node:
    """A softmax over the keys, which gives zeros for a query that sees none."""
    op, call, dtype = relax.op, graph.call, scores.dtype
    finite = call(op.maximum, scores, graph.const(np.finfo(dtype).min, dtype))
    peak = call(op.max, finite, axis=3, keepdims=True)
    weights = call(op.exp, call(op.subtract, scores, peak))
    # The peak adds one to the sum, so only a masked row's sum is raised.
    total = call(op.maximum, call(op.sum, weights, axis=3, keepdims=True), graph.const(1, dtype))
    return call(op.divide, weights, total)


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


def _attention(
    graph: Graph, q: Node, k: Node, v: Node, bias: Node | None, scale: float, causal: str | None
) -> Node:
    factor = tvm.tirx.FloatImm("float32", scale)
    return graph.call(relax.op.nn.attention, q, k, v, bias, scale=factor, causal_mask=causal)


def _softmax_under(weights: Node) -> Node | None:
    """The softmax over the last axis that gives `weights`, with rows left whole."""
    node = weights
    for _ in range(MAX_STEPS):
        if node.shape[-1:] != weights.shape[-1:]:
            break
        if node.op == "nn.softmax":
            return node if ops.is_last_axis([node.attrs.axis], node.rank) else None
        inner = node.args[0] if node.op == "reshape" or ops.is_float_cast(node) else unguarded(node)
        if inner is None:
            break
        node = inner
    return None


def _batch_and_heads(q: Node, frames: list[Extents]) -> Extents:
    """How to split the matmuls' batch. Any split is right; the model's own needs no copies."""
    count = sizes.product(q.shape[:-2])
    chain = [view.args[0].shape for view in reversed(views.chain_of(q)[0])]
    for shape in (q.shape, *frames, *(each for each in chain if each[-2:] == q.shape[-2:])):
        leading = shape[:-2] if len(shape) == 4 else sizes.squeezed(shape[:-2])
        if len(leading) == 2 and sizes.product(leading) == count:
            return leading
    was_split = ops.under(ops.uncast((ops.scaled(q) or (q,))[0]), "reshape").op == "permute_dims"
    return (1, count) if was_split else (count, 1)


def _unscaled(graph: Graph, x: Node) -> tuple[Node, float]:
    """`x` without the positive factor that was applied under its views, and that factor."""
    chain, source = views.chain_of(x)
    scaled = ops.scaled(source)
    if scaled is None or not 0 < scaled[1] < math.inf:
        return x, 1.0
    return views.replay(graph, chain, scaled[0]), scaled[1]


def _ungrouped(graph: Graph, k: Node, v: Node) -> tuple[Node, Node]:
    """K and V without the copies that give each head of a group its own."""
    wide = ops.under(v, *ops.VIEWS)
    if wide.op != "broadcast_to" or not isinstance(heads := v.shape[2], int):
        return k, v
    for group in (size for size in range(heads, 1, -1) if heads % size == 0):
        shapes = [(*x.shape[:2], heads // group, group, x.shape[3]) for x in (k, v)]
        small = [compact(graph, graph.reshape(*pair)) for pair in zip((k, v), shapes, strict=True)]
        wanted = [(*shape[:3], 1, shape[4]) for shape in shapes]
        if [sizes.pad(x.shape, 5) for x in small] == wanted:
            k, v = (graph.reshape(x, (*s[:3], s[4])) for x, s in zip(small, wanted, strict=True))
            break
    return k, v


def _in_dtype(graph: Graph, x: Node, dtype: str) -> Node | None:
    """`x` in `dtype`, if that changes no value."""
    if x.dtype == dtype:
        return x
    source = unwidened(ops.under(x, *ops.VIEWS))
    return graph.cast(x, dtype) if source is not None and source.dtype == dtype else None


RULES = (slice_before_copying, recognize_attention, simplify_attention)

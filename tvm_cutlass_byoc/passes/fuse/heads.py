"""Attention that its kernels do not take as it is, as products that kernels do take."""

import numpy as np
from tvm import tirx
from tvm.relax import op

from ...graph import HALVES, Graph, Node, ops, sizes
from ...patterns.attention import layout_of
from ...workloads.attention import MAX_HEAD_SIZE
from ..simplify.attention import SWAP_HEADS, scores_and_values, softmax_or_zeros
from ..simplify.order import TIDY
from .stems import STEP


def reshape_heads(graph: Graph) -> None:
    replacements = {}
    with graph.under_rules(TIDY):
        for node in (node for node in graph.nodes() if node.op in ops.ATTENTIONS):
            heads = [x.shape[-1] for x in node.args[:3]]
            if node.dtype in (*HALVES, "float32") and all(isinstance(n, int) and n for n in heads):
                is_wide = max(sizes.parts(n)[0] for n in heads) > MAX_HEAD_SIZE
                if new := _unfused(graph, node) if is_wide else _with_bias_in_heads(graph, node):
                    replacements[node] = new
    graph.substitute(replacements)


def _unfused(graph: Graph, node: Node) -> Node | None:
    """attention(q, k, v)  ->  softmax(q @ k.T) @ v

    No block holds the sums of so wide a head, and its products far outweigh storing the scores.
    """
    if node.attrs.window_size is not None and not ops.window_of(node):
        return None
    scores, v = scores_and_values(graph, node, node.dtype, "float32")
    has_bias = node.op == "nn.attention_bias"
    weights = softmax_or_zeros(graph, scores) if has_bias else graph.call(op.nn.softmax, scores, 3)
    return graph.permute(graph.call(op.matmul, graph.cast(weights, node.dtype), v), SWAP_HEADS)


def _with_bias_in_heads(graph: Graph, node: Node) -> Node | None:
    """attention(q, k, v, a[i, row of j] + b[i, column of j])  ->  attention([q a b], [k r c], v)

    The keys lie on a grid, and `r` and `c` are each key's row and column as one-hot vectors. The
    tensor cores then add the two terms, and no tensor has a value for each query and key.
    """
    q, k, v, *biases = node.args
    terms = _grid_terms(graph, biases[0], q, k) if biases else None
    if terms is None or node.attrs.window_size is not None:
        return None
    layout, (rows, columns) = layout_of(node), (sizes.parts(x.shape[-1])[0] for x in terms)
    head = sizes.parts(q.shape[-1])[0]
    scale = head**-0.5 if layout.scale is None else layout.scale
    extra = -(head + rows + columns) % STEP  # TMA is slow to fill a step up with zeros.
    if head + rows + columns > MAX_HEAD_SIZE or not 2**-10 < scale < 2**10:
        return None
    places = np.divmod(np.arange(rows * columns), columns)
    hot = [np.eye(count)[place] for count, place in zip((rows, columns), places, strict=True)]
    grid = graph.const(np.pad(np.hstack(hot), [(0, 0), (0, extra)])[:, None] / scale, k.dtype)
    zeros = [graph.full(0, (*q.shape[:3], extra), q.dtype)] if extra else []
    q = graph.call(op.concat, [q, *terms, *zeros], axis=3)
    k = graph.call(op.concat, [k, graph.broadcast(grid, (*k.shape[:3], grid.shape[-1]))], axis=3)
    factor = tirx.FloatImm("float32", scale)
    return graph.call(op.nn.attention, q, k, v, scale=factor, causal_mask=layout.causal)


def _grid_terms(graph: Graph, bias: Node, q: Node, k: Node) -> list[Node] | None:
    """The row's term and the column's, each as [batch, query, head, row or column]."""
    total, (batch, queries, heads, _) = ops.under(bias, "reshape"), q.shape
    if total.op != "add" or total.rank < 2 or bias.shape != (batch, heads, queries, k.shape[1]):
        return None
    *leading, rows, columns = total.shape
    if not (isinstance(rows, int) and isinstance(columns, int) and rows * columns == k.shape[1]):
        return None
    for pair in ops.either_order(total):
        # A mask may hold an infinity, which a zero of the one-hot vectors would turn into NaN.
        are_products = all(ops.under(x, *ops.VIEWS).op == "matmul" for x in pair)
        shapes = [(*leading, rows, 1), (*leading, 1, columns)]
        if are_products and total.dtype == q.dtype and [x.shape for x in pair] == shapes:
            sides = zip(pair, (rows, columns), strict=True)
            terms = (graph.reshape(x, (batch, heads, queries, count)) for x, count in sides)
            return [graph.permute(term, SWAP_HEADS) for term in terms]
    return None

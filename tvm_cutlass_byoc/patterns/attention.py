"""Reads attention, with all the parts of its mask, as a workload."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..graph import HALVES, Node
from ..graph.ops import VAR_LEN_ATTENTION, window_of
from ..graph.own_ops import MaskLayout
from ..workloads import Attention, Declined, Lookup, Mask, Signature, Step, Tree, Window
from ..workloads.attention import MAX_HEAD_SIZE
from ..workloads.dtypes import BYTES, FLOAT8
from ..workloads.mask import CORNERS
from ..workloads.sizes import ONE, ZERO
from ..workloads.views import COLUMN, INNER, OUTER, ROW
from .operands import Operands, TreeBuilder, outputs_of

_DTYPES, _RESULTS = (*HALVES, "float32"), (*HALVES, *FLOAT8, *BYTES)


def require_attention_kernel(node: Node) -> None:
    """Raises Declined unless a kernel takes this op's types and heads, in some layout."""
    q, _, v = operands = node.args[:3]
    if node.dtype not in _DTYPES or any(each.dtype != node.dtype for each in operands):
        raise Declined(f"attention kernels take one of {', '.join(_DTYPES)} throughout")
    if not all(isinstance(n, int) and 0 < n <= MAX_HEAD_SIZE for n in (q.shape[-1], v.shape[-1])):
        raise Declined(f"the head size must be static, and at most {MAX_HEAD_SIZE}")
    if isinstance(node.attrs, MaskLayout):
        return
    if node.attrs.window_size is not None and not window_of(node):
        raise Declined("a window needs a positive size, a causal mask, and as many keys as queries")
    if node.op == VAR_LEN_ATTENTION:
        queries, keys = node.args[3:5]
        if q.shape[0] != 1 or queries.shape != keys.shape or queries.rank != 1:
            raise Declined(
                "its sequences are not one batch, with a start for the queries and keys of each"
            )
        if (queries.dtype, keys.dtype) != ("int32", "int32"):
            raise Declined("the starts of its sequences are not int32")
    if node.attrs.causal_mask not in (None, *CORNERS):
        raise Declined(f"the causal mask {node.attrs.causal_mask!r} is unknown")
    if node.op == "nn.attention_bias" and node.args[3].rank != 4:
        raise Declined("the bias must have four axes")


def layout_of(node: Node) -> MaskLayout:
    if isinstance(attrs := node.attrs, MaskLayout):
        return attrs
    scale = None if attrs.scale is None else attrs.scale.value
    has_bias = node.op == "nn.attention_bias"
    causal = attrs.causal_mask and str(attrs.causal_mask)
    window = Window(size - 1) if (size := window_of(node)) else Window()
    return MaskLayout(scale, causal, window, biases=int(has_bias))


def read_attention(operands: Operands, node: Node, results: Sequence[Node]) -> Attention:
    require_attention_kernel(node)
    epilogue = _read_epilogue(operands, node, results)
    (output,) = outputs_of(operands, results, operands.shape(node))
    views = [*map(operands.view, node.args[:3]), output]
    if not all(view.is_aligned(COLUMN, 1) for view in views):
        raise Declined("a head's features are not contiguous")
    query, key, value, output = (view.permute((OUTER, ROW, INNER, COLUMN)) for view in views)
    layout, others = layout_of(node), map(operands.view, node.args[3:])
    rows = query.shape[:COLUMN]
    biases = [next(others).broadcast((*rows, key.shape[ROW])) for _ in range(layout.biases)]
    lookups = []
    for kind in layout.lookups:
        table = next(others)
        columns = None if kind == "distance" else next(others)
        if not table.is_aligned(COLUMN, 1):
            raise Declined("the rows of a relative bias are not contiguous")
        columns = columns and columns.as_rows()
        lookups.append(Lookup(table.broadcast((*rows, table.shape[-1])), columns, kind == "key"))
    bias, outside, *_ = *biases, None, None
    mask = Mask(layout.causal, bias, layout.window, layout.hides_queries, outside, tuple(lookups))
    scale = 1 / math.sqrt(query.shape[COLUMN].coefficient) if layout.scale is None else layout.scale
    # The longest lengths follow the starts. No kernel needs them.
    starts = [next(others).as_rows() for _ in range(2 * (node.op == VAR_LEN_ATTENTION))]
    parts = query, key, value, mask, scale, tuple(starts), epilogue
    return Attention(Signature(()), (output,), *parts)


def _read_epilogue(operands: Operands, node: Node, results: Sequence[Node]) -> Tree | None:
    if list(results) == [node]:
        return None
    if len(results) > 1 or node.dtype not in HALVES or results[0].dtype not in _RESULTS:
        raise Declined("attention's epilogue takes 16 bits to one result that is no wider")
    tree = TreeBuilder(operands, operands.shape(node))
    tree.steps_of[node] = tree.add(Step("anchor", node.dtype))
    step = tree.read(results[0])
    if any(stride != ZERO for view in tree.views for stride in view.strides):
        raise Declined("attention's epilogue reads only scalars")
    return tree.build([step], [replace(view, shape=(ONE,) * 4) for view in tree.views])

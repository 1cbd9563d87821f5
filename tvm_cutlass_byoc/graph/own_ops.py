"""What each op of our own means, as its expansion into plain Relax.

An expansion serves where no kernel takes the op. patterns/table.py has a row for each.
"""

import math
from dataclasses import dataclass

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from ..workloads import Window
from ..workloads.gemm import PAIRED_RUN
from ..workloads.mask import MASKED
from .graph import Graph
from .node import Node
from .sizes import Extent

# An int32 shifted left by these, and then right by the first, is a byte's low half and its high.
NIBBLE_SHIFTS = (28, 24)


@dataclass(frozen=True)
class MaskLayout:
    """The attributes of `masked_attention`, whose operands are Q, K, V, biases and lookups."""

    scale: float | None
    causal: str | None
    window: Window
    hides_queries: bool = False
    biases: int = 0  # The bias, then the one outside the window.
    # What each table has a row for: "query" or "key", and columns follow it; or "distance".
    lookups: tuple[str, ...] = ()


@dataclass(frozen=True)
class Route:
    """The attributes of `routing`, as the workload `Routing` has them."""

    wraps: bool
    repeats: int


def take_field(graph: Graph, node: Node) -> Node | None:
    """(a, b)[0]  ->  a"""
    source = node.args[0]
    return source.args[node.expr.index] if source.op == "tuple" else None


def expand_moments(graph: Graph, node: Node) -> Node:
    """moments(x)  ->  (rsqrt(variance + epsilon) or 0 for a constant row, mean)"""
    (epsilon, subtracts_mean), call = node.attrs, graph.call
    wide = graph.cast(node.args[0], "float32")
    mean = call(op.mean, wide, -1, keepdims=True)
    centred = call(op.subtract, wide, mean) if subtracts_mean else wide
    variance = call(op.mean, call(op.square, centred), -1, keepdims=True)
    scale = call(op.rsqrt, call(op.add, variance, graph.const(epsilon, "float32")))
    return call(relax.Tuple, [call(op.multiply, scale, call(op.sign, variance)), mean])


def expand_paired_matmul(graph: Graph, node: Node) -> Node:
    """paired_matmul(x, interleave(a, b))  ->  (x @ a, x @ b)"""
    x, weight = node.args
    return _unpaired(graph, graph.call(op.matmul, x, weight, out_dtype=node.attrs))


def _unpaired(graph: Graph, both: Node) -> Node:
    is_second = np.arange(int(both.expr.ty.shape[-1])) // PAIRED_RUN % 2
    halves = [graph.take_columns(both, np.flatnonzero(is_second == n)) for n in (0, 1)]
    return graph.call(relax.Tuple, halves)


def expand_grouped_matmul(graph: Graph, node: Node) -> Node:
    """grouped_matmul(x, weights, ends)  ->  weights[group of the row] @ row, for each row of x

    A weight is [N, K]. With two results, it holds a pair's interleaved matrices.
    """
    x, weights, ends = node.args
    chosen = graph.take_rows(weights, _groups_of_rows(graph, x.shape[0], ends))
    columns = graph.call(op.matmul, chosen, graph.reshape(x, (*x.shape, 1)), out_dtype=node.attrs)
    product = graph.reshape(columns, columns.shape[:2])
    return product if node.is_tensor else _unpaired(graph, product)


def expand_by_group(graph: Graph, node: Node) -> Node:
    """by_group(table, ends)  ->  table[group of the row], for each row"""
    table, ends = node.args
    return graph.take_rows(table, _groups_of_rows(graph, node.shape[0], ends))


def _groups_of_rows(graph: Graph, count: Extent, ends: Node) -> Node:
    """The first group that ends after each row, or the last."""
    rows, call = graph.reshape(graph.arange(count, "int64"), (count, 1)), graph.call
    is_before = call(op.less, rows, graph.cast(ends, "int64"))
    last = call(op.subtract, graph.extent(ends.shape[0], "int64"), graph.const(1, "int64"))
    return call(op.min, call(op.where, is_before, graph.arange(ends.shape[0], "int64"), last), 1)


def expand_top_k(graph: Graph, node: Node) -> Node:
    """top_k(x)  ->  (ids = argsort(x, descending)[..., :k], softmax(x)[ids] or softmax(x[ids]))"""
    x, columns, call = graph.cast(node.args[0], "float32"), node.expr.ty.fields[0], graph.call
    order = call(op.argsort, x, -1, True, str(columns.dtype))
    ids = graph.slice(order, x.rank - 1, 0, int(columns.shape[-1]))
    if node.attrs == "none":
        return call(relax.Tuple, [ids])
    is_over_all = node.attrs == "all"
    chosen = call(op.gather_elements, call(op.nn.softmax, x) if is_over_all else x, ids, x.rank - 1)
    return call(relax.Tuple, [ids, chosen if is_over_all else call(op.nn.softmax, chosen)])


def expand_routing(graph: Graph, node: Node) -> Node:
    """routing(ids)  ->  (each group's end, argsort(ids) // repeats, argsort(argsort(ids)))"""
    (ids,), route, call = node.args, node.attrs, graph.call
    groups = int(node.expr.ty.fields[0].shape[0])
    numbers = graph.const(np.arange(groups), "int32")
    ids = call(op.take, numbers, ids, 0, "wrap" if route.wraps else "clip")
    is_passed = call(op.less_equal, ids, graph.reshape(numbers, (groups, 1)))
    ends, order = call(op.sum, graph.cast(is_passed, "int32"), 1), call(op.argsort, ids)
    sources = call(op.floor_divide, order, graph.const(route.repeats, "int32"))
    return call(relax.Tuple, [ends, sources, call(op.argsort, order)])


def expand_rotary(graph: Graph, node: Node) -> Node:
    """rotary(x, table, gain)  ->  each head's norm, and each column mixed with its partner"""
    (x, table, *gain), rotation, call = node.args, node.attrs, graph.call
    *tokens, width = x.shape
    rotated = graph.slice(x, x.rank - 1, 0, rotation.columns)
    heads = graph.reshape(rotated, (*tokens, rotation.columns // rotation.head, rotation.head))
    if gain:
        ones = graph.const(np.ones(rotation.head), x.dtype)
        heads = call(op.nn.rms_norm, heads, ones, axes=-1, epsilon=rotation.epsilon)
        heads = call(op.multiply, heads, graph.reshape(gain[0], heads.shape[-2:]))
    table = graph.reshape(table, (*tokens, 1, 2 * rotation.head))
    own, other = (graph.take_columns(table, np.arange(n, 2 * rotation.head, 2)) for n in (0, 1))
    partners = graph.take_columns(heads, rotation.partners)
    mixed = call(op.add, call(op.multiply, heads, own), call(op.multiply, partners, other))
    rest = graph.slice(x, x.rank - 1, rotation.columns, width)
    return call(op.concat, [graph.reshape(mixed, rotated.shape), rest], axis=-1)


def expand_quantized_matmul(graph: Graph, node: Node) -> Node:
    """quantized_matmul(x, packed, scales)  ->  x @ decoded(packed, scales)"""
    x, packed, *scales = node.args
    weight = decoded(graph, packed, scales[0] if scales else None, node.attrs, x.dtype)
    return graph.call(op.matmul, x, weight, out_dtype=node.dtype)


def decoded(graph: Graph, packed: Node, scales: Node | None, bits: int, dtype: str) -> Node:
    """The [K, N] matrix of packed values, times their scales, which are [groups, N]."""
    k, width = map(int, packed.expr.ty.shape)
    values, n = packed, width * 8 // bits
    if bits == 4:
        # In int32, which is what C would widen the operands of a shift to anyway.
        wide = graph.cast(graph.reshape(packed, (k, width, 1)), "int32")
        raised = graph.call(op.left_shift, wide, graph.const(NIBBLE_SHIFTS, "int32"))
        values = graph.call(op.right_shift, raised, graph.const(NIBBLE_SHIFTS[0], "int32"))
    weight = graph.cast(values, dtype)
    if scales:
        groups = int(scales.expr.ty.shape[0])
        weight = graph.reshape(weight, (groups, k // groups, n))
        weight = graph.call(op.multiply, weight, graph.reshape(scales, (groups, 1, n)))
    return graph.reshape(weight, (k, n))


def expand_masked_attention(graph: Graph, node: Node) -> Node:
    """masked_attention(q, k, v, *parts)  ->  attention(q, k, v, the whole bias)"""
    (q, k, v, *parts), layout, call = node.args, node.attrs, graph.call
    keys = graph.reshape(graph.arange(q.shape[1], "int64"), (1, 1, 1, q.shape[1]))
    queries = graph.permute(keys, (0, 1, 3, 2))
    distances, window = call(op.subtract, keys, queries), layout.window
    biases = [graph.cast(parts.pop(0), "float32") for _ in range(layout.biases)]
    bias, outside = *biases, *[graph.const(x, "float32") for x in (0, -math.inf)][len(biases) :]
    low = graph.const(-(2**62 if window.before is None else window.before), "int64")
    high = graph.const(2**62 if window.after is None else window.after, "int64")
    inside = call(op.equal, call(op.minimum, call(op.maximum, distances, low), high), distances)
    if layout.hides_queries:
        own = graph.permute(bias, (0, 1, 3, 2))
        is_seen = call(op.greater, own, graph.const(MASKED / 2, "float32"))
        inside = call(op.logical_and, inside, is_seen)
    total = call(op.where, inside, bias, outside)
    for kind in layout.lookups:
        table, columns = parts.pop(0), None if kind == "distance" else parts.pop(0)
        *heads, rows, width = table.shape
        middle = int((columns or table).expr.ty.shape[-1]) // 2
        places = call(op.add, distances, graph.const(middle, "int64"))
        if columns:
            places = graph.cast(call(op.take, columns, places, 0, "clip"), "int64")
        if rows != 1:
            starts = keys if kind == "key" else queries
            places = call(op.add, places, call(op.multiply, starts, graph.extent(width, "int64")))
        flat = graph.reshape(table, (*heads, rows * width))
        term = call(op.take, flat, graph.reshape(places, places.shape[2:]), 2, "clip")
        total = call(op.add, total, graph.cast(term, "float32"))
    scale = None if layout.scale is None else tirx.FloatImm("float64", layout.scale)
    return call(op.nn.attention, q, k, v, total, scale, layout.causal)

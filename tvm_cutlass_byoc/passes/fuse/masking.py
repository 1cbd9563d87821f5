"""A bias with a value for each query and key becomes the small things that it is made from.

    attention(q, k, v, where(abs(i - j) <= 64 and mask[j], table[bucket(j - i)], -inf))
    =>  masked_attention(q, k, v, where(mask, 0, -inf), table[bucket(distances)], window=(64, 64))

The kernel then skips the blocks of keys outside the window. workloads/mask.py defines each part.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm.relax import op

from ...graph import Graph, Node, ops, sizes
from ...graph.own_ops import MaskLayout
from ...patterns.attention import layout_of, require_attention_kernel
from ...workloads import Declined, Window
from ...workloads.mask import SWALLOWING
from ..simplify import masks
from ..simplify.broadcasts import compact
from ..simplify.order import TIDY
from .terms import Choice, Gather, TermReader

_HEADS_FIRST = (1, 0, 2, 3)


def shrink_masks(graph: Graph) -> None:
    replacements: dict[Node, Node] = {}
    readers = functools.cache(functools.partial(TermReader, graph))
    with graph.under_rules(TIDY):
        for node in graph.nodes():
            if node.op in ops.ATTENTIONS and _has_full_bias(graph, node):
                with graph.attempt("small mask", node):
                    require_attention_kernel(node)
                    if ops.window_of(node):
                        raise Declined("it has a window_size as well as a bias")
                    if node.args[0].shape[1] != node.args[1].shape[1]:
                        raise Declined("its queries and keys differ in number")
                    reader = readers(node.args[0].shape[1], node.dtype)
                    replacements[node] = _shrunk(graph, node, reader)
    graph.substitute(replacements)


def _has_full_bias(graph: Graph, attention: Node) -> bool:
    biases = (compact(graph, bias) for bias in attention.args[3:])
    return any(1 not in sizes.pad(bias.shape, 4)[2:] for bias in biases)


@dataclass(frozen=True)
class _Visibility:
    """A choice, by what its conditions depend on."""

    fill: float
    keys: Node | None  # The choice keeps these keys.
    distances: np.ndarray  # Whether it keeps each.
    hides_queries: bool
    per_key: list[Node]  # The terms that its fill replaces.


def _shrunk(graph: Graph, node: Node, reader: TermReader) -> Node:
    q, k, v, bias = node.args
    terms = reader.read(bias)
    parts = [_visibility(graph, reader, choice) for choice in terms.choices]
    window = _window(np.all([part.distances for part in parts], axis=0)) if parts else Window()
    biases = list(map(reader.with_four_axes, _biases(graph, terms.per_key, parts, bias.dtype)))
    args = [q, k, v, *(graph.broadcast(each, (*each.shape[:3], q.shape[1])) for each in biases)]
    lookups: list[str] = []
    if terms.by_distance:
        args.append(reader.with_four_axes(graph.combine(op.add, terms.by_distance)))
        lookups.append("distance")
    for gather in terms.gathers:
        args += [_table(graph, gather), gather.columns]
        lookups.append("key" if gather.by_key else "query")

    scale, causal = layout_of(node).scale, layout_of(node).causal
    if window.after == 0 and len(biases) < 2:
        causal, window = "TopLeft", Window(window.before)
    hides_queries = any(part.hides_queries for part in parts)
    layout = MaskLayout(scale, causal, window, hides_queries, len(biases), tuple(lookups))
    return graph.own_op("masked_attention", args, layout, node.expr.ty)


def _biases(graph: Graph, per_key: list[Node], parts: list[_Visibility], dtype: str) -> list[Node]:
    """What each key adds within the window, and then, if it is not -inf, outside it."""
    kept = [term for part in parts for term in part.per_key]
    dtype = "float32" if per_key or kept or len(parts) > 1 else dtype
    if any(part.hides_queries for part in parts) and len(parts) + len(per_key) + len(kept) > 1:
        raise Declined("a mask of the queries stands beside another")
    within = list(per_key)
    for part in parts:
        rest = graph.combine(op.add, [graph.const(0, dtype), *part.per_key])
        if part.keys:
            within.append(graph.call(op.where, part.keys, rest, graph.const(part.fill, dtype)))
        elif part.per_key:
            within.append(rest)
    if not within:
        return []  # A window holds the query's own key, which outweighs any fill.
    inside = graph.combine(op.add, within)
    windows = (part for part in parts if part.hides_queries or not part.distances.all())
    if all(window.fill == -math.inf for window in windows):
        return [inside]
    # A query that sees no key gives weight to those outside its window too.
    if len(parts) > 1 or (per_key and parts[0].fill > SWALLOWING):
        raise Declined("a window with a finite fill is added to another mask")
    return [inside, graph.combine(op.add, [*per_key, graph.const(parts[0].fill, dtype)])]


def _visibility(graph: Graph, reader: TermReader, choice: Choice) -> _Visibility:
    by_key = [each for each in choice.conditions if each.shape[2] == 1]
    by_query = [each for each in choice.conditions if each.shape[2] != 1 and each.shape[3] == 1]
    by_query = [graph.permute(each, ops.transposition(4)) for each in by_query]
    if by_query and _sources(by_query) != _sources(by_key):
        raise Declined("its queries and its keys have different masks")
    distances = np.ones(2 * reader.distances.reach + 1, bool)
    for condition in (each for each in choice.conditions if 1 not in each.shape[2:]):
        vector = compact(graph, reader.distances.vector(condition))
        if vector.op != "const" or len(sizes.squeezed(vector.shape)) > 1:
            raise Declined("its window is not the same constant for every head and sequence")
        distances &= vector.array.ravel()
    keys = graph.combine(op.logical_and, by_key) if by_key else None
    return _Visibility(choice.fill, keys, distances, bool(by_query), choice.per_key)


def _sources(conditions: Sequence[Node]) -> set[tuple[Node, sizes.Extents]]:
    """What tells conditions apart, in whichever order they were reshaped and cast."""
    return {(masks.before_truth(each), each.shape) for each in conditions}


def _window(sight: np.ndarray) -> Window:
    reach, (seen,) = sight.size // 2, np.nonzero(sight)
    if not sight[reach] or not sight[seen[0] : seen[-1]].all():
        raise Declined("the keys that a query sees are not one run round its own")
    sides = int(reach - seen[0]), int(seen[-1] - reach)
    return Window(*(None if side == reach else side for side in sides))


def _table(graph: Graph, gather: Gather) -> Node:
    """Where all sequences meet the same matrix, one product a head takes all their tokens."""
    table, (batch, heads, length, width) = gather.table, gather.table.shape
    is_shared = gather.product is not None and gather.product[1].shape[0] == 1
    if gather.product and is_shared and gather.product[0].shape[:2] == (batch, heads):
        rows, matrix = gather.product
        rows = graph.permute(rows, _HEADS_FIRST)
        rows = graph.reshape(rows, (heads, batch * length, rows.shape[3]))
        table = graph.call(op.matmul, rows, graph.reshape(matrix, matrix.shape[1:]))
    scaled = graph.cast(graph.times(graph.cast(table, "float32"), gather.factor), table.dtype)
    if table is gather.table:
        return scaled
    return graph.permute(graph.reshape(scaled, (heads, batch, length, width)), _HEADS_FIRST)

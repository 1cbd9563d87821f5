"""Pads odd widths to 16 bytes, which TMA and cp.async need of every row that they load.

    relu(x @ w1[k, 2730] + b) @ w2[2730, n]   =>   relu(x @ w1[k, 2736] + b) @ w2[2736, n]

A layer with weights writes the padded columns itself, and ops that keep columns apart carry them to
the next product, which gives them weights of zero. Each added column repeats the last real one, so
it is finite wherever that is, whatever the ops between. Any other operand is padded by a copy, if
the product is large enough to pay for that.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from tvm.relax import op

from ...graph import HALVES, Graph, Node, ops, sizes
from ..program import Program
from ..simplify.linear import is_dense, weight_rows
from ..simplify.windows import Convolution, padded
from .groups import with_wide_groups
from .stems import ALIGNED, is_stem, with_aligned_image

_REDUCTIONS = ("sum", "mean", "max", "min")
# An operand is copied if each of its values meets this many others, times its present alignment.
_FEWEST_USES = 64
_SHORTEST = 32  # A shorter sum takes as little time as the launch of a copy.


def align_widths(program: Program) -> None:
    for graph in program.graphs():
        if not graph.is_mutable:
            # A copy between two calls would keep the model's padded tokens from being dropped.
            _Aligner(graph, may_copy=not (program.packs or program.may_pack)).run()


class _Aligner:
    def __init__(self, graph: Graph, may_copy: bool) -> None:
        self._graph, self._may_copy = graph, may_copy
        self._chained: set[Node] = set()  # The nodes that get padded columns.
        self._wide: dict[Node, Node] = {}  # Each of those, padded.

    def run(self) -> None:
        nodes, able = self._graph.nodes(), set[Node]()
        for node in filter(_is_odd, nodes):
            carried = _carried(node)
            if _has_weights(node) or (carried and able.issuperset(carried)):
                able.add(node)
        for node in reversed(nodes):
            if node.op in _REDUCTIONS and node in able:  # It reads whole vectors of each row.
                self._chained.add(node)
            if node in self._chained:
                self._chained.update(_carried(node))
            if _has_weights(node) and node.args[0] in able:
                self._chained.add(node.args[0])
        self._graph.apply((), self._rebuild)

    def _rebuild(self, old: Node, args: list[Node]) -> Node:
        graph = self._graph
        node = graph.rebuild(old, args)
        if old.op == "nn.conv2d":
            result = self._convolution(old, node)
        elif _is_product(old):
            result = self._product(old, *args)
        else:
            result = self._carry(old, node) if old in self._chained else node
        if old not in self._chained:
            return graph.reshape(result, node.shape) if node.is_tensor else result
        self._wide[old] = result
        return graph.slice(result, result.rank - 1, 0, node.shape[-1])

    def _product(self, old: Node, a: Node, b: Node) -> Node:
        graph, wide = self._graph, self._wide.get(old.args[0])
        is_deepened = _is_odd(a) and ((wide and b.is_fixed) or self._pays_for_copies(old, wide))
        if not (is_deepened or old in self._chained):
            return graph.rebuild(old, [a, b])
        rows = (
            weight_rows(graph, b) if is_dense(old) else graph.permute(b, ops.transposition(b.rank))
        )
        if is_deepened:
            a, rows = wide or _with_zeros(graph, a), _with_zeros(graph, rows)
        if old in self._chained:
            rows = _with_repeats(graph, rows, 0)
        return graph.rebuild(old, [a, graph.permute(rows, ops.transposition(rows.rank))])

    def _pays_for_copies(self, product: Node, wide: Node | None) -> bool:
        (a, b), depth = product.args, sizes.parts(product.args[0].shape[-1])[0]
        # Each value of A meets the result's columns, and each value of B its rows.
        rows = sizes.product(product.shape[:-1]) if b.rank == 2 else product.shape[-2]
        copied = [product.shape[-1]] * (not (wide or a.is_fixed)) + [rows] * (not b.is_fixed)
        fewest = _FEWEST_USES * math.gcd(depth, ALIGNED)
        uses = (self._graph.upper_bound(count) or fewest for count in copied)
        return self._may_copy and depth >= _SHORTEST and all(count >= fewest for count in uses)

    def _convolution(self, old: Node, node: Node) -> Node:
        graph, wide = self._graph, self._wide.get(old.args[0])
        layer = Convolution.of(graph, node) if _is_channels_last(node) else None
        if layer is None or (ops.is_depthwise(node) and old not in self._chained):
            return node
        if ops.is_depthwise(node):
            image, filters = self._wide[old.args[0]], _with_repeats(graph, layer.filters, 0)
            return replace(layer, image=image, filters=filters, groups=_width(image)).build(graph)
        given, layer = layer, with_wide_groups(graph, layer)
        if layer.groups == 1 and wide:
            layer = replace(layer, image=wide, filters=_with_zeros(graph, layer.filters))
        if layer.groups == 1 and (layer.channels % ALIGNED or is_stem(graph, layer, node)):
            layer = with_aligned_image(graph, layer)
        if old in self._chained:
            layer = replace(layer, filters=_with_repeats(graph, layer.filters, 0))
        return node if layer is given else layer.build(graph)

    def _carry(self, old: Node, node: Node) -> Node:
        graph, wide = self._graph, self._wide
        if node.op == "reshape":
            x = wide[old.args[0]]
            return graph.reshape(x, (*node.shape[:-1], x.shape[-1]))
        pairs = zip(old.args, node.args, strict=True)
        return graph.rebuild(node, [_operand(graph, wide, *pair) for pair in pairs])


def _operand(graph: Graph, wide: Mapping[Node, Node], old: Node, new: Node) -> Node:
    if new.shape[-1:] in ((), (1,)):
        return new
    return wide.get(old) or _with_repeats(graph, new, new.rank - 1)


def _width(x: Node) -> int:
    return sizes.parts(x.shape[-1])[0]


def _is_odd(x: Node) -> bool:
    """A lone column stays as it is, since it broadcasts."""
    is_static = x.rank > 0 and isinstance(x.shape[-1], int)
    return is_static and _width(x) > 1 and _width(x) % ALIGNED > 0


def _is_product(node: Node) -> bool:
    is_narrow = node.op == "matmul" and all(x.dtype in HALVES and x.rank > 1 for x in node.args)
    return is_narrow and not node.is_fixed


def _is_channels_last(node: Node) -> bool:
    is_narrow = node.op == "nn.conv2d" and all(x.dtype in HALVES for x in node.args)
    is_last = is_narrow and node.attrs.data_layout == node.attrs.out_layout == "NHWC"
    return is_last and not node.is_fixed


def _has_weights(node: Node) -> bool:
    """Whether this is a product that can read and write more columns at no cost."""
    if _is_product(node):
        return is_dense(node) and node.args[1].is_fixed
    return _has_filters(node) and node.attrs.groups == 1


def _has_filters(node: Node) -> bool:
    if not (_is_channels_last(node) and node.attrs.kernel_layout in ("OHWI", "HWOI")):
        return False
    filters = node.args[1]
    return filters.is_fixed and 0 not in filters.shape and min(map(int, node.attrs.padding)) >= 0


def _carried(node: Node) -> list[Node]:
    """The operands whose columns become those of `node`, each by itself. Weights do not count."""
    if node.op in ops.ELEMENTWISE:
        return [x for x in node.args if x.shape[-1:] == node.shape[-1:] and not x.is_fixed]
    if node.op in _REDUCTIONS:
        x = node.args[0]
        keeps = x.rank - 1 not in [int(axis) % x.rank for axis in node.attrs.axis or range(x.rank)]
    elif node.op in ops.POOLS:
        keeps = node.attrs.layout == node.attrs.out_layout == "NHWC"
    elif node.op == "permute_dims":
        keeps = ops.axes_of(node)[-1] == node.rank - 1
    else:
        keeps = node.op == "reshape" or (_has_filters(node) and ops.is_depthwise(node))
    return [node.args[0]] if keeps and node.args[0].shape[-1:] == node.shape[-1:] else []


def _with_zeros(graph: Graph, x: Node) -> Node:
    """A concatenation takes the zeros as one more part, and so needs no second copy."""
    extra, last = -_width(x) % ALIGNED, x.rank - 1
    if x.op == "concat" and x.args[0].op == "tuple" and x.attrs.axis in (-1, last):
        zeros = graph.full(0, (*x.shape[:-1], extra), x.dtype)
        return graph.call(op.concat, [*x.args[0].args, zeros], axis=last)
    return padded(graph, x, {last: (0, extra)})


def _with_repeats(graph: Graph, x: Node, axis: int) -> Node:
    count = sizes.parts(x.shape[axis])[0]
    indices = np.arange(count + -count % ALIGNED).clip(max=count - 1)
    return graph.call(op.take, x, graph.const(indices, "int64"), axis, "clip")

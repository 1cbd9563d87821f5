"""Pads odd widths to 16 bytes, which TMA and cp.async need of every row that they load.

    relu(x @ w1[k, 2730] + b) @ w2[2730, n]   =>   relu(x @ w1[k, 2736] + b) @ w2[2736, n]

A layer with weights writes the padded columns itself, and ops that keep columns apart carry them to
the next product, which gives them weights of zero. Each added column repeats the last real one, so
it is finite wherever that is, whatever the ops between. Any other operand is padded by a copy, if
the product is large enough to pay for that.

On Hopper, a convolution's channels are padded to whole steps of its main loop in the same way. TMA
takes several times as long over a row that it must fill up with zeros, and each tap would have one.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
from tvm.relax import op

from ...graph import HALVES, Graph, Node, ops, sizes
from ..program import Program
from ..simplify.linear import is_dense, weight_rows
from ..simplify.windows import Convolution, padded
from .groups import with_wide_groups
from .stems import ALIGNED, STEP, is_large, is_stem, with_aligned_image

# An operand is copied if each of its values meets this many others, times its present alignment.
_FEWEST_USES = 64
# A product with a shorter sum and fewer terms takes as little time as the launch of a copy.
_LONG_SUM, _MANY_TERMS = 128, 1 << 25
_FEWEST_READS = 7  # An image is copied to whole steps if this many taps read each pixel.


def align_widths(program: Program) -> None:
    has_tma = program.options.gpu.has_wgmma
    # A copy between two calls would keep the model's padded tokens from being dropped.
    may_copy = not (program.packs or program.may_pack)
    for graph in program.graphs():
        if not graph.is_mutable:
            if has_tma:
                _StepPadding(graph).run()
            _VectorPadding(graph, may_copy, has_tma).run()


class _Padding(ABC):
    """Finds the chains from a layer that can write padded columns to one that wants them."""

    multiple: int

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._chained: set[Node] = set()  # The nodes that get padded columns.
        self._wide: dict[Node, Node] = {}  # Each of those, padded.

    @abstractmethod
    def _is_wanted_by(self, node: Node) -> bool:
        """Whether `node` gains by reading a padded first operand."""

    @abstractmethod
    def _convolution(self, old: Node, layer: Convolution) -> Convolution:
        """The layer on its padded image, if it is to have one."""

    def _deepened(self, old: Node, a: Node) -> Node | None:
        """A matmul's padded first operand, if it is to have one."""
        return None

    def run(self) -> None:
        nodes, able = self._graph.nodes(), set[Node]()
        for node in filter(self._is_odd, nodes):
            carried = _carried(node)
            if _has_weights(node) or (carried and able.issuperset(carried)):
                able.add(node)
        for node in reversed(nodes):
            if node.args and node.args[0] in able and self._is_wanted_by(node):
                self._chained.add(node if _carried(node) else node.args[0])
            if node in self._chained:
                self._chained.update(_carried(node))
        self._graph.apply((), self._rebuild)

    def _rebuild(self, old: Node, args: list[Node]) -> Node:
        graph, is_chained = self._graph, old in self._chained
        result = node = graph.rebuild(old, args)
        if _is_channels_last(old) and (given := Convolution.of(graph, node)):
            layer = self._slide(old, given)
            result = node if layer is given else layer.build(graph)
        elif _is_product(old):
            result = self._multiply(old, node)
        elif is_chained:
            result = self._carry(old, node)
        if not is_chained:
            return graph.reshape(result, node.shape) if node.is_tensor else result
        self._wide[old] = result
        return graph.slice(result, result.rank - 1, 0, node.shape[-1])

    def _multiply(self, old: Node, node: Node) -> Node:
        graph, (a, b) = self._graph, node.args
        deep, swap = self._deepened(old, a), ops.transposition(b.rank)
        if not (deep or old in self._chained):
            return node
        rows = weight_rows(graph, b) if is_dense(old) else graph.permute(b, swap)
        rows = self._with_zeros(rows) if deep else rows
        rows = self._with_repeats(rows, 0) if old in self._chained else rows
        return graph.rebuild(old, [deep or a, graph.permute(rows, swap)])

    def _slide(self, old: Node, layer: Convolution) -> Convolution:
        if not ops.is_depthwise(old):
            layer = self._convolution(old, layer)
        elif old in self._chained:
            image = self._wide[old.args[0]]
            layer = replace(layer, image=image, groups=_width(image))
        if old in self._chained:
            layer = replace(layer, filters=self._with_repeats(layer.filters, 0))
        return layer

    def _carry(self, old: Node, node: Node) -> Node:
        def operand(old: Node, new: Node) -> Node:
            if new.shape[-1:] in ((), (1,)):
                return new
            return self._wide.get(old) or self._with_repeats(new, new.rank - 1)

        if node.op == "reshape":
            x = self._wide[old.args[0]]
            return self._graph.reshape(x, (*node.shape[:-1], x.shape[-1]))
        return self._graph.rebuild(node, list(map(operand, old.args, node.args)))

    def _is_odd(self, x: Node) -> bool:
        """A lone column stays as it is, since it broadcasts."""
        is_static = x.rank > 0 and isinstance(x.shape[-1], int)
        return is_static and _width(x) > 1 and _width(x) % self.multiple > 0

    def _with_zeros(self, x: Node) -> Node:
        return padded(self._graph, x, {x.rank - 1: (0, -_width(x) % self.multiple)})

    def _with_repeats(self, x: Node, axis: int) -> Node:
        count = sizes.parts(x.shape[axis])[0]
        indices = np.arange(count + -count % self.multiple).clip(max=count - 1)
        return self._graph.call(op.take, x, self._graph.const(indices, "int64"), axis, "clip")


class _StepPadding(_Padding):
    multiple = STEP

    def _is_wanted_by(self, node: Node) -> bool:
        layer = Convolution.of(self._graph, node) if _is_channels_last(node) else None
        if layer is None or layer.groups > 1 or not is_large(self._graph, node):
            return False
        return 2 * layer.channels >= STEP and any(window.size > 1 for window in layer.windows)

    def _convolution(self, old: Node, layer: Convolution) -> Convolution:
        image = self._wide.get(old.args[0])
        reads = math.prod(window.size / window.stride for window in layer.windows)
        if layer.groups > 1 or not (image or (self._is_wanted_by(old) and reads >= _FEWEST_READS)):
            return layer
        image = image or self._with_zeros(layer.image)
        return replace(layer, image=image, filters=self._with_zeros(layer.filters))


class _VectorPadding(_Padding):
    multiple = ALIGNED

    def __init__(self, graph: Graph, may_copy: bool, has_tma: bool) -> None:
        super().__init__(graph)
        self._may_copy, self._has_tma = may_copy, has_tma

    def _is_wanted_by(self, node: Node) -> bool:
        """A reduction down the columns reads whole vectors of each row too."""
        return _has_weights(node) or (node.op in ops.PLAIN_REDUCTIONS and bool(_carried(node)))

    def _convolution(self, old: Node, layer: Convolution) -> Convolution:
        graph, layer = self._graph, with_wide_groups(self._graph, layer)
        if layer.groups == 1 and (image := self._wide.get(old.args[0])):
            layer = replace(layer, image=image, filters=self._with_zeros(layer.filters))
        if layer.groups == 1 and (layer.channels % ALIGNED or is_stem(graph, layer, old)):
            return with_aligned_image(graph, layer, fills_steps=self._has_tma)
        return layer

    def _deepened(self, old: Node, a: Node) -> Node | None:
        wide = self._wide.get(old.args[0])
        if self._is_odd(a) and ((wide and old.args[1].is_fixed) or self._pays(old, wide)):
            return wide or self._with_zeros(a)
        return None

    def _pays(self, product: Node, wide: Node | None) -> bool:
        (a, b), depth = product.args, _width(product.args[0])
        # Each value of A meets the result's columns, and each value of B its rows.
        rows = sizes.product(product.shape[:-1]) if b.rank == 2 else product.shape[-2]
        copied = [product.shape[-1]] * (not (wide or a.is_fixed)) + [rows] * (not b.is_fixed)
        fewest = _FEWEST_USES * math.gcd(depth, ALIGNED)
        uses = (self._graph.upper_bound(count) or fewest for count in copied)
        terms = self._graph.upper_bound(sizes.product(product.shape) * depth) or _MANY_TERMS
        is_slow = depth >= _LONG_SUM or terms >= _MANY_TERMS
        return self._may_copy and is_slow and all(count >= fewest for count in uses)


def _width(x: Node) -> int:
    return sizes.parts(x.shape[-1])[0]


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
    if node.op in ops.PLAIN_REDUCTIONS:
        x = node.args[0]
        keeps = x.rank - 1 not in [int(axis) % x.rank for axis in node.attrs.axis or range(x.rank)]
    elif node.op in ops.POOLS:
        keeps = node.attrs.layout == node.attrs.out_layout == "NHWC"
    elif node.op == "permute_dims":
        keeps = ops.axes_of(node)[-1] == node.rank - 1
    else:
        keeps = node.op == "reshape" or (_has_filters(node) and ops.is_depthwise(node))
    return [node.args[0]] if keeps and node.args[0].shape[-1:] == node.shape[-1:] else []

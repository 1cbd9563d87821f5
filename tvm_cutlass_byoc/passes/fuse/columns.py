"""Reads views of a dense layer's result as a choice of its columns, which its weight can make."""

from dataclasses import dataclass

import numpy as np

from ...graph import Graph, Node
from ...patterns.operands import Operands, is_free_cast, is_view
from ...workloads import Declined, Size, View
from ...workloads.sizes import product
from .merging import Projection


@dataclass(frozen=True)
class Columns:
    layer: Projection
    indices: np.ndarray

    @classmethod
    def of(cls, node: Node, token_axes: int) -> "Columns":
        """The first axes of `node` must run over the layer's rows, and the rest within one."""
        layer = Projection.ending_in(base := under_views(node))
        if layer is None or not layer.is_fixed:
            raise Declined("it does not come straight from a dense layer with weights")
        return cls(layer, columns_read(base, node, token_axes, layer.width))

    def as_layer(self, graph: Graph) -> Node:
        """A dense layer that gives only these columns."""
        layer, indices = self.layer, graph.const(self.indices, "int64")
        if np.array_equal(self.indices, np.arange(layer.width)):
            return layer.result
        weight = graph.permute(graph.take_rows(layer.weight_rows(graph), indices), (1, 0))
        bias = layer.bias and graph.take_rows(layer.bias_vector(graph), indices)
        return layer.with_weights(graph, weight, bias)


def under_views(node: Node) -> Node:
    while is_view(node) or is_free_cast(node):
        node = node.args[0]
    return node


def columns_read(base: Node, node: Node, token_axes: int, width: int) -> np.ndarray:
    """Which elements of each row of `base`, of this width, are a row of its view `node`."""
    operands = Operands([base], [node])
    view = operands.view(node)
    tokens, inner = view.shape[:token_axes], view.shape[token_axes:]
    rows, steps = View.whole(0, base.dtype, (*tokens, Size(width))), view.strides[token_axes:]
    is_static = not any(size.symbols for size in (view.offset, *inner, *steps))
    has_rows = product(rows.shape) == product(operands.shape(base))
    if is_static and has_rows and view.strides[:token_axes] == rows.strides[:-1]:
        places = np.indices([size.coefficient for size in inner], sparse=True)
        terms = (step.coefficient * place for step, place in zip(steps, places, strict=True))
        indices = np.ravel(sum(terms, view.offset.coefficient))
        if indices.size and indices.max() < width:
            return indices
    raise Declined("its views mix the dense layer's rows with its columns")

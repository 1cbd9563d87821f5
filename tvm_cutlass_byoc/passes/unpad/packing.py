"""Moves the tokens of each sequence to the first rows of a tensor, and back. TVM runs these ops.

A sequence's span runs from its first needed token to its last. Holes within it are moved too, and
stay masked, so the distances that windows and relative biases measure do not change. Every index is
a small reduction, so nothing waits for the host, and no scan is needed. TVM fuses neither a gather
nor a value with two readers, so there are few of those.
"""

import numpy as np
from tvm.relax import op

from ...graph import Graph, Node, sizes
from ...workloads.mask import MASKED


def kept_tokens(graph: Graph, bias: Node) -> Node:
    """As [batch, length]. `bias` is added to attention's scores, and has axes from those two."""
    flat = graph.cast(graph.reshape(bias, (bias.shape[0], bias.shape[-1])), "float32")
    return graph.call(op.greater, flat, graph.const(MASKED, "float32"))


def zeroed(graph: Graph, tensor: Node, places: Node | None) -> Node:
    return graph.call(op.where, places, graph.const(0, tensor.dtype), tensor) if places else tensor


class Packing:
    def __init__(self, graph: Graph, bias: Node, computed: Node, most_sequences: int) -> None:
        """`computed` says which tokens are needed. As keys, they stay masked by `bias`."""
        self._graph, self._keeps, call = graph, computed, graph.call
        batch, length = computed.shape
        self._tokens = batch * length
        tokens, zero = graph.arange(self._tokens, "int32"), graph.const(0, "int32")
        places = graph.reshape(tokens, computed.shape)
        past_all = graph.extent(self._tokens, "int32")

        # The first and the last token of each span, counted through the whole batch.
        firsts = call(op.min, call(op.where, computed, places, past_all), -1)
        lasts = call(op.max, call(op.where, computed, places, graph.const(-1, "int32")), -1)
        spans = call(op.add, call(op.subtract, lasts, firsts), graph.const(1, "int32"))
        # The number of packed tokens, then the row at which each sequence starts.
        counted = graph.const(np.array([most_sequences, *range(most_sequences + 1)]), "int32")
        before = call(op.less, graph.arange(batch, "int32"), self._column(counted))
        self.table = call(op.sum, call(op.where, before, call(op.maximum, spans, zero), zero), -1)

        # A token's row falls by the same amount all along its sequence.
        starts = graph.slice(self.table, 0, 1, sizes.from_expr(sizes.to_expr(batch) + 1))
        falls = call(op.subtract, firsts, graph.reshape(starts, (batch,)))
        self._rows = graph.reshape(call(op.subtract, places, self._column(falls)), (self._tokens,))
        sources = call(op.add, self._column(tokens), falls)
        bounds = call(op.less_equal, firsts, sources), call(op.less_equal, sources, lasts)
        is_inside = graph.combine(op.logical_and, bounds)
        self._origins = call(op.max, call(op.where, is_inside, sources, zero), -1)
        spanned = call(op.add, self._column(firsts), graph.arange(length, "int32"))
        self.bias = graph.reshape(graph.take_rows(call(op.flatten, bias), spanned), bias.shape)

    def pack(self, tensor: Node) -> Node:
        """The rows past the kept tokens hold other tokens, which nothing reads."""
        rows = self._graph.take_rows(self._by_token(tensor), self._origins)
        return self._graph.reshape(rows, tensor.shape)

    def unpack(self, tensor: Node) -> Node:
        graph = self._graph
        rows = graph.take_rows(self._by_token(tensor), self._rows)
        keeps = graph.reshape(self._keeps, (self._tokens, 1))
        kept = graph.call(op.where, keeps, rows, graph.const(0, tensor.dtype))
        return graph.reshape(kept, tensor.shape)

    def _by_token(self, tensor: Node) -> Node:
        width = sizes.quotient(sizes.product(tensor.shape), self._tokens)
        assert width is not None
        return self._graph.reshape(tensor, (self._tokens, width))

    def _column(self, vector: Node) -> Node:
        return self._graph.reshape(vector, (*vector.shape, 1))

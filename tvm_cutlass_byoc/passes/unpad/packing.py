"""Moves the tokens of each sequence to the first rows of a tensor, and back. TVM runs these ops.

A sequence's span runs from its first needed token to its last. Holes within it are moved too, and
stay masked, so the distances that windows and relative biases measure do not change. Every index is
a small reduction, so nothing waits for the host, and no scan is needed.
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
        sequences, positions, tokens = (
            graph.arange(n, "int32") for n in (batch, length, self._tokens)
        )
        zero, one = (graph.const(n, "int32") for n in (0, 1))
        stride = graph.extent(length, "int32")

        firsts = call(op.min, call(op.where, self._keeps, positions, stride), -1)
        ends = call(op.max, call(op.where, self._keeps, call(op.add, positions, one), zero), -1)
        spans = call(op.maximum, call(op.subtract, ends, firsts), zero)
        # The number of packed tokens, then the row at which each sequence starts.
        counted = graph.const(np.array([most_sequences, *range(most_sequences + 1)]), "int32")
        before = call(op.less, sequences, self._column(counted))
        self.table = call(op.sum, call(op.where, before, spans, zero), -1)
        starts = graph.take_rows(self.table, call(op.add, sequences, one))

        # What a token's row gains as it is packed is the same all along its sequence.
        origins = call(op.add, call(op.multiply, sequences, stride), firsts)
        moves = call(op.subtract, starts, origins)
        rows = call(op.add, graph.reshape(tokens, (batch, length)), self._column(moves))
        self._rows = graph.reshape(rows, (self._tokens,))
        has_begun = graph.cast(call(op.less_equal, starts, self._column(tokens)), "int32")
        owners = call(op.subtract, call(op.sum, has_begun, -1), one)
        self._origins = call(op.subtract, tokens, graph.take_rows(moves, owners))
        spanned = call(op.add, self._column(origins), positions)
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

"""Moves the tokens of each sequence to the first rows of a tensor, and back."""

from tvm import relax
from tvm.relax import op

from ...graph import Graph, Node, sizes
from ...patterns.partitioner import offload_whole
from ...workloads.mask import MASKED


def hidden_tokens(graph: Graph, bias: Node) -> Node:
    """As [batch, length]. `bias` is added to attention's scores, and has axes from those two."""
    flat = graph.cast(graph.reshape(bias, (bias.shape[0], bias.shape[-1])), "float32")
    return graph.call(op.less_equal, flat, graph.const(MASKED, "float32"))


def zeroed(graph: Graph, tensor: Node, places: Node | None) -> Node:
    return graph.call(op.where, places, graph.const(0, tensor.dtype), tensor) if places else tensor


class Packing:
    def __init__(
        self, graph: Graph, bias: Node, needs_all: Node | None, most_sequences: int
    ) -> None:
        """The arguments are those of the workload `TokenPacking`."""
        self._graph, self._tokens = graph, sizes.product(bias.shape)
        flat = graph.reshape(bias, (bias.shape[0], bias.shape[-1]))
        tokens = [sizes.to_expr(self._tokens)]
        types = [relax.TensorType([2 * most_sequences + 2], "int32")]
        types += [relax.TensorType(tokens, dtype) for dtype in ("int32", "int32", "bool")]
        operands = [flat, needs_all] if needs_all else [flat]
        node = graph.own_op("packing", operands, None, relax.TupleType([*types, bias.expr.ty]))
        self.table, self._rows, self._origins, self._keeps, self.bias = offload_whole(graph, node)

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

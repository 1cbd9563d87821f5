"""A factor for each sample and channel, as squeeze-and-excite has, scales the next layer's weights.

    (x[b, pixels, k] * gate[b, 1, k]) @ w[k, n]   =>   x @ (gate * w)[b, k, n]

Where the pixels far outnumber the layer's columns, that saves a pass over the image.
"""

from tvm.relax import op

from ...graph import HALVES, Graph, Node, ops, rule, sizes
from ..simplify.linear import is_dense, weight_rows

_FEWEST_ROWS = 128  # Each sample then has its own tiles, which fewer rows would leave half empty.


def scale_weights_by_gates(graph: Graph) -> None:
    graph.apply((_scale_weights,))


@rule("matmul")
def _scale_weights(graph: Graph, node: Node) -> Node | None:
    product, weight = node.args
    if not is_dense(node) or product.op != "multiply" or graph.is_shared(product):
        return None
    rows, columns = graph.lower_bound(sizes.product(node.shape[1:-1])), node.shape[-1]
    if not isinstance(columns, int) or rows < max(2 * columns, _FEWEST_ROWS):
        return None
    for x, gate in ops.either_order(product):
        by_sample = (x.shape[0], *[1] * (x.rank - 2), x.shape[-1]) if x.rank else None
        is_gate = x.shape == product.shape and gate.shape == by_sample and _is_bounded(gate)
        if is_gate and gate.dtype == weight.dtype and weight.dtype in HALVES:
            scaled = graph.call(op.multiply, gate, weight_rows(graph, weight))
            return graph.rebuild(node, [x, graph.permute(scaled, ops.transposition(x.rank))])
    return None


def _is_bounded(gate: Node) -> bool:
    """A factor of any size might overflow with the weights, where it did not with the image."""
    gate = ops.under(gate, "astype", *ops.VIEWS)
    if gate.op == "clip":
        return all(x.number is not None and abs(x.number) <= 1 for x in gate.args[1:])
    return gate.op == "sigmoid"

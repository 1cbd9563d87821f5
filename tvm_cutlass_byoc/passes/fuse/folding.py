"""Folds a norm into the dense layers that read it, which saves its kernel.

    y = layer_norm(x, gain, shift)        scale, mean = moments(x)
    z = y @ w + bias                =>    z = (x @ centred(gain * w)) * scale + (shift @ w + bias)
    out = dense(f(z)) + y                 out = dense(f(z)) + (x - mean) * scale * gain + shift

Each column of the new matrix sums to zero, so the product does not see a row's mean. An RMSNorm has
no mean, and needs no centring. The matrix is computed once, at load. The first GEMM on `x` finds
the moments, and any other reads them.
"""

from collections.abc import Mapping, Sequence, Set

import numpy as np
from tvm import relax
from tvm.relax import op

from ...graph import HALVES, Graph, Node, Users, ops
from ...patterns.regions import fused_into
from ...workloads import Declined
from ...workloads.elementwise import OPS
from ..simplify.linear import is_dense, weight_rows
from ..simplify.norms import is_all

_WIDE = "float32"
# After each step of rounding a centred row, one in this many of its weights is still unrounded.
_UNROUNDED = (4, 16, 64)


def fold_norms(graph: Graph) -> None:
    users, anchors, chains = graph.users(), fused_into(graph), []
    in_dense_layers = {node for node, anchor in anchors.items() if is_dense(anchor)}
    for norm in (node for node in graph.nodes() if node.op in ops.NORMS and not node.is_fixed):
        with graph.attempt("fold norm", norm):
            chains += [_layer_from(x, users) for x in _readers(norm, users, in_dense_layers)]
    layers = {chain[-1]: chain for chain in chains}
    norms = {chain[0].args[0] for chain in layers.values()}
    new: dict[Node, Node] = {}

    def rebuild(node: Node, args: list[Node]) -> Node:
        if node in norms:
            new[node] = _normalized(graph, node, args)
        else:
            new[node] = graph.rebuild(node, args)
        if node in layers:
            new[node] = _folded(graph, layers[node], new)
        return new[node]

    graph.apply((), rebuild)


def _readers(norm: Node, users: Users, in_dense_layers: Set[Node]) -> list[Node]:
    """The matmuls that `norm` can be folded into."""
    if norm.op == "nn.layer_norm" and not (norm.attrs.center and norm.attrs.scale):
        raise Declined("it has center or scale switched off")
    if norm.dtype not in HALVES:
        raise Declined("only a 16-bit norm folds")
    if not (ops.is_last_axis(norm.attrs.axes, norm.rank) and isinstance(norm.shape[-1], int)):
        raise Declined("it is not over a last axis of static width")
    if not all(arg.is_fixed for arg in norm.args[1:]):
        raise Declined("its gain or its shift is no weight")
    matmuls = [user for user in users[norm] if is_dense(user) and user.args[1].is_fixed]
    if not matmuls or any(matmul.args[1].dtype != norm.dtype for matmul in matmuls):
        raise Declined("it is not read by a dense layer with a weight of its type")
    # A second reader would leave the norm's values to a kernel of TVM's own.
    others = [x for x in users[norm] if x not in matmuls]
    if len(others) > 1 or not all(x.op == "add" and x in in_dense_layers for x in others):
        raise Declined("it has another reader than dense layers and a residual sum")
    # Its own kernel could compute rows that nothing else needs, such as a sum of embeddings.
    rows = norm.args[0]
    if rows not in in_dense_layers and len(users[rows]) == 1:
        raise Declined("its rows do not come from a dense layer, and nothing else needs them")
    return matmuls


def _layer_from(matmul: Node, users: Users) -> list[Node]:
    """The matmul, and any bias and activation after it."""
    chain = [matmul]
    for is_next in (
        lambda n: n.op == "add" and n.args[1].is_fixed and n.args[1].shape == chain[0].shape[-1:],
        lambda n: n.op in OPS and len(n.args) == 1 and n.is_float,
    ):
        if len(users[chain[-1]]) == 1 and is_next(user := users[chain[-1]][0]):
            chain.append(user)
    return chain


def _moments(graph: Graph, norm: Node, x: Node) -> tuple[Node, Node]:
    """The scale and the mean of each row of `x`."""
    column = relax.TensorType([*x.expr.ty.shape.values[:-1], 1], _WIDE)
    attrs = norm.attrs.epsilon, norm.op == "nn.layer_norm"
    both = graph.own_op("moments", [x], attrs, relax.TupleType([column, column]))
    return graph.item(both, 0), graph.item(both, 1)


def _normalized(graph: Graph, norm: Node, args: Sequence[Node]) -> Node:
    x, gain, *shift = args
    (scale, mean), wide = _moments(graph, norm, x), graph.cast(x, _WIDE)
    centred = graph.call(op.subtract, wide, mean) if shift else wide
    normalized = graph.cast(graph.call(op.multiply, centred, scale), x.dtype)
    result = graph.call(op.multiply, normalized, gain)
    return graph.call(op.add, result, *shift) if shift else result


def _folded(graph: Graph, chain: Sequence[Node], new: Mapping[Node, Node]) -> Node:
    """The weights are worked on as [N, K], which is how they are stored."""
    (matmul, *rest), call = chain, graph.call
    norm = matmul.args[0]
    x, gain, *shift = (new[arg] for arg in norm.args)
    rows = graph.cast(weight_rows(graph, new[matmul.args[1]]), _WIDE)
    matrix = call(op.multiply, rows, graph.cast(gain, _WIDE))
    biases = []
    if shift:
        centred = call(op.subtract, matrix, call(op.mean, matrix, -1, keepdims=True))
        matrix = _round_to_zero_sum(graph, centred, x.dtype)
        if not is_all(shift[0], 0):
            biases.append(call(op.sum, call(op.multiply, rows, graph.cast(shift[0], _WIDE)), -1))
    if rest and rest[0].op == "add":
        biases.append(graph.cast(new[rest.pop(0).args[1]], _WIDE))

    weight = graph.permute(graph.cast(matrix, x.dtype), (1, 0))
    product = call(op.matmul, x, weight, out_dtype=_WIDE)
    result = call(op.multiply, product, _moments(graph, norm, x)[0])
    if biases:
        result = call(op.add, result, graph.combine(op.add, biases))
    for activation in rest:
        result = graph.rebuild(activation, [result])
    return graph.cast(result, matmul.dtype)


def _round_to_zero_sum(graph: Graph, rows: Node, dtype: str) -> Node:
    """Rounds rows that sum to zero so that they still do. Any other sum would let the mean through.

    Ever fewer weights stay unrounded, and take up the error of the others. The last is the
    smallest of its row, whose own rounding is the finest.
    """
    call, columns = graph.call, graph.const(np.arange(int(rows.expr.ty.shape[-1])), "int64")
    is_smallest = call(op.equal, columns, call(op.argmin, call(op.abs, rows), -1, keepdims=True))
    for step in (*_UNROUNDED, None):
        is_open = is_smallest
        if step:
            is_open = call(op.logical_or, is_open, graph.const(columns.array % step == 0, "bool"))
        rows = call(op.where, is_open, rows, graph.cast(graph.cast(rows, dtype), _WIDE))
        shares = graph.cast(is_open, _WIDE)
        error, count = (call(op.sum, each, -1, keepdims=True) for each in (rows, shares))
        rows = call(op.subtract, rows, call(op.multiply, shares, call(op.divide, error, count)))
    return graph.cast(rows, dtype)

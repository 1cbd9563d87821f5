"""Dense layers whose weights are small integers times scales, which a kernel decodes as it goes.

    x @ (half(values) * scales)        ->   half(quantized_matmul(x, values) * float(scales))
    x @ reshape(groups * scales)       ->   quantized_matmul(x, values, scales)

The values may be spelt in any way. What they can hold says whether they take 8 bits or 4.
workloads/quantized.py gives their layout.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax
from tvm.relax import op

from ...graph import BYTES, HALVES, Extent, Extents, Graph, Node, ops, rule, sizes
from ...graph.own_ops import NIBBLE_SHIFTS
from ...workloads import Declined
from ...workloads.elementwise import OPS
from ...workloads.quantized import GROUP_MULTIPLE
from ..simplify import casts, views
from ..simplify.linear import is_dense
from ..simplify.order import TIDY

_MOVES = (*ops.VIEWS, "broadcast_to", "strided_slice", "tuple", "concat", "stack")
_MOST_STEPS, _MOST_VALUES = 16, 1 << 16
_UNSCALED = "they have no scale for each column, or for each group of its rows"


def find_quantized_layers(graph: Graph) -> None:
    if any(node.dtype in BYTES for node in graph.nodes()):
        graph.apply((*TIDY, _read_layer))


@rule("matmul")
def _read_layer(graph: Graph, node: Node) -> Node | None:
    with graph.attempt("packed weights", node):
        return _quantized(graph, node) if is_dense(node) else None
    return None


@dataclass(frozen=True)
class _Factors:
    values: Node  # [K, N] integers.
    scales: Node | None  # [groups, N]
    bits: int


def _quantized(graph: Graph, matmul: Node) -> Node | None:
    x, weight = matmul.args
    is_static = all(isinstance(size, int) and size for size in weight.shape)
    if not (x.is_float and is_static and (found := _factors(graph, weight))):
        return None
    if x.dtype not in HALVES or weight.dtype != x.dtype:
        raise Declined("only 16-bit activations multiply packed weights")
    k, n = map(int, weight.expr.ty.shape)
    bits, scales = 8 if n % 2 else found.bits, found.scales
    args = [x, _packed(graph, found.values, n) if bits == 4 else graph.cast(found.values, "int8")]
    if scales and (groups := int(scales.expr.ty.shape[0])) > 1:
        if scales.dtype != x.dtype or k % (GROUP_MULTIPLE * groups):
            raise Declined(
                f"a group needs a {x.dtype} scale, and a multiple of {GROUP_MULTIPLE} rows"
            )
        args, scales = [*args, scales], None
    ty = relax.TensorType(matmul.expr.ty.shape, "float32" if scales else matmul.dtype)
    result = graph.own_op("quantized_matmul", args, bits, ty)
    if scales:
        result = graph.call(op.multiply, result, graph.cast(graph.reshape(scales, (n,)), "float32"))
    return graph.cast(result, matmul.dtype)


def _factors(graph: Graph, weight: Node) -> _Factors | None:
    chain, viewed = views.chain_of(weight)
    source, is_transposed = ops.uncast(viewed), ops.is_permute(weight, (1, 0))
    steps = [view.op for view in chain[: len(chain) - is_transposed]]
    if source.op == "concat" and not steps and source.attrs.axis % 2 != is_transposed:
        parts = (views.replay(graph, chain, part) for part in source.args[0].args)
        return _side_by_side(graph, [_factors(graph, part) for part in parts])
    pairs = ops.either_order(source) if source.op == "multiply" else ()
    for values, scales in (*pairs, (source, None)):
        if values.shape == source.shape and (possible := _integers_in(values)) is not None:
            if not -128 <= possible.min() <= possible.max() <= 127:
                raise Declined("less their zero points, they may not fit 8 signed bits")
            if scales and (source.rank, steps) not in ((2, []), (3, ["reshape"])):
                raise Declined(_UNSCALED)
            return _Factors(
                views.replay(graph, chain, _before_cast(graph, values)),
                scales and _by_group(graph, scales, source.shape, weight.shape[1], is_transposed),
                4 if -8 <= possible.min() <= possible.max() <= 7 else 8,
            )
    return None


def _side_by_side(graph: Graph, layers: Sequence[_Factors | None]) -> _Factors | None:
    """The factors of layers that were merged."""
    if not (parts := [each for each in layers if each]):
        return None
    kinds = {each.scales and (each.scales.shape[0], each.scales.dtype) for each in parts}
    if len(parts) < len(layers) or len(kinds) > 1:
        raise Declined("layers that share their input are not quantized alike")
    values = graph.call(op.concat, [graph.cast(each.values, "int8") for each in parts], 1)
    scales = graph.call(op.concat, [each.scales for each in parts], 1) if parts[0].scales else None
    return _Factors(values, scales, max(each.bits for each in parts))


def _by_group(graph: Graph, scales: Node, frame: Extents, n: Extent, is_transposed: bool) -> Node:
    """They are broadcast to `frame`: [K, N] or [groups, rows, N], or one of those with N first."""
    own = sizes.pad(scales.shape, len(frame))
    if is_transposed:
        own, frame = (*own[1:], own[0]), (*frame[1:], frame[0])
    *groups, rows, columns = own
    if rows != 1 or frame[-1] != n:
        raise Declined(_UNSCALED)
    shape = (sizes.product(groups), columns)
    scales = graph.reshape(_before_cast(graph, scales), shape[::-1] if is_transposed else shape)
    scales = graph.permute(scales, (1, 0)) if is_transposed else scales
    return graph.broadcast(scales, (shape[0], n))


def _before_cast(graph: Graph, node: Node) -> Node:
    """Without a cast to floats that changes no value. Tidying leaves that under any views."""
    chain, source = views.chain_of(node)
    is_exact = casts.unwidened(source) or (
        source.op == "astype" and source.is_float and not source.args[0].is_float
    )
    return views.replay(graph, chain, source.args[0] if is_exact else source)


def _packed(graph: Graph, values: Node, columns: int) -> Node:
    """Two values to a byte. Those that are stored so already are read in place."""
    shape = (values.shape[0], columns // 2)
    halves = ops.under(values, "reshape")
    if halves.op == "right_shift" and halves.args[1].number == NIBBLE_SHIFTS[0]:
        raised = halves.args[0]
        if raised.op == "left_shift" and raised.args[1].op == "const":
            wide, shifts = raised.args
            cast = ops.under(wide, "reshape")
            source = ops.under(cast.args[0], "reshape") if cast.op == "astype" else cast
            is_stored_so = (source.dtype, source.shape, wide.shape) == ("int8", shape, (*shape, 1))
            if is_stored_so and wide.dtype == "int32" and shifts.array.tolist() == [*NIBBLE_SHIFTS]:
                return source
    pairs = graph.cast(graph.reshape(values, (*shape, 2)), "int32")
    low, high = (graph.reshape(graph.slice(pairs, 2, n, n + 1), shape) for n in (0, 1))
    low = graph.call(op.bitwise_and, low, graph.const(15, "int32"))
    return graph.cast(graph.call(op.add, low, graph.times(high, 16)), "int8")


def _integers_in(node: Node) -> np.ndarray | None:
    """Every value that a tensor may hold, if they are integers that were computed from bytes."""
    known: dict[Node, np.ndarray | None] = {}

    def possible(node: Node, steps: int) -> np.ndarray | None:
        if node not in known:
            operands = node.args if node.op in (*ops.ELEMENTWISE, "tuple") else node.args[:1]
            is_followed = steps and node.op in (*_MOVES, *ops.ELEMENTWISE)
            found = [possible(each, steps - 1) for each in operands] if is_followed else []
            known[node] = _values_of(node, found)
        return known[node]

    values = possible(node, _MOST_STEPS)
    has_bytes = any(each.dtype in BYTES and each.rank > 1 for each in known)
    if has_bytes and values is not None and (values % 1 == 0).all():
        return values.astype(float)
    return None


def _values_of(node: Node, operands: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """`operands` holds the possible values of each of its operands, or None for any."""
    sets = [each for each in operands if each is not None]
    if sets and len(sets) == len(operands):
        if node.op in _MOVES:
            return np.unique(np.concatenate(sets))
        if node.op == "astype":
            return np.unique(sets[0].astype(node.dtype))
        if math.prod(map(len, sets)) <= _MOST_VALUES and not OPS[node.op].attributes:
            with np.errstate(all="ignore"):
                return np.unique(OPS[node.op].numpy(*np.meshgrid(*sets)).astype(node.dtype))
    if node.op == "const" and math.prod(node.expr.value.shape) <= 2:
        return node.array.ravel()
    return np.arange(256).astype(node.dtype) if node.dtype in BYTES else None

"""What is known at compile time is computed then, and ops that do nothing go."""

import math

import numpy as np
from tvm import relax

from ...graph import BYTES, HALVES, Graph, Node, ops, rule, sizes
from ...graph.own_ops import take_field
from ...workloads.elementwise import OPS, Op

# Folding may not make a constant larger than this, or than its largest operand.
MAX_NEW_ELEMENTS = 1 << 20

_FILLS = {"zeros": 0, "zeros_like": 0, "ones": 1, "ones_like": 1}
# The right operand that leaves the left one as it is.
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1}
_NEUTRAL |= {"logical_and": True, "logical_or": False}
_DECISIVE = {"logical_and": False, "logical_or": True}
_COMMUTATIVE = ("add", "multiply", "logical_and", "logical_or")
_ON_BOOLEANS = {
    "bitwise_and": relax.op.logical_and,
    "bitwise_not": relax.op.logical_not,
    "bitwise_or": relax.op.logical_or,
}


@rule("full", "full_like", *_FILLS)
def spell_as_broadcast(graph: Graph, node: Node) -> Node | None:
    """ones(shape)  ->  broadcast_to(1, shape)"""
    if node.op in _FILLS:
        return graph.full(_FILLS[node.op], node.shape, node.dtype)
    value = node.args[1]
    return graph.broadcast(graph.cast(value, node.dtype), node.shape) if value.is_tensor else None


@rule(*_ON_BOOLEANS)
def spell_as_logic(graph: Graph, node: Node) -> Node | None:
    return graph.call(_ON_BOOLEANS[node.op], *node.args) if node.dtype == "bool" else None


@rule(*ops.ELEMENTWISE)
def fold_elementwise(graph: Graph, node: Node) -> Node | None:
    if not all(arg.op == "const" and _numpy_has(arg) for arg in node.args) or not _numpy_has(node):
        return None
    if any(arg.dtype in BYTES and arg.rank > 1 for arg in node.args):
        return None  # They may be weights that a kernel reads as they are.
    largest = max(_count(arg) for arg in node.args)
    if _count(node) > max(largest, MAX_NEW_ELEMENTS):
        return None
    row = OPS.get(node.op, Op(np.asarray, takes_integers=True))
    if not (row.takes_integers or node.is_float):
        return None
    # SciPy takes no 16-bit type, and fp32 rounds to those as they would themselves.
    arrays = (a.array.astype("float32") if a.dtype in HALVES else a.array for a in node.args)
    attributes = (getattr(node.attrs, name) for name in row.attributes)
    with np.errstate(all="ignore"):
        return graph.const(row.numpy(*arrays, *attributes), node.dtype)


@rule(*ops.VIEWS, "tril", "triu")
def fold_views(graph: Graph, node: Node) -> Node | None:
    x = node.args[0]
    is_static = all(isinstance(size, int) for size in node.shape)
    if x.op != "const" or not _numpy_has(x) or not is_static:
        return None
    if node.op == "reshape":
        return graph.const(x.array.reshape(node.shape), x.dtype)
    if node.op == "permute_dims":
        # A kernel reads a weight in either layout.
        is_weight = x.is_float and x.rank == 2
        return None if is_weight else graph.const(x.array.transpose(ops.axes_of(node)), x.dtype)
    diagonal = node.args[1].number
    if diagonal is None:
        return None
    return graph.const(getattr(np, node.op)(x.array, diagonal), x.dtype)


@rule("arange")
def fold_arange(graph: Graph, node: Node) -> Node | None:
    bounds = [arg.number for arg in node.args]
    if None in bounds or _count(node) > MAX_NEW_ELEMENTS:
        return None
    return graph.const(np.arange(*bounds), node.dtype)


@rule("shape_of")
def fold_shape(graph: Graph, node: Node) -> Node:
    return graph.add(relax.ShapeExpr(node.expr.ty.values))


@rule(*_NEUTRAL)
def drop_neutral(graph: Graph, node: Node) -> Node | None:
    """x + 0, x * 1, x and True  ->  x"""
    for x, other in ops.either_order(node)[: 2 if node.op in _COMMUTATIVE else 1]:
        if other.number == _NEUTRAL[node.op] and x.dtype == node.dtype:
            return graph.broadcast(x, node.shape)
    return None


@rule("where")
def drop_known_choice(graph: Graph, node: Node) -> Node | None:
    condition, if_true, if_false = node.args
    if condition.number is None:
        return None
    return graph.broadcast(if_true if condition.number else if_false, node.shape)


@rule(*_DECISIVE)
def drop_decided_logic(graph: Graph, node: Node) -> Node | None:
    """x or True  ->  True"""
    is_decided = node.dtype == "bool" and _DECISIVE[node.op] in (arg.number for arg in node.args)
    return graph.full(_DECISIVE[node.op], node.shape, "bool") if is_decided else None


@rule("logical_not")
def drop_double_negation(graph: Graph, node: Node) -> Node | None:
    x = node.args[0]
    return x.args[0] if x.op == "logical_not" and x.args[0].dtype == node.dtype else None


def _numpy_has(node: Node) -> bool:
    """fp8 is left to TVM, whose casts saturate where NumPy's give NaN."""
    return node.is_float or node.dtype in ("bool", "int8", "uint8", "int32", "int64")


def _count(node: Node) -> float:
    count = sizes.product(node.shape)
    return count if isinstance(count, int) else math.inf


RULES = (
    spell_as_broadcast,
    spell_as_logic,
    fold_elementwise,
    fold_views,
    fold_arange,
    fold_shape,
    rule("item")(take_field),
    drop_neutral,
    drop_known_choice,
    drop_decided_logic,
    drop_double_negation,
)

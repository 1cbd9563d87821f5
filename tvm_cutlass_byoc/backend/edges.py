"""Ops that TVM lowers wrongly at NaN, at an infinity or at the lowest value of a type.

TVM's max and min drop a NaN, and its reductions start from the lowest finite value, at the index
-1. Each op is spelled again so that it gives what NumPy, PyTorch and our own kernels give.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from ..graph import HALVES, Graph, Node

_op = relax.op


def respell(graph: Graph) -> None:
    """Once for each node, and not as rules, since most spellings hold the op that they replace."""

    def rebuild(old: Node, args: list[Node]) -> Node:
        node = graph.rebuild(old, args)
        return SPELLINGS[node.op](graph, node) if node.op in SPELLINGS else node

    graph.apply((), rebuild)


def _choose(graph: Graph, node: Node) -> Node:
    """maximum(a, b)  ->  where(a > b or isnan(a), a, b)"""
    if not node.is_float:
        return node
    a, b = node.args if node.args[1].number is None else node.args[::-1]
    wins = graph.call(_op.greater if node.op == "maximum" else _op.less, a, b)
    if a.number is None or math.isnan(a.number):
        wins = graph.call(_op.logical_or, wins, _is_nan(graph, a))
    return graph.call(_op.where, wins, a, b)


def _bound(graph: Graph, node: Node) -> Node:
    """clip(x, low, high)  ->  minimum(maximum(x, low), high), and relu(x)  ->  maximum(x, 0)"""
    x, *bounds = node.args
    numbers: list[Any] = [getattr(bound.expr, "value", None) for bound in bounds] or [0]
    if None in numbers or not (node.is_float or numbers != sorted(numbers)):
        return node
    for op, number in zip((_op.maximum, _op.minimum), numbers, strict=False):
        with np.errstate(over="ignore"):
            limit = graph.const(np.asarray(number).astype(x.dtype), x.dtype)
        x = _choose(graph, graph.call(op, x, limit))
    return x


def _extreme(graph: Graph, node: Node) -> Node:
    """max(x)  ->  the value whose key is max(keys of x)"""
    if not node.is_float:
        return node
    keys, infinity = _keys(graph, node.args[0], nan_is_lowest=node.op == "min")
    key = graph.rebuild(node, [keys])
    size = graph.call(_op.abs, key)
    value = graph.call(_op.multiply, key, graph.const(math.inf, key.dtype))
    value = _if_equal(graph, size, infinity, value, key)
    return graph.cast(_if_equal(graph, size, math.inf, math.nan, value), node.dtype)


def _position(graph: Graph, node: Node) -> Node:
    """argmax(x)  ->  argmax(keys of x). Among integers, -1 means that all are the lowest."""
    x = node.args[0]
    if x.is_float:
        return graph.rebuild(node, [_keys(graph, x, nan_is_lowest=node.op == "argmin")[0]])
    if node.op == "argsort":
        return node
    return graph.call(_op.maximum, node, graph.const(0, node.dtype))


def _compare(graph: Graph, node: Node) -> Node:
    """x != x  ->  isnan(x), which TVM would simplify to false. It compares no booleans."""
    a, b = node.args
    if a.dtype == "bool":
        return graph.rebuild(node, [graph.cast(x, "int32") for x in node.args])
    if a.is_float and node.op not in ("equal", "not_equal"):
        # TVM simplifies not (a < b) to b <= a, which differs for NaN.
        for x in (x for x in (a, b) if x.number is None):
            node = graph.call(_op.logical_and, node, graph.call(_op.logical_not, _is_nan(graph, x)))
        return node
    if a is not b or not a.is_float:
        return node
    is_nan = _is_nan(graph, a)
    return is_nan if node.op == "not_equal" else graph.call(_op.logical_not, is_nan)


def _sign(graph: Graph, node: Node) -> Node:
    x = node.args[0]
    return graph.call(_op.where, _is_nan(graph, x), x, node) if node.is_float else node


def _floored(graph: Graph, node: Node) -> Node:
    """Python's a % b and a // b, from fmod, which is exact where a - floor(a / b) * b is not"""
    if not node.is_float:
        return node
    call = graph.call
    a, b = (graph.cast(x, "float32") if x.dtype in HALVES else x for x in node.args)
    rest, zero = call(_op.mod, a, b), graph.const(0, a.dtype)
    differs = call(_op.logical_xor, call(_op.less, rest, zero), call(_op.less, b, zero))
    wraps = call(_op.logical_and, differs, call(_op.not_equal, rest, zero))
    if node.op == "floor_mod":
        return graph.cast(call(_op.where, wraps, call(_op.add, rest, b), rest), node.dtype)
    whole = call(_op.round, call(_op.divide, call(_op.subtract, a, rest), b))
    whole = call(_op.subtract, whole, graph.cast(wraps, a.dtype))
    return graph.cast(_if_equal(graph, b, 0, call(_op.divide, a, b), whole), node.dtype)


def _small_power(graph: Graph, node: Node) -> Node:
    """x ** 3  ->  x * x * x, where TVM would warn of negative numbers"""
    x, exponent = node.args
    if exponent.number not in range(3, 9) or x.shape != node.shape or not x.is_float:
        return node
    factors = [graph.cast(x, "float32") if x.dtype in HALVES else x] * int(exponent.number)
    product = functools.reduce(functools.partial(graph.call, _op.multiply), factors)
    return graph.cast(product, node.dtype)


def _keys(graph: Graph, x: Node, nan_is_lowest: bool) -> tuple[Node, float]:
    """Numbers in the order of `x`, in a wider type, and the finite one that stands for infinity.

    NaN becomes an infinity, so it wins any comparison.
    """
    dtype = "float32" if x.dtype in HALVES else "float64"
    infinity = float(np.nextafter(np.finfo(dtype).max, 0, dtype=dtype))
    if x.dtype == "float32":  # A script may be widened twice, and these keys must then stay finite.
        infinity /= 2
    wide = graph.cast(x, dtype)
    finite = graph.call(_op.clip, wide, -infinity, infinity)
    winner = graph.const(-math.inf if nan_is_lowest else math.inf, dtype)
    return graph.call(_op.where, _is_nan(graph, wide), winner, finite), infinity


def _if_equal(graph: Graph, x: Node, number: float, then: Node | float, otherwise: Node) -> Node:
    condition = graph.call(_op.equal, x, graph.const(number, x.dtype))
    then = then if isinstance(then, Node) else graph.const(then, x.dtype)
    return graph.call(_op.where, condition, then, otherwise)


def _running_any(graph: Graph, node: Node) -> Node:
    """TVM's importer leaves sums of booleans, which LLVM cannot add."""
    if node.dtype != "bool":
        return node
    attrs, counts = node.attrs, graph.cast(node.args[0], "int32")
    return graph.cast(graph.call(_op.cumsum, counts, attrs.axis, None, attrs.exclusive), "bool")


def _is_nan(graph: Graph, x: Node) -> Node:
    return graph.call(_op.isnan, graph.cast(x, "float32") if x.dtype in HALVES else x)


SPELLINGS: dict[str, Callable[[Graph, Node], Node]] = {
    **dict.fromkeys(("maximum", "minimum"), _choose),
    **dict.fromkeys(("clip", "nn.relu"), _bound),
    **dict.fromkeys(("max", "min", "nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d"), _extreme),
    **dict.fromkeys(("argmax", "argmin", "argsort"), _position),
    **dict.fromkeys(("equal", "not_equal", "less", "less_equal"), _compare),
    **dict.fromkeys(("greater", "greater_equal"), _compare),
    **dict.fromkeys(("floor_mod", "floor_divide"), _floored),
    "cumsum": _running_any,
    "sign": _sign,
    "power": _small_power,
}

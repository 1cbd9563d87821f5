"""LayerNorm and RMSNorm over the last axis, from their means, squares and roots."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax

from ...graph import Graph, Node, ops, rule


@rule("divide", "multiply")
def recognize_norm(graph: Graph, node: Node) -> Node | None:
    """(x - mean(x)) / sqrt(var(x) + eps)  ->  layer_norm(x, 1, 0), or rms_norm if not centred"""
    if not node.is_float or not node.rank or not isinstance(width := node.shape[-1], int):
        return None
    for top, radicand in _over_root(node):
        if top.shape != node.shape or radicand.op != "add":
            continue
        for spread, epsilon in ops.either_order(radicand):
            if epsilon.number is None or epsilon.number < 0:
                continue
            x = _centred(top)
            is_mean_square = _mean_square_of(spread) is ops.uncast(top)
            if x is not None and (is_mean_square or _reduced(spread, "variance") is ops.uncast(x)):
                op, x, fills = relax.op.nn.layer_norm, x, (1, 0)
            elif is_mean_square:
                op, x, fills = relax.op.nn.rms_norm, top, (1,)  # type: ignore[assignment]
            else:
                continue
            dtype = max(x.dtype, node.dtype, key=lambda name: np.dtype(name).itemsize)
            weights = [graph.const(np.full(width, fill), dtype) for fill in fills]
            norm = graph.call(op, graph.cast(x, dtype), *weights, axes=-1, epsilon=epsilon.number)
            return graph.cast(norm, node.dtype)
    return None


@rule("multiply", "add")
def absorb_gain_and_shift(graph: Graph, node: Node) -> Node | None:
    """layer_norm(x, 1, 0) * gain + shift  ->  layer_norm(x, gain, shift)"""
    for norm, vector in ops.either_order(node):
        if norm.op not in ops.NORMS or norm.shape != node.shape or graph.is_shared(norm):
            continue
        if not (ops.is_per_column(vector, node) and ops.is_last_axis(norm.attrs.axes, norm.rank)):
            continue
        if norm.op == "nn.layer_norm" and not (norm.attrs.center and norm.attrs.scale):
            continue
        x, gain, *shift = norm.args
        if shift and not is_all(shift[0], 0):
            continue
        if node.op == "multiply" and is_all(gain, 1):
            return graph.rebuild(norm, [x, graph.reshape(vector, gain.shape), *shift])
        if node.op == "add" and shift:
            return graph.rebuild(norm, [x, gain, graph.reshape(vector, gain.shape)])
    return None


def _over_root(node: Node) -> list[tuple[Node, Node]]:
    """Each way to read `node` as `top / sqrt(radicand)`."""
    if node.op == "divide":
        readings = [(node.args[0], _radicand(node.args[1], 0.5))]
    else:
        readings = [(top, _radicand(root, -0.5)) for top, root in ops.either_order(node)]
    return [(top, ops.uncast(radicand)) for top, radicand in readings if radicand is not None]


def _radicand(node: Node, exponent: float) -> Node | None:
    """`x`, if `node` is `x ** exponent`."""
    node = ops.uncast(node)
    if node.op == "divide" and node.args[0].number == 1 and exponent < 0:
        return _radicand(node.args[1], -exponent)
    found = node.args[1].number if node.op == "power" else {"sqrt": 0.5, "rsqrt": -0.5}.get(node.op)
    return node.args[0] if found == exponent else None


def _centred(node: Node) -> Node | None:
    """`x`, if `node` is `x - mean(x)`."""
    node = ops.uncast(node)
    if node.op == "subtract" and _mean_of(node.args[1]) is ops.uncast(node.args[0]):
        return node.args[0]
    return None


def _mean_of(node: Node) -> Node | None:
    """`x`, if `node` is the mean of each row of `x`."""
    total, factor = ops.scaled(ops.uncast(node)) or (node, None)
    x = _reduced(total, "mean" if factor is None else "sum")
    if x is None or factor is None:
        return x
    width = x.shape[-1]
    return x if isinstance(width, int) and math.isclose(factor * width, 1, rel_tol=1e-7) else None


def _mean_square_of(node: Node) -> Node | None:
    square = _mean_of(node)
    if square is None:
        return None
    is_square = (
        square.op == "square"
        or (square.op == "power" and square.args[1].number == 2)
        or (square.op == "multiply" and square.args[0] is square.args[1])
    )
    return ops.uncast(square.args[0]) if is_square else None


def _reduced(node: Node, op: str) -> Node | None:
    """`x`, if `node` reduces each row of `x` by `op` and keeps the axis."""
    reduction = ops.uncast(ops.under(ops.uncast(node), "reshape"))
    if reduction.op != op:
        return None
    x = reduction.args[0]
    keeps_axis = node.shape == (*x.shape[:-1], 1)
    return ops.uncast(x) if keeps_axis and ops.is_last_axis(reduction.attrs.axis, x.rank) else None


def norm_like(graph: Graph, norm: Node, args: Sequence[Node], **changes: Any) -> Node:
    """The same kind of norm on other operands, with some attributes changed."""
    settings = {"axes": [*map(int, norm.attrs.axes)], "epsilon": norm.attrs.epsilon}
    if norm.op == "nn.layer_norm":
        settings |= {"center": bool(norm.attrs.center), "scale": bool(norm.attrs.scale)}
    return graph.call(
        getattr(relax.op.nn, norm.op.removeprefix("nn.")), *args, **settings | changes
    )


def is_all(node: Node, value: float) -> bool:
    return bool((node.array == value).all()) if node.op == "const" else node.number == value


RULES = (recognize_norm, absorb_gain_and_shift)

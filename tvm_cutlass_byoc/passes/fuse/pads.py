"""Spells pads and nested concats so that the sweep does each in one pass over memory.

    pad(x, 1, 2)              ->  where([0, 1, 1, 1, 0, 0], take(x, [0, 0, 1, 2, 2, 2]), 0)
    concat(concat(a, b), c)   ->  concat(a, b, c)

A lookup fuses with the ops on both sides of it, and with a pad of another axis.
"""

from collections.abc import Sequence

import numpy as np
from tvm.relax import op

from ...graph import Graph, Node, ops
from ...patterns.concats import kernel_of
from ...patterns.regions import is_large

# NumPy's name for each of Relax's modes.
_MODES = {"constant": "edge", "replicate": "edge", "reflect": "reflect", "circular": "wrap"}


def spell_pads(graph: Graph) -> None:
    def rebuild(old: Node, args: list[Node]) -> Node:
        node = graph.rebuild(old, args)
        if node.op not in ("nn.pad", "concat") or node.is_fixed or not node.is_float:
            return node
        spell = _from_pad if node.op == "nn.pad" else _from_concat
        return (is_large(graph, node) and spell(graph, node)) or node

    if any(node.op in ("nn.pad", "concat") for node in graph.nodes()):
        graph.apply((), rebuild)


def _from_pad(graph: Graph, node: Node) -> Node | None:
    x, mode = node.args[0], str(node.attrs.pad_mode)
    widths = np.reshape([*map(int, node.attrs.pad_width)], (-1, 2)).tolist()
    axes = [axis for axis, pair in enumerate(widths) if any(pair)]
    is_static = all(isinstance(x.shape[axis], int) and x.shape[axis] for axis in axes)
    if mode not in _MODES or np.min(widths) < 0 or not is_static:
        return None
    fill = node.attrs.pad_value if mode == "constant" else None
    if fill is not None and axes == [x.rank - 1] and _writes_in_place(x):
        before, after = (graph.full(fill, (*x.shape[:-1], n), x.dtype) for n in widths[-1])
        return _joined(graph, [before, x, after], x.rank - 1)
    for axis in axes:
        x = _padded(graph, x, axis, widths[axis], _MODES[mode], fill)
    return x


def _from_concat(graph: Graph, node: Node) -> Node | None:
    if node.attrs.axis is None:
        return None
    axis, pieces = node.attrs.axis % node.rank, node.args[0].args
    fills = [ops.under(piece, *ops.VIEWS).number for piece in pieces]
    lengths = [n for n in (piece.shape[axis] for piece in pieces) if isinstance(n, int) and n]
    if len(set(fills)) == 2 and fills.count(None) == 1 and len(lengths) == len(pieces):
        kept, (fill,) = fills.index(None), set(fills) - {None}
        if not (axis == node.rank - 1 and _writes_in_place(pieces[kept])):
            widths = sum(lengths[:kept]), sum(lengths[kept + 1 :])
            return _padded(graph, pieces[kept], axis, widths, "edge", fill)
    return _joined(graph, pieces, axis)


def _writes_in_place(x: Node) -> bool:
    """Whether a pad of its last axis need not copy it."""
    is_aligned = isinstance(x.shape[-1], int) and x.shape[-1] % 8 == 0
    return _is_concat(x, x.rank - 1) or (is_aligned and kernel_of(x) is not None)


def _is_concat(x: Node, axis: int) -> bool:
    return x.op == "concat" and not x.is_fixed and x.attrs.axis in (axis, axis - x.rank)


def _joined(graph: Graph, pieces: Sequence[Node], axis: int) -> Node:
    def own(piece: Node) -> Sequence[Node]:
        is_nested = _is_concat(piece, axis) and not graph.is_shared(piece)
        return piece.args[0].args if is_nested else [piece]

    flat = [each for piece in pieces for each in own(piece) if each.shape[axis] != 0]
    return graph.call(op.concat, flat or list(pieces), axis=axis)


def _padded(
    graph: Graph, x: Node, axis: int, widths: Sequence[int], mode: str, fill: float | None
) -> Node:
    places = np.arange(int(x.expr.ty.shape[axis]))
    indices = graph.const(np.pad(places, widths, mode), "int32")  # type: ignore[call-overload]
    taken = graph.call(op.take, x, indices, axis, mode="clip")
    if fill is None:
        return taken
    is_inside = np.pad(places >= 0, widths).reshape(-1, *[1] * (x.rank - 1 - axis))
    return graph.call(op.where, graph.const(is_inside, "bool"), taken, graph.const(fill, x.dtype))

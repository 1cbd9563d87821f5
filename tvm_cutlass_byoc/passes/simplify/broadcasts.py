"""Broadcasts move towards their users until one absorbs them, so nothing is ever expanded."""

import numpy as np

from ...graph import Extent, Extents, Graph, Node, ops, rule, sizes


def compact(graph: Graph, node: Node) -> Node:
    """The smallest tensor that broadcasts to `node`."""
    node = ops.under(node, "broadcast_to")
    if node.op == "const" and node.rank > 1 and 0 not in node.shape:
        array = whole = node.array
        for axis in range(node.rank):
            first = array.take([0], axis)
            if np.array_equal(first, array.take([-1], axis)) and (array == first).all():
                array = first
        if array.shape != whole.shape:
            node = graph.const(array, node.dtype)
    if node.is_scalar:
        return graph.const(node.array.reshape(()), node.dtype) if node.rank else node
    return _without_leading_ones(node)


@rule("broadcast_to")
def merge_broadcasts(graph: Graph, node: Node) -> Node:
    """broadcast_to(broadcast_to(x))  ->  broadcast_to(x), or a reshape if nothing repeats"""
    x = ops.under(node, "broadcast_to")
    if sizes.pad(x.shape, node.rank) == node.shape:
        return graph.reshape(x, node.shape)
    return graph.broadcast(x, node.shape)


@rule(*ops.VIEWS)
def view_before_broadcast(graph: Graph, node: Node) -> Node | None:
    """view(broadcast_to(x))  ->  broadcast_to(view(x))"""
    wide = node.args[0]
    if wide.op != "broadcast_to":
        return None
    x = wide.args[0]
    padded = sizes.pad(x.shape, wide.rank)
    if node.op == "permute_dims":
        moved = graph.permute(graph.reshape(x, padded), ops.axes_of(node))
        return graph.broadcast(moved, node.shape)
    shape = _compact_shape(padded, wide.shape, node.shape)
    return None if shape is None else graph.broadcast(graph.reshape(x, shape), node.shape)


@rule(*ops.ELEMENTWISE)
def compute_before_broadcast(graph: Graph, node: Node) -> Node | None:
    """f(broadcast_to(x), y)  ->  f(x, y), broadcast afterwards only if it must be"""
    if len(node.args) == 1 and node.args[0].op != "broadcast_to":
        return None
    args = tuple(compact(graph, arg) if arg.is_tensor else arg for arg in node.args)
    if args == node.args or not _can_broadcast(args):
        return None
    return graph.broadcast(graph.rebuild(node, args), node.shape)


@rule("matmul")
def broadcast_inside_matmul(graph: Graph, node: Node) -> Node | None:
    """matmul(x, broadcast_to(w))  ->  matmul(x, w)"""
    a, b = node.args
    if min(a.rank, b.rank) < 2:
        return None
    for side in (1, 0):
        operand, other = node.args[side], node.args[1 - side]
        x = ops.under(operand, "broadcast_to")
        shape = sizes.pad(x.shape, 2)
        while len(shape) > 2 and shape[0] == 1:
            shape = shape[1:]
        is_whole = shape[-2:] == operand.shape[-2:] and shape != operand.shape
        if is_whole and sizes.broadcast(shape[:-2], other.shape[:-2]) == node.shape[:-2]:
            if side == 0 and x is operand:
                continue  # A batch of one on the left is no broadcast.
            x = graph.reshape(x, shape)
            return graph.rebuild(node, [a, x] if side else [x, b])
    return None


def _without_leading_ones(node: Node) -> Node:
    # Only for vectors: an activation with a batch of one keeps its rank.
    source = node.args[0] if node.op == "reshape" else node
    return source if source.rank == 1 and sizes.pad(source.shape, node.rank) == node.shape else node


def _can_broadcast(args: tuple[Node, ...]) -> bool:
    """Whether the sizes along each axis are known to agree."""
    rank = max(arg.rank for arg in args)
    columns = zip(*(sizes.pad(arg.shape, rank) for arg in args), strict=True)
    return all(len(set(column) - {1}) <= 1 for column in columns)


def _compact_shape(compact: Extents, wide: Extents, target: Extents) -> Extents | None:
    """`target` with ones where a broadcast from `compact` to `wide` repeats, if that separates."""
    runs: list[tuple[bool, Extent]] = []
    for size, wide_size in zip(compact, wide, strict=True):
        if wide_size != 1:
            repeats = size == 1
            before = runs.pop()[1] if runs and runs[-1][0] == repeats else 1
            runs.append((repeats, before * wide_size))
    shape: list[Extent] = []
    for size in target:
        if size == 1:
            shape.append(1)
            continue
        if not runs or (rest := sizes.quotient(runs[0][1], size)) is None:
            return None
        repeats = runs[0][0]
        shape.append(1 if repeats else size)
        runs[:1] = [] if rest == 1 else [(repeats, rest)]
    return None if runs else tuple(shape)


RULES = (
    merge_broadcasts,
    view_before_broadcast,
    compute_before_broadcast,
    broadcast_inside_matmul,
)

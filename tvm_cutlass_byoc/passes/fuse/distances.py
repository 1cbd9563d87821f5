"""Tensors whose value for a query and a key depends on their distance alone, as vectors.

    abs(arange(s)[:, None] - arange(s)) <= 64     =>     abs(-arange(-reach, reach + 1)) <= 64

A distance is the key's position less the query's, and `reach` is the longest that any call has.
"""

import numpy as np
from tvm.relax import op

from ...graph import Extent, Graph, Node, ops, sizes
from ...graph.walks import Walk, recursive
from ...workloads import Declined
from ...workloads.elementwise import OPS
from ..simplify.ramps import Ramp, combine, ramp_of

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_NOT_BY_DISTANCE = "it depends on more than the distance from query to key"


class Distances:
    def __init__(self, graph: Graph, length: Extent) -> None:
        longest = graph.upper_bound(length)
        if not longest:
            raise Declined("the length of its sequences has no upper bound")
        self._graph, self._length, self.reach = graph, length, longest - 1
        self._read = recursive(self._read_anew)

    def vector(self, node: Node) -> Node:
        """From [..., query, key] to [..., 1, distance], with the distance zero in the middle."""
        found = self._read(node, node.rank - 2, node.rank - 1)
        return self._graph.broadcast(found, (*node.shape[:-2], 1, 2 * self.reach + 1))

    def _read_anew(self, node: Node, query: int, key: int) -> Walk[Node]:
        """The axes count from the first. One that the node lacks is negative."""
        graph = self._graph
        extents = [node.shape[axis] if axis >= 0 else 1 for axis in (query, key)]
        if not node.is_tensor or extents == [1, 1]:
            return node
        if extents != [self._length] * 2:
            raise Declined(_NOT_BY_DISTANCE)
        sizes_now = {query: 1, key: 2 * self.reach + 1}
        shape = tuple(sizes_now.get(axis, size) for axis, size in enumerate(node.shape))

        def aligned(arg: Node) -> tuple[Node, int, int]:
            return arg, query + arg.rank - node.rank, key + arg.rank - node.rank

        x = node.args[0] if node.args else node
        if node.op == "const":
            return graph.const(_diagonals(node.array, query, key), node.dtype)
        if ramp := self._ramp(ramp_of(node), node, query, key):
            return graph.broadcast(graph.cast(ramp, node.dtype), shape)
        if node.op in _COMPARISONS and (gap := self._ramp(combine(node, -1), node, query, key)):
            return graph.broadcast(graph.const(OPS[node.op].numpy(gap.array, 0), "bool"), shape)
        if node.op in ops.ELEMENTWISE:
            args = []
            for arg in node.args:
                args.append((yield aligned(arg)))
            return graph.rebuild(node, args)
        if node.op == "broadcast_to":
            return graph.broadcast((yield aligned(x)), shape)
        if node.op == "permute_dims":
            axes = ops.axes_of(node)
            return graph.permute((yield x, axes[query], axes[key]), axes)
        if node.op == "reshape":
            found = yield x, _axis_before(node, query), _axis_before(node, key)
            return graph.reshape(found, shape)
        if node.op == "take" and node.attrs.axis is not None:
            first, indices = node.attrs.axis % x.rank, node.args[1]
            if first <= min(query, key) and max(query, key) < first + indices.rank:
                found = yield indices, query - first, key - first
                return graph.call(op.take, x, found, first, mode=node.attrs.mode)
        raise Declined(_NOT_BY_DISTANCE)

    def _ramp(self, ramp: Ramp | None, node: Node, query: int, key: int) -> Node | None:
        """Its values by distance, if it rises with the key as it falls with the query."""
        if ramp is None:
            return None
        steps = ramp.padded(node.rank).steps
        moving = {axis: step for axis, step in enumerate(steps) if step}
        if not isinstance(step := steps[key], int) or moving != {query: -step, key: step}:
            return None
        values = ramp.start + step * np.arange(-self.reach, self.reach + 1)
        shape = [-1 if axis == key else 1 for axis in range(node.rank)]
        return self._graph.const(values.reshape(shape), "int64")


def _axis_before(reshape: Node, axis: int) -> int:
    """The axis of its operand that a reshape leaves whole as this one."""
    old, new = reshape.args[0].shape, reshape.shape
    for number, size in enumerate(old):
        if size == new[axis] and sizes.product(old[:number]) == sizes.product(new[:axis]):
            return number
    raise Declined(_NOT_BY_DISTANCE)


def _diagonals(array: np.ndarray, query: int, key: int) -> np.ndarray:
    matrix = np.moveaxis(array, (query, key), (-2, -1))
    if not np.array_equal(matrix[..., 1:, 1:], matrix[..., :-1, :-1]):
        raise Declined(_NOT_BY_DISTANCE)
    vector = np.concatenate([matrix[..., :0:-1, 0], matrix[..., 0, :]], axis=-1)
    return np.moveaxis(vector[..., None, :], (-2, -1), (query, key))

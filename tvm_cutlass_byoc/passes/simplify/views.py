"""Chains of reshapes and permutes become the shortest chain that moves the same elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...graph import Extent, Extents, Graph, Node, ops, rule, sizes

_MAX_CHAIN = 8


@dataclass(frozen=True)
class Shuffle:
    """A tensor cut into axes of these `extents`, which are then read in this `order`."""

    extents: Extents
    order: tuple[int, ...]

    def permuted(self, shape: Extents, axes: Sequence[int]) -> Shuffle | None:
        """This shuffle, then a reshape to `shape` and a permute; None if no shuffle does that."""
        # A piece is named by its axis and its place in it, so pieces sort into the source's order.
        pending = [((axis, 0), self.extents[axis]) for axis in reversed(self.order)]
        groups: list[list[tuple[tuple[int, int], Extent]]] = []
        for size in shape:
            groups.append([])
            while size != 1:
                if not pending:
                    return None
                (axis, place), extent = pending.pop()
                if (rest := sizes.quotient(size, extent)) is not None:
                    groups[-1].append(((axis, place), extent))
                    size = rest
                elif (rest := sizes.quotient(extent, size)) is not None:
                    groups[-1].append(((axis, place), size))
                    pending.append(((axis, place + 1), rest))
                    size = 1
                else:
                    return None
        if pending:
            return None
        pieces = [piece for axis in axes for piece in groups[axis]]
        in_source = sorted(pieces, key=lambda piece: piece[0])
        extents = tuple(extent for _, extent in in_source)
        return Shuffle(extents, tuple(map(in_source.index, pieces)))._merged()

    def inverse(self) -> Shuffle:
        return Shuffle(tuple(self.extents[axis] for axis in self.order), _inverse(self.order))

    def as_permute(self, shape: Extents) -> list[int] | None:
        """The permute of a tensor of `shape` that reads elements in this order, if there is one."""
        runs: list[list[int]] = []
        axis = 0
        for extent in self.extents:
            runs.append([])
            while sizes.product(shape[each] for each in runs[-1]) != extent:
                if axis == len(shape):
                    return None
                runs[-1].append(axis)
                axis += 1
        return [each for run in self.order for each in runs[run]] + list(range(axis, len(shape)))

    def _merged(self) -> Shuffle:
        """Neighbouring axes that stay neighbours are one axis."""
        runs: list[list[int]] = []
        for axis in self.order:
            if runs and runs[-1][-1] + 1 == axis:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        in_source = sorted(runs)
        extents = tuple(sizes.product(self.extents[axis] for axis in run) for run in in_source)
        return Shuffle(extents, tuple(map(in_source.index, runs)))


def chain_of(node: Node) -> tuple[list[Node], Node]:
    """The views that end in `node`, first to last, and what they view."""
    chain: list[Node] = []
    while node.op in ops.VIEWS and len(chain) < _MAX_CHAIN:
        chain.insert(0, node)
        node = node.args[0]
    return chain, node


def replay(graph: Graph, chain: Sequence[Node], source: Node) -> Node:
    for view in chain:
        source = graph.rebuild(view, [source, *view.args[1:]])
    return source


@rule("expand_dims", "squeeze", "flatten", "nn.batch_flatten")
def spell_as_reshape(graph: Graph, node: Node) -> Node:
    return graph.reshape(node.args[0], node.shape)


@rule(*ops.VIEWS)
def shorten_views(graph: Graph, node: Node) -> Node | None:
    """permute(reshape(permute(x)))  ->  x, or at most reshape(permute(reshape(x)))"""
    chain, _ = chain_of(node)
    for start in range(len(chain)):
        if shorter := _shorten(graph, chain[start:]):
            return shorter
    return None


def _shorten(graph: Graph, chain: list[Node]) -> Node | None:
    source, shape = chain[0].args[0], chain[-1].shape
    whole = sizes.squeezed((sizes.product(source.shape),))
    shuffle: Shuffle | None = Shuffle(whole, tuple(range(len(whole))))
    for view in chain:
        if shuffle and view.op == "permute_dims":
            shuffle = shuffle.permuted(view.args[0].shape, ops.axes_of(view))
    if shuffle is None:
        return None

    if len(shuffle.order) <= 1:
        # A lone permute of a [1, n] weight still says how the weight is laid out.
        is_shorter = len(chain) > 1 or source.shape == shape
        return graph.reshape(source, shape) if is_shorter else None

    plans = [(shuffle.extents, list(shuffle.order))]
    if (back := shuffle.inverse().as_permute(shape)) is not None:
        plans.insert(0, (tuple(shape[axis] for axis in back), list(_inverse(back))))
    if (axes := shuffle.as_permute(source.shape)) is not None:
        plans.insert(0, (source.shape, axes))

    def length(plan: tuple[Extents, list[int]]) -> int:
        cut, axes = plan
        return (cut != source.shape) + 1 + (tuple(cut[axis] for axis in axes) != shape)

    cut, axes = best = min(plans, key=length)
    if length(best) >= len(chain):
        return None
    return graph.reshape(graph.permute(graph.reshape(source, cut), axes), shape)


def _inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


RULES = (spell_as_reshape, shorten_views)

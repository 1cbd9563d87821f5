"""Makes one lookup of a chain of ops that only move whole rows, such as a cut into windows.

    y = reshape(permute(reshape(pad(roll(x)))))    ->    y = where(mask, take(rows of x, table), 0)

A kernel's four axes cannot hold such a chain as strides, so it would take several copies. The table
is found by running the chain on the numbers of the rows. It serves every item of a batch.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm.relax import op

from ...graph import Extent, Graph, Node, ops, sizes
from ...graph.walks import Walk, recursive
from ...patterns.operands import is_view
from ...patterns.regions import is_large

_NARROWEST = 8  # The elements of a row, which move as one vector.
_LONGEST_TABLE = 1 << 20
_FILLED = -1  # The number of a row of padding.


@dataclass(frozen=True)
class _Chain:
    source: Node
    batch: Extent = 0  # Every op keeps this many equal parts apart. Zero stands for any number.
    width: int = 0  # Every op keeps runs of this many elements whole.
    fill: float | None = None
    is_cut: bool = False  # A reshape follows an op that moves elements.
    needs_table: bool = False


def look_up_rows(graph: Graph) -> None:
    chains: dict[Node, _Chain] = {}
    for node in graph.nodes():
        if node.is_tensor and not node.is_fixed and (chain := _extended(node, chains)):
            chains[node] = chain
    users, replacements = graph.users(), {}
    for node, chain in chains.items():
        readers = (x for y in users[node] for x in (users[y] if y.op == "tuple" else [y]))
        is_last = any(x not in chains or chains[x].source is not chain.source for x in readers)
        if is_last and chain.needs_table and node.is_float and is_large(graph, node):
            replacements[node] = _as_lookup(graph, node, chain)
    graph.substitute(replacements)


def _operands(node: Node) -> tuple[Node, ...]:
    return node.args[0].args if node.op == "concat" else (node.args[node.op == "where"],)


def _step(node: Node) -> tuple[list[int], Callable[..., np.ndarray]] | None:
    """The axes along which a node moves elements, and the same on an array of its rank."""
    args, rank = node.args, node.rank
    if node.op == "permute_dims":
        order = ops.axes_of(node)
        return [n for n in order if order[n] != n], lambda x: x.transpose(order)
    if node.op == "strided_slice":
        axes, *bounds = ([each.number for each in arg.args] for arg in args[1:])
        if any(None in each for each in bounds) or min((*bounds, [1])[2], default=1) < 1:
            return None
        cuts = {axis % rank: slice(*each) for axis, *each in zip(axes, *bounds, strict=True)}
        return [*cuts], lambda x: x[tuple(cuts.get(axis, slice(None)) for axis in range(rank))]
    if node.op == "broadcast_to" and args[0].rank == rank:
        axes = [axis for axis in range(rank) if args[0].shape[axis] != node.shape[axis]]
        copies: Any = [node.shape[axis] if axis in axes else 1 for axis in range(rank)]
        return axes, lambda x: np.tile(x, copies)
    if node.op == "concat" and node.attrs.axis is not None:
        return [node.attrs.axis % rank], lambda *pieces: np.concatenate(pieces, node.attrs.axis)
    if node.op == "take" and args[1].op == "const" and args[1].rank == 1:
        axis, mode = node.attrs.axis, node.attrs.mode
        if axis is not None and mode in ("clip", "wrap"):
            return [axis % rank], lambda x: x.take(args[1].array, axis, mode=mode)
    if node.op == "where" and args[0].op == "const" and args[1].shape == node.shape:
        axes = [axis for axis, size in enumerate(sizes.pad(args[0].shape, rank)) if size != 1]
        if args[2].number is not None:
            return axes, lambda x: np.where(args[0].array, x, _FILLED)
    return None


def _extended(node: Node, chains: dict[Node, _Chain]) -> _Chain | None:
    """The chain that ends in this node: those of its operands, or a new one that starts there."""
    if node.op == "reshape":
        chain = chains.get(node.args[0])
        return chain and replace(chain, is_cut=True)
    if not (step := _step(node)) or not step[0]:
        return None
    first, last, operands = min(step[0]), max(step[0]), _operands(node)
    width = sizes.product(node.shape[last + 1 :])
    lengths = [x.shape[first : last + 1] for x in (node, *operands)]
    if not all(isinstance(n, int) and n for n in (width, *(n for each in lengths for n in each))):
        return None
    assert isinstance(width, int)
    fill = node.args[2].number if node.op == "where" else None
    needs_table = node.op == "concat" or (node.op == "permute_dims" and _is_better_looked_up(node))
    # Lone elements move well where they are a pixel's few channels, or if nothing else moves them.
    is_narrow = isinstance(node.shape[-1], int) and node.shape[-1] <= _NARROWEST
    if width < _NARROWEST and not (is_narrow or (node.op == "permute_dims" and _runs(node) > 4)):
        return None
    own = _Chain(operands[0], sizes.product(node.shape[:first]), width, fill, False, needs_table)
    earlier = [chains.get(x, _Chain(x)) for x in operands]
    joined: _Chain | None = replace(own, source=earlier[0].source)
    for each in earlier:
        joined = joined and _joined(joined, each)
    for chain in filter(None, (joined, own if len(set(operands)) == 1 else None)):
        if _has_table(node, chain):
            return chain
    return None


def _is_better_looked_up(permute: Node) -> bool:
    """A permute of four axes leaves a kernel none to spare for the channels of a bias.

    A table numbers evenly spaced rows, though, so a slice would be copied for it first.
    """
    is_of_slice = is_view(ops.under(permute.args[0], "reshape", "astype"))
    return _runs(permute) > 3 + is_of_slice


def _runs(permute: Node) -> int:
    """The axes of a permute, once those that stay neighbours are one."""
    order = [axis for axis in ops.axes_of(permute) if permute.args[0].shape[axis] != 1]
    places = map(sorted(order).index, order)
    return 1 + sum(after != before + 1 for before, after in itertools.pairwise(places))


def _joined(chain: _Chain, earlier: _Chain) -> _Chain | None:
    fills = {each.fill for each in (chain, earlier)} - {None}
    mine, theirs = (sizes.parts(each.batch)[0] for each in (chain, earlier))
    batch = sizes.quotient(chain.batch * math.gcd(mine, theirs), mine)
    is_alike = chain.source is earlier.source and chain.batch * theirs == earlier.batch * mine
    if not (batch and is_alike) or len(fills) > 1:
        return None
    needs_table = chain.needs_table or earlier.needs_table or earlier.is_cut
    width = math.gcd(chain.width, earlier.width)
    return _Chain(chain.source, batch, width, next(iter(fills), None), False, needs_table)


def _rows(node: Node, chain: _Chain) -> int:
    """The rows in one item of the batch, or 0 if their number is dynamic."""
    count = sizes.quotient(sizes.product(node.shape), chain.batch * chain.width)
    return count if isinstance(count, int) else 0


def _has_table(node: Node, chain: _Chain) -> bool:
    return all(0 < _rows(each, chain) <= _LONGEST_TABLE for each in (node, chain.source))


def _as_lookup(graph: Graph, node: Node, chain: _Chain) -> Node:
    # Rows that are no longer than the result's own let it be sliced, and meet a bias, as a view.
    if isinstance(own := node.shape[-1], int) and math.gcd(own, chain.width) >= _NARROWEST:
        narrower = replace(chain, width=math.gcd(own, chain.width))
        chain = narrower if _has_table(node, narrower) else chain

    @recursive
    def numbers(at: Node) -> Walk[np.ndarray]:
        if at is chain.source:
            return np.arange(_rows(at, chain), dtype="int32")
        if not (step := _step(at)):
            return (yield (at.args[0],))
        first, last, arrays = min(step[0]), max(step[0]), []
        for x in _operands(at):
            # The axes that it leaves alone become one on each side, and then units.
            tail = sizes.quotient(sizes.product(x.shape[last + 1 :]), chain.width)
            before, after = (
                [*[1] * (first - 1), -1][:first],
                [tail, *[1] * x.rank][: x.rank - last - 1],
            )
            shape: Any = [*before, *x.shape[first : last + 1], *after]
            arrays.append((yield (x,)).reshape(shape))
        return step[1](*arrays).ravel()

    table, count = numbers(node), _rows(chain.source, chain)
    rows = graph.reshape(chain.source, (chain.batch, count, chain.width))
    taken = graph.call(op.take, rows, graph.const(table, "int32"), 1, mode="clip")
    if (table == _FILLED).any():
        is_inside = graph.const(table[:, None] != _FILLED, "bool")
        taken = graph.call(op.where, is_inside, taken, graph.const(chain.fill, node.dtype))
    return graph.reshape(taken, node.shape)

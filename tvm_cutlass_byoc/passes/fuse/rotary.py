"""Rotary positions, and any norm of each head before them, become one op on the packed projection.

    q, k, v = split(x @ w)                           qkv = rotary(x @ w, table, gains)
    attention(rotate(norm(q)), rotate(norm(k)), v)   =>   attention(*split(qkv))

The table holds whatever the model multiplies each column by, so scaled frequencies, a partial
rotation and positions that are an input all need nothing of their own.
"""

from dataclasses import dataclass, replace

import numpy as np
from tvm.relax import op

from ...graph import HALVES, Graph, Node, ops, sizes
from ...patterns.access import Access
from ...patterns.operands import Operands, is_view
from ...workloads import Declined, Rotation
from ..simplify import views
from ..simplify.broadcasts import compact
from ..simplify.linear import is_dense
from ..simplify.order import TIDY
from .columns import Columns
from .merging import split_like
from .mixing import Mix, MixReader, Weight
from .tables import are_equal, computed_at_load, is_outer_product, joined_like, table_of

_WIDEST_HEAD = 512


@dataclass(frozen=True)
class _Rotated:
    """One operand of attention. `heads` is it before the rotation, as [batch, seq, heads, head]."""

    heads: Node
    table: Node  # [batch, seq, 2 * head]
    distance: int
    gain: Node | None = None
    epsilon: float | None = None


def fuse_rotary(graph: Graph) -> None:
    activations: set[Node] = set()
    tables: set[Node] = set()
    replacements: dict[Node, Node] = {}
    with graph.under_rules(TIDY):
        for node in graph.nodes():
            is_layer = is_dense(node) and not is_outer_product(node)
            if is_layer or not activations.isdisjoint(node.args):
                activations.add(node)
            if node.op in ops.ATTENTIONS and any(map(_may_rotate, node.args[:2])):
                with graph.attempt("rotary", node):
                    operands = _fused(graph, node, activations, tables)
                    replacements[node] = graph.rebuild(node, [*operands, *node.args[3:]])
    graph.substitute(replacements)


def _may_rotate(operand: Node) -> bool:
    """Whether it is a sum or a join, other than a dense layer's own bias."""
    mixed = ops.under(operand, "astype", "broadcast_to", *ops.VIEWS)
    return mixed.op in ("add", "subtract", "concat") and not is_dense(mixed.args[0])


def _fused(graph: Graph, attention: Node, activations: set[Node], tables: set[Node]) -> list[Node]:
    """Its new Q, K and V. `tables` are those of earlier layers, which it may share."""
    q, k, v = attention.args[:3]
    query, key = (_read_rotation(graph, operand, activations) for operand in (q, k))
    is_alike = (query.distance, query.epsilon) == (key.distance, key.epsilon)
    if not (is_alike and are_equal(graph, query.table, key.table)):
        raise Declined("Q and K are not rotated, or not normalized, alike")
    parts = [Columns.of(node, token_axes=2) for node in (query.heads, key.heads, v)]
    layer, widths = parts[0].layer, [part.indices.size for part in parts]
    head = widths[0] // int(q.expr.ty.shape[2])
    if any(part.layer != layer for part in parts) or layer.result.dtype != q.dtype:
        raise Declined("Q, K and V are not columns of one dense layer of their own type")
    if q.dtype not in (*HALVES, "float32") or head > _WIDEST_HEAD or head % 2 or widths[2] % head:
        raise Declined("no kernel takes these heads")

    packed = Columns(layer, np.concatenate([part.indices for part in parts])).as_layer(graph)
    # One row for each token, so that it can be packed like the tokens themselves.
    table = computed_at_load(graph, graph.cast(query.table, q.dtype), q.shape[1])
    table = next((known for known in tables if are_equal(graph, known, table)), table)
    tables.add(table)
    table = graph.broadcast(table, (*q.shape[:2], 2 * head))
    args = [packed, graph.reshape(table, (sizes.product(q.shape[:2]), 2 * head))]
    norms = [(x.gain, x.heads.shape[2:]) for x in (query, key) if x.gain]
    if gains := [graph.broadcast(graph.cast(gain, q.dtype), shape) for gain, shape in norms]:
        args.append(graph.call(op.concat, [graph.call(op.flatten, gain) for gain in gains]))
    rotation = Rotation(head, query.distance, widths[0] + widths[1], query.epsilon)
    rotated = graph.own_op("rotary", args, rotation, packed.expr.ty)
    return split_like(graph, rotated, (q, k, v), axes=2)


def _read_rotation(graph: Graph, operand: Node, activations: set[Node]) -> _Rotated:
    chain, mixed = _views_of_heads(operand)
    columns, table, distance = _read_columns(graph, mixed, activations)
    heads, width = views.replay(graph, chain, columns), table.shape[-1]
    table = graph.broadcast(table, (*mixed.shape[:-1], width))
    for view in chain:
        if view.op == "reshape":
            table = graph.reshape(table, (*view.shape[:-1], width))
        else:
            table = graph.permute(table, ops.axes_of(view))
    table = compact(graph, table)
    batch, seq, count, _ = sizes.pad(table.shape, 4)
    if count != 1:
        raise Declined("its angles differ from head to head")
    found = _Rotated(heads, graph.reshape(table, (batch, seq, width)), distance)

    chain, norm = _views_of_heads(heads)
    if norm.op != "nn.rms_norm":
        return found
    if not (ops.is_last_axis(norm.attrs.axes, norm.rank) and norm.args[1].is_fixed):
        raise Declined("the norm before it is not over each head, with a weight for its gain")
    heads = views.replay(graph, chain, norm.args[0])
    return replace(found, heads=heads, gain=norm.args[1], epsilon=norm.attrs.epsilon)


def _read_columns(graph: Graph, mixed: Node, activations: set[Node]) -> tuple[Node, Node, int]:
    """The columns before the rotation, its table, and the distance within a pair.

    Tokens that are cut off and joined on again, as a class token is, get an angle of zero.
    """
    is_joined = mixed.op == "concat" and not ops.is_last_axis([mixed.attrs.axis], mixed.rank)
    pieces = mixed.args[0].args if is_joined else (mixed,)
    readers = [MixReader(graph, piece.shape[:-1], activations) for piece in pieces]
    read = [list(reader.read(piece)) for reader, piece in zip(readers, pieces, strict=True)]
    sources = [reader.source for reader in readers if reader.source]
    source = _uncut(mixed, sources) if is_joined else sources[0]
    # The source may hold Q, K and V side by side in each head.
    first = min(min(mix) for mixes in read for mix in mixes)
    read = [[{n - first: weight for n, weight in mix.items()} for mix in mixes] for mixes in read]
    rotation = _pairing(read)
    tables = [table_of(graph, _in_pairs(mixes, rotation)) for mixes in read]
    table = joined_like(graph, mixed, tables) if is_joined else tables[0]
    columns = graph.slice(source, source.rank - 1, first, first + len(read[0]))
    return columns, table, rotation.distance


def _uncut(concat: Node, pieces: list[Node]) -> Node:
    """The tensor of which each piece is the slice that it fills in `concat`."""
    if not isinstance(concat.shape[concat.attrs.axis], int):
        raise Declined("it cuts tokens off a sequence of dynamic length")
    whole = ops.under(pieces[0].args[0], "split") if is_view(pieces[0]) else pieces[0]
    if whole.shape[:-1] == concat.shape[:-1] and all(piece.rank == whole.rank for piece in pieces):
        operands = Operands([whole], [concat, *pieces])
        slots = [
            Access(operands.view(whole)).moved([move]).view for move in operands.pieces(concat)
        ]
        if slots == list(map(operands.view, pieces)):
            return whole
    raise Declined("it joins tokens that are not those of one tensor, in their order")


def _in_pairs(mixes: list[Mix], rotation: Rotation) -> list[Weight]:
    """Each column's weight for itself, and then for its partner, which may be itself again."""
    pairs = zip(mixes, enumerate(rotation.partners), strict=True)
    return [mix.pop(column, Weight(0)) for mix, pair in pairs for column in pair]


def _views_of_heads(node: Node) -> tuple[list[Node], Node]:
    """The views that end in `node` and leave each head whole, and what they view, before casts."""
    chain: list[Node] = []
    while (node := ops.uncast(node)).op in ops.VIEWS:
        moves_last = node.op == "permute_dims" and ops.axes_of(node)[-1] != node.rank - 1
        if moves_last or node.args[0].shape[-1:] != node.shape[-1:]:
            break
        chain.insert(0, node)
        node = node.args[0]
    return chain, node


def _pairing(pieces: list[list[Mix]]) -> Rotation:
    head, distance = len(pieces[0]), max(max(mixes[0]) for mixes in pieces)
    rotation = Rotation(head, distance, 0)
    fits = 0 < 2 * distance <= head and all(
        mix.keys() <= set(pair)
        for mixes in pieces
        for mix, pair in zip(mixes, enumerate(rotation.partners), strict=True)
    )
    if not fits:
        raise Declined("its columns are paired neither as neighbours nor as halves")
    if not any(weight.table for mixes in pieces for mix in mixes for weight in mix.values()):
        raise Declined("it multiplies by no table")
    return rotation

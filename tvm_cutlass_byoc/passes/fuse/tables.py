"""The table of a rotation: what each position multiplies each column by."""

import numpy as np
from tvm.relax import op

from ...graph import Extent, Graph, Node, ops, post_order, sizes
from ...graph.walks import Walk, recursive
from ..simplify.broadcasts import compact
from .mixing import Weight

_MOST_POSITIONS = 1 << 16  # A longer table is computed for each call, rather than stored.


def table_of(graph: Graph, weights: list[Weight]) -> Node:
    """The weights as the columns of one fp32 tensor."""
    tables = list(dict.fromkeys(weight.table for weight in weights if weight.table))
    factors = graph.const([weight.factor for weight in weights], "float32")
    if not tables:
        return factors
    wide = [_without_products(graph, table) for table in tables]
    rows = sizes.broadcast(*(table.shape[:-1] for table in tables))
    parts = [graph.full(1, (*rows, 1), "float32")]
    parts += [graph.broadcast(graph.cast(t, "float32"), (*rows, t.shape[-1])) for t in wide]
    ends = np.cumsum([int(part.expr.ty.shape[-1]) for part in parts])
    starts = dict(zip((None, *tables), (0, *ends), strict=False))
    columns = np.array([starts[weight.table] + weight.column for weight in weights])
    picked = graph.take_columns(graph.call(op.concat, parts, axis=-1), columns)
    return graph.call(op.multiply, picked, factors)


def joined_like(graph: Graph, concat: Node, tables: list[Node]) -> Node:
    """The table of `concat` from those of its pieces, with no axis along which none varies."""
    axis = concat.attrs.axis % concat.rank
    tables = [compact(graph, table) for table in tables]
    shapes = [sizes.pad(table.shape, concat.rank) for table in tables]
    common = sizes.broadcast(*((*shape[:axis], 1, *shape[axis + 1 :]) for shape in shapes))
    parts = [
        graph.broadcast(table, (*common[:axis], piece.shape[axis], *common[axis + 1 :]))
        for table, piece in zip(tables, concat.args[0].args, strict=True)
    ]
    return graph.call(op.concat, parts, axis=axis)


def are_equal(graph: Graph, first: Node, second: Node) -> bool:
    """Exporters give each use of a table its own copy of the constants."""

    @recursive
    def compare(a: Node, b: Node) -> Walk[bool]:
        if a is b or a.op != b.op or a.op == "leaf" or len(a.args) != len(b.args):
            return a is b
        if a.op == "const":
            return a.dtype == b.dtype and np.array_equal(a.array, b.array)
        for pair in zip(a.args, b.args, strict=True):
            if not (yield pair):
                return False
        return graph.rebuild(a, b.args) is b

    return compare(first, second)


def is_outer_product(node: Node) -> bool:
    """Angles are such a product, of positions and frequencies."""
    is_product = node.op == "matmul" and min(factor.rank for factor in node.args) > 1
    return is_product and node.args[0].shape[-1] == 1


def computed_at_load(graph: Graph, table: Node, length: Extent) -> Node:
    """The first rows of the longest table, if each row depends on its own position alone."""
    longest = graph.upper_bound(length) or 0
    nodes = [node for node in post_order([table]) if node.is_tensor and not node.is_fixed]
    if not 0 < longest <= _MOST_POSITIONS or not all(_is_by_position(n, length) for n in nodes):
        return table
    new: dict[Node, Node] = {}

    def at_longest(node: Node) -> Node:
        if node.op == "tuple":
            return graph.rebuild(node, list(map(at_longest, node.args)))
        return new.get(node, node)

    for node in nodes:
        shape = tuple(longest if extent == length else extent for extent in node.shape)
        if node.op == "arange":
            new[node] = graph.arange(longest, node.dtype)
        elif node.op in ("reshape", "broadcast_to"):
            view = graph.reshape if node.op == "reshape" else graph.broadcast
            new[node] = view(at_longest(node.args[0]), shape)
        else:
            new[node] = graph.rebuild(node, list(map(at_longest, node.args)))
    return graph.slice(new[table], table.shape.index(length), 0, length) if nodes else table


def _is_by_position(node: Node, length: Extent) -> bool:
    """Whether one axis of `node` runs over positions, and its op keeps them apart."""
    if [extent for extent in node.shape if not isinstance(extent, int)] != [length]:
        return False
    axis, source = node.shape.index(length), node.args[0] if node.args else node
    if node.op == "arange":
        return (source.number, node.args[2].number) == (0, 1)
    if node.op == "reshape" and length in source.shape:
        before = source.shape[: source.shape.index(length)]
        return sizes.product(before) == sizes.product(node.shape[:axis])
    if node.op in ("concat", "take"):
        return node.attrs.axis in (-1, node.rank - 1) and axis < node.rank - 1
    if node.op == "strided_slice":
        axes = [each.number for each in node.args[1].args]
        return axis not in axes and all(arg.is_fixed for arg in node.args[1:])
    if node.op in ops.ELEMENTWISE:
        return all(arg.is_tensor or arg.is_fixed for arg in node.args)
    return node.op in ("permute_dims", "broadcast_to")


def _without_products(graph: Graph, table: Node) -> Node:
    """Each outer product becomes a multiplication, which broadcasts can pass."""
    new: dict[Node, Node] = {}
    for node in post_order([table]):
        args = [new[arg] for arg in node.args]
        if is_outer_product(node):
            new[node] = graph.call(op.multiply, *(graph.cast(arg, node.dtype) for arg in args))
        else:
            new[node] = graph.rebuild(node, args)
    return new[table]

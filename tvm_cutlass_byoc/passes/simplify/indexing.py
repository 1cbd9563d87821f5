"""Gathers whose indices are known become views, and comparisons of indices are decided."""

from tvm import relax

from ...graph import Extent, Extents, Graph, Node, ops, rule, sizes
from .ramps import Ramp, combine, ramp_of, row_major


@rule("take")
def take_as_slice(graph: Graph, node: Node) -> Node | None:
    """take(table, arange(n))  ->  table[:n], and take(x, 0, axis=1)  ->  reshape(x[:, :1])"""
    x, indices = node.args
    if node.attrs.axis is None:
        return None
    axis = node.attrs.axis % x.rank
    if indices.is_tensor:
        ramp = ramp_of(indices)
    else:
        ramp = None if indices.number is None else Ramp(indices.number, ())
    if ramp is None or ramp.start < 0:
        return None
    shape = tuple(size if step else 1 for size, step in zip(indices.shape, ramp.steps, strict=True))
    count, length = sizes.product(shape), x.shape[axis]
    end = ramp.start + count if isinstance(count, int) else count if ramp.start == 0 else None
    if ramp.steps != row_major(shape) or end is None:
        return None
    # A view would read past a table that is too short, where a take is clamped.
    most, least = graph.upper_bound(end), graph.lower_bound(length)
    is_within = end == length or (most is not None and most <= least)
    is_static = isinstance(end, int) and isinstance(length, int)
    if not (is_within and (is_static or node.attrs.mode == "fast")):
        return None
    rows = graph.slice(x, axis, ramp.start, end)
    rows = graph.reshape(rows, x.shape[:axis] + shape + x.shape[axis + 1 :])
    return graph.broadcast(rows, node.shape)


@rule("take")
def take_by_given_indices(graph: Graph, node: Node) -> Node | None:
    """take(table, reshape(int32(ids)))  ->  reshape(take(table, ids)), which a norm can read"""
    table, indices = node.args
    if node.attrs.mode != "fast" or node.attrs.axis != 0 or not indices.is_tensor:
        return None
    given = ops.under(indices, "reshape")
    if given.op == "astype" and (given.args[0].dtype, given.dtype) == ("int64", "int32"):
        return graph.reshape(graph.rebuild(node, [table, given.args[0]]), node.shape)
    return None


@rule("index_tensor")
def index_as_reshape(graph: Graph, node: Node) -> Node | None:
    """mask[arange(b)[:, None, None, None], arange(s)]  ->  reshape(mask, [b, 1, 1, s])"""
    x, indices = node.args
    if indices.op != "tuple" or len(indices.args) != x.rank:
        return None
    return _gather_as_view(graph, x, list(indices.args), node.shape)


@rule("gather_nd")
def gather_nd_as_reshape(graph: Graph, node: Node) -> Node | None:
    """ONNX spells such a reshape with the indices stacked along a last axis."""
    x, indices = node.args
    if node.attrs.batch_dims or indices.shape[-1] != x.rank:
        return None
    if indices.op == "concat" and indices.attrs.axis in (-1, indices.rank - 1):
        columns = list(indices.args[0].args)
    elif indices.op == "const":
        columns = [graph.const(indices.array[..., [i]], indices.dtype) for i in range(x.rank)]
    else:
        return None
    if len(columns) != x.rank or any(column.shape[-1] != 1 for column in columns):
        return None
    columns = [graph.reshape(column, node.shape) for column in columns]
    return _gather_as_view(graph, x, columns, node.shape)


@rule("take", "gather_elements", "strided_slice")
def select_from_uniform(graph: Graph, node: Node) -> Node | None:
    """Any selection from a tensor of one value, such as default token types, is that value."""
    x = ops.under(node.args[0], "broadcast_to")
    if x.op != "const" or x.dtype not in ("bool", "int32", "int64") or 0 in x.shape:
        return None
    if node.op == "take" and node.attrs.mode == "nan":
        return None
    values = x.array.ravel()
    return graph.full(values[0], node.shape, x.dtype) if (values == values[0]).all() else None


@rule("strided_slice")
def simplify_slice(graph: Graph, node: Node) -> Node | None:
    """x[:]  ->  x, a static slice of a constant is taken, and [0, 1, 2, ...][:s]  ->  arange(s)"""
    x = node.args[0]
    axes, begins, ends, *rest = ([each.number for each in arg.args] for arg in node.args[1:])
    steps = rest[0] if rest else [1] * len(axes)
    if min(axes, default=0) < 0:  # TVM cannot lower those on a dynamic shape.
        from_start = relax.Tuple([sizes.to_expr(axis % x.rank) for axis in axes])
        return graph.rebuild(node, [x, graph.add(from_start), *node.args[2:]])
    if not axes or any(step != 1 for step in steps):
        return None
    if x.shape == node.shape and not any(begin != 0 for begin in begins):
        return x
    if x.op != "const":
        return None
    if None not in (*begins, *ends):
        index = [slice(None)] * x.rank
        for axis, begin, end in zip(axes, begins, ends, strict=True):
            index[axis] = slice(begin, end)
        array = x.array[tuple(index)]
        return graph.const(array, x.dtype) if array.shape == node.shape else None
    counts_up = len(sizes.squeezed(x.shape)) == 1 and ramp_of(x) == Ramp(0, row_major(x.shape))
    if counts_up and all(begin == 0 for begin in begins):
        return graph.reshape(graph.arange(sizes.product(node.shape), x.dtype), node.shape)
    return None


@rule("greater_equal")
def decide_comparison(graph: Graph, node: Node) -> Node | None:
    """arange(s) >= 0  ->  True"""
    gap = combine(node, sign=-1)
    if gap and all(isinstance(step, int) and step >= 0 for step in (gap.start, *gap.steps)):
        return graph.full(True, node.shape, "bool")
    return None


def _gather_as_view(graph: Graph, x: Node, indices: list[Node], result: Extents) -> Node | None:
    """`x` reshaped and broadcast to `result`, if `indices` walk each of its axes in order."""
    shape: list[Extent] = [1] * len(result)
    last = -1
    for size, index in zip(x.shape, indices, strict=True):
        ramp = ramp_of(index)
        if ramp is None or ramp.start != 0:
            return None
        steps = ramp.padded(len(result)).steps
        moving = [axis for axis, step in enumerate(steps) if step]
        if size == 1 and not moving:
            continue
        if len(moving) != 1:
            return None
        (axis,) = moving
        if steps[axis] != 1 or result[axis] != size or axis <= last:
            return None
        shape[axis], last = size, axis
    return graph.broadcast(graph.reshape(x, tuple(shape)), result)


RULES = (
    select_from_uniform,
    take_as_slice,
    take_by_given_indices,
    index_as_reshape,
    gather_nd_as_reshape,
    simplify_slice,
    decide_comparison,
)

"""Relay's own rules for reshapes, slices, splits and the axes of reductions."""

import itertools
from collections.abc import Sequence

from ..tracing import layout, limits
from ..tracing.dimensions import Dim, Shape, at_most, axis_in, exact_quotient, plain
from ..tracing.source import SourceOp
from ..tracing.values import Value

_COPY, _INFER, _COPY_REST, _MERGE_TWO, _SPLIT_IN_TWO = 0, -1, -2, -3, -4
_END = limits.DIMENSION


def reshape(node: SourceOp, x: Value, codes: Sequence[Dim]) -> Value:
    return layout.reshape(x, _decode(x.shape, codes, node.attrs.integer("allowzero", 0)))


def reverse_reshape(node: SourceOp, x: Value) -> Value:
    return layout.reshape(x, _decode(x.shape[::-1], node.attrs.boxed("newshape")[::-1], 0)[::-1])


def reshape_like(node: SourceOp, x: Value, like: Value) -> Value:
    def span(side: str) -> slice:
        return slice(node.attrs.integer(f"{side}_begin", 0), node.attrs.boxed(f"{side}_end"))

    shape = list(x.shape)
    shape[span("lhs")] = like.shape[span("rhs")]
    return layout.reshape(x, shape)


def expand_dims(node: SourceOp, x: Value, axis: int) -> Value:
    axis = axis_in(len(x.shape) + 1, axis)
    limits.check("The number of new axes", node.attrs.integer("num_newaxis"), limits.RANK)
    return layout.expand_dims(x, range(axis, axis + node.attrs.integer("num_newaxis")))


def strided_slice(node: SourceOp, x: Value, *bounds: Sequence[Dim | None]) -> Value:
    """`bounds` are the begins, the ends and the steps; each list may stop early."""
    axes = node.attrs.boxed("axes")
    is_by_size = node.attrs.one_of("slice_mode", "end", "size") == "size"
    windows = itertools.zip_longest(*bounds)
    for axis, (begin, end, step) in zip(axes or range(len(x.shape)), windows, strict=False):
        step = 1 if step is None else step
        begin = begin if begin is not None else 0 if step > 0 else _END
        if is_by_size:
            step, end = 1, None if end is None or at_most(end, -1) else plain(begin + end)
        end = end if end is not None else _END if step > 0 else 0
        x = layout.slice_axis(x, axis, begin, end, step)
    return x


def slice_like(node: SourceOp, x: Value, like: Value) -> Value:
    for axis in node.attrs.boxed("axes") or range(min(len(x.shape), len(like.shape))):
        axis = axis_in(len(x.shape), axis)
        x = layout.slice_axis(x, axis, 0, like.shape[axis])
    return x


def split(node: SourceOp, x: Value) -> list[Value]:
    axis, cuts = node.attrs.integer("axis"), node.attrs.boxed("indices_or_sections")
    if isinstance(cuts, int):
        limits.check("The number of parts of a split", cuts, limits.NODES)
        lengths = [exact_quotient(x.shape[axis], cuts)] * cuts
    else:
        lengths = [end - begin for begin, end in itertools.pairwise([0, *cuts, x.shape[axis]])]
    return list(layout.split(x, lengths, axis))


def reduced_axes(node: SourceOp, x: Value) -> list[int]:
    rank = len(x.shape)
    named = [axis_in(rank, axis) for axis in node.attrs.boxed("axis") or ()]
    excludes = bool(node.attrs.integer("exclude"))
    return [axis for axis in range(rank) if not named or (axis in named) != excludes]


def _decode(shape: Shape, codes: Sequence[Dim], allow_zero: int) -> list[Dim]:
    """The new shape, with at most a -1 left in it."""
    result: list[Dim] = []
    rest, pending = list(shape), list(codes)
    while pending:
        code = pending.pop(0)
        if code == _COPY and not allow_zero:
            result.append(rest.pop(0))
        elif code == _COPY_REST:
            result, rest = result + rest, []
        elif code == _MERGE_TWO:
            result.append(rest.pop(0) * rest.pop(0))
        elif code == _SPLIT_IN_TWO:
            size, first, second = rest.pop(0), pending.pop(0), pending.pop(0)
            result.append(exact_quotient(size, second) if first == _INFER else first)
            result.append(exact_quotient(size, first) if second == _INFER else second)
        else:
            result, rest = [*result, code], rest[1:]
    return result

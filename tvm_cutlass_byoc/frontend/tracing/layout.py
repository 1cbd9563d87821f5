"""Ops that move elements without changing them."""

import itertools
from collections.abc import Sequence

import numpy as np

from . import dimensions, limits, ramps
from .dimensions import Dim, SizeSymbol, at_most, axis_in, is_static, plain, product, require_equal
from .values import (
    FOLD_LIMIT,
    SHAPE_LIMIT,
    Tensor,
    Value,
    common_dtype,
    constant,
    foldable,
    is_float,
)

VIEWS = ("reshape", "permute_dims", "broadcast_to", "strided_slice")


def reshape(x: Value, dims: Sequence[Dim]) -> Value:
    """One of `dims` may be -1, for the size that is left."""
    target = [plain(dim) for dim in dims]
    if -1 in target:
        rest = product([dim for dim in target if dim != -1])
        target[target.index(-1)] = dimensions.exact_quotient(product(x.shape), rest)
    shape = tuple(target)
    require_equal(product(x.shape), product(shape))
    if isinstance(x, Tensor) and x.op == "reshape":
        (x,) = x.operands
    if shape == x.shape:
        return x
    if arrays := foldable(x):
        return constant(arrays[0].reshape(shape), x.dtype)
    if 0 in shape and is_static(*shape):  # Relax would read the 0 as "keep this size".
        return constant(np.zeros(shape), x.dtype)
    return Tensor("reshape", (x,), shape, x.dtype)


def expand_dims(x: Value, axes: Sequence[int]) -> Value:
    shape = list(x.shape)
    for axis in sorted(axis_in(len(x.shape) + len(axes), axis) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Value, axes: Sequence[int] | None) -> Value:
    if axes is None:
        if not is_static(*x.shape):
            raise ValueError("without axes, the rank of its result depends on a dynamic size")
        return reshape(x, [dim for dim in x.shape if dim != 1])
    dropped = {axis_in(len(x.shape), axis) for axis in axes}
    for axis in dropped:
        require_equal(x.shape[axis], 1)
    return reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


def flatten(x: Value, axis: int) -> Value:
    return reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    identity = list(range(len(x.shape)))
    order = [axis_in(len(identity), axis) for axis in axes] if axes else identity[::-1]
    if sorted(order) != identity:
        raise ValueError(f"{order} is not an order of {len(identity)} axes")
    if isinstance(x, Tensor) and x.op == "permute_dims":
        order, x = [x.attrs["axes"][axis] for axis in order], x.operands[0]
    if order == identity:
        return x
    if arrays := foldable(x):
        return constant(arrays[0].transpose(order), x.dtype)
    shape = tuple(x.shape[axis] for axis in order)
    return Tensor("permute_dims", (x,), shape, x.dtype, {"axes": order})


def rearranged(x: Value, given: str, wanted: str) -> Value:
    """From one layout to another, such as "NHWC" to "NCHW"."""
    if sorted(given) != sorted(wanted):
        raise ValueError(f"the layout {given} is not supported")
    return transpose(x, list(map(given.index, wanted)))


def swap_axes(x: Value, a: int, b: int) -> Value:
    order = list(range(len(x.shape)))
    order[a], order[b] = order[b], order[a]
    return transpose(x, order)


def swap_last_axes(x: Value) -> Value:
    return transpose(x, [*range(len(x.shape) - 2), -1, -2])


def broadcast_to(x: Value, dims: Sequence[Dim]) -> Value:
    """Either side may hold the 1s."""
    shape = dimensions.broadcast(x.shape, tuple(plain(dim) for dim in dims))
    if product(shape) == product(x.shape):
        return reshape(x, shape)
    if (arrays := foldable(x)) and is_static(*shape) and product(shape) <= SHAPE_LIMIT:
        return constant(np.broadcast_to(arrays[0], shape), x.dtype)
    return Tensor("broadcast_to", (unbroadcast(x),), shape, x.dtype)


def unbroadcast(x: Value) -> Value:
    return x.operands[0] if isinstance(x, Tensor) and x.op == "broadcast_to" else x


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    rank = max(len(x.shape), len(repeats))
    shape = (1,) * (rank - len(x.shape)) + x.shape
    x = reshape(x, shape)
    for axis, count in enumerate((1,) * (rank - len(repeats)) + tuple(repeats)):
        x = _copies(x, axis, count, inner=False)
    return x


def repeat(x: Value, count: Dim, axis: int) -> Value:
    return _copies(x, axis_in(len(x.shape), axis), count, inner=True)


def concat(parts: Sequence[Value], axis: int) -> Value:
    first, dtype = parts[0], common_dtype(*parts)
    axis = axis_in(len(first.shape), axis)
    for part in parts:
        for index, (a, b) in enumerate(zip(first.shape, part.shape, strict=True)):
            if index != axis:
                require_equal(a, b)
    shape = _with_dim(first, axis, sum(part.shape[axis] for part in parts))
    parts = [part for part in parts if part.shape[axis] != 0] or [first]
    if len(parts) == 1:
        return parts[0]
    if (arrays := foldable(*parts)) and product(shape) <= FOLD_LIMIT:
        return constant(np.concatenate(arrays, axis), dtype)
    return Tensor("concat", tuple(parts), shape, dtype, {"axis": axis})


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([expand_dims(part, [axis]) for part in parts], axis)


def pad(x: Value, axis: int, widths: Sequence[Dim], value: Value) -> Value:
    """`widths` go before and after; a negative one crops."""
    shapes = (_with_dim(x, axis, dimensions.maximum(width, 0)) for width in widths)
    before, after = (broadcast_to(reshape(value, ()), shape) for shape in shapes)
    x = concat([before, x, after], axis)
    crop = [dimensions.maximum(-width, 0) for width in widths]
    return _window(x, axis, crop[0], plain(x.shape[axis] - crop[1]), 1)


def split(x: Value, lengths: Sequence[Dim], axis: int) -> tuple[Value, ...]:
    require_equal(plain(sum(lengths)), x.shape[axis])
    edges = [plain(edge) for edge in itertools.accumulate(lengths, initial=0)]
    return tuple(_window(x, axis, *pair, 1) for pair in itertools.pairwise(edges))


def slice_axis(x: Value, axis: int, begin: Dim, end: Dim, step: int = 1) -> Value:
    """`x[begin:end:step]` along one axis, by Python's rules."""
    size = x.shape[axis_in(len(x.shape), axis)]
    if not is_static(step) or step == 0:
        raise ValueError(f"a slice cannot have the step {step}")
    if step < 0:
        return slice_axis(flip(x, axis), axis, -1 - begin, -1 - end, -step)
    first = _position(begin, size)
    if isinstance(end, SizeSymbol) and is_static(size) and first == 0 and step == 1:
        return _prefix(x, axis, end)
    return _window(x, axis, first, dimensions.maximum(first, _position(end, size)), step)


def select(x: Value, axis: int, index: Dim) -> Value:
    """`x[index]` along one axis."""
    size = x.shape[axis]
    first = plain(index + size if at_most(index, -1) else index)
    if at_most(first, -1) or at_most(size, first):
        raise ValueError(f"the index {index} is outside an axis of size {size}")
    return squeeze(_window(x, axis, first, plain(first + 1), 1), [axis])


def flip(x: Value, axis: int) -> Value:
    axis = axis_in(len(x.shape), axis)
    if arrays := foldable(x):
        return constant(np.flip(arrays[0], axis), x.dtype)
    return Tensor("flip", (x,), x.shape, x.dtype, {"axis": axis})


def _position(index: Dim, size: Dim) -> Dim:
    if is_static(index) and abs(index) >= limits.DIMENSION:  # How exporters spell "to the end".
        return size if index > 0 else 0
    if at_most(0, index):
        return dimensions.minimum(plain(index), size)
    if at_most(index, -1):
        return dimensions.maximum(plain(index + size), 0)
    raise ValueError(f"the slice bound {index} may count from either end")


def _prefix(table: Value, axis: int, length: SizeSymbol) -> Value:
    """`positions[:length]`. Its length must stay `length`, or it would match no other tensor."""
    axis = axis_in(len(table.shape), axis)
    size, shape = table.shape[axis], _with_dim(table, axis, length)
    if length.bounds and length.bounds[1] > size:
        raise ValueError(f"{length} may reach {length.bounds[1]}, but the model allows {size}")
    ramp = ramps.ramp_of(table)
    if ramp and not any(ramp.steps):
        return broadcast_to(constant(ramp.start, table.dtype), shape)
    if ramp and product(table.shape) == size:
        attrs = {"start": ramp.start, "step": ramp.steps[axis]}
        return reshape(Tensor("arange", (), (length,), table.dtype, attrs), shape)
    if length.bounds:
        return _window(table, axis, 0, length, 1)
    if not is_float(table.dtype):
        raise ValueError(f"{length} needs a range in `shapes`, up to {size}")
    # Nothing keeps `length` within the table. Reading past it gives NaN, not wild memory.
    rows = Tensor("arange", (), (length,), "int64", {"start": 0, "step": 1})
    return Tensor("take", (table, rows), shape, table.dtype, {"axis": axis, "mode": "nan"})


def _window(x: Value, axis: int, begin: Dim, end: Dim, step: int) -> Value:
    axis = axis_in(len(x.shape), axis)
    shape = _with_dim(x, axis, (end - begin + step - 1) // step)
    if shape == x.shape:
        return x
    if (arrays := foldable(x)) and is_static(begin, end):
        return constant(arrays[0][(slice(None),) * axis + (slice(begin, end, step),)], x.dtype)
    if isinstance(x, Tensor) and x.op == "concat" and x.attrs["axis"] == axis:
        offset = 0
        for part in x.operands:
            if (offset, part.shape, step) == (begin, shape, 1):
                return part
            offset = plain(offset + part.shape[axis])
    attrs = {"axis": axis, "begin": begin, "end": end, "step": step}
    return Tensor("strided_slice", (x,), shape, x.dtype, attrs)


def _copies(x: Value, axis: int, count: Dim, inner: bool) -> Value:
    """Repeat each element along `axis` if `inner`, else the whole axis."""
    if x.shape[axis] == 1:
        return broadcast_to(x, _with_dim(x, axis, count))
    spread = expand_dims(x, [axis + inner])
    copies = broadcast_to(spread, _with_dim(spread, axis + inner, count))
    return reshape(copies, _with_dim(x, axis, x.shape[axis] * count))


def _with_dim(x: Value, axis: int, dim: Dim) -> dimensions.Shape:
    axis = axis_in(len(x.shape), axis)
    return (*x.shape[:axis], plain(dim), *x.shape[axis + 1 :])

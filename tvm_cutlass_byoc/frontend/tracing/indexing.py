"""Ops that make indices, or read and write through them."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import sympy

from . import dimensions, layout, ramps
from .dimensions import Dim, SizeSymbol, at_most, axis_in, is_static, plain, product
from .elementwise import apply, cast, smallest, where
from .values import (
    FOLD_LIMIT,
    Constant,
    Tensor,
    Value,
    constant,
    foldable,
    is_float,
    made_by,
    scalar,
)

_FINEST_STEP = 1024  # A dynamic range counts in whole multiples of its inverse.


def arange(start: Dim, end: Dim, step: Dim, dtype: str) -> Value:
    if not isinstance(step, int | float) or step == 0:
        raise ValueError(f"a range cannot have the step {step}")
    if all(isinstance(bound, int | float) for bound in (start, end)):
        count = max(math.ceil((end - start) / step), 0)
    else:
        top, bottom = ((_exact(end) - _exact(start)) / _exact(step)).as_numer_denom()
        count = dimensions.maximum(plain((top + bottom - 1) // bottom), 0)
    if is_static(count) and count <= FOLD_LIMIT:
        return constant(start + step * np.arange(count), dtype)
    if is_float(dtype):
        steps = apply("multiply", cast(arange(0, count, 1, "int64"), dtype), step)
        first = start if isinstance(start, int | float) else cast(constant(start, "int64"), dtype)
        return apply("add", steps, first)
    return Tensor("arange", (), (count,), dtype, {"start": start, "step": step})


def arange_between(start: Value, end: Value, step: Value, dtype: str) -> Value:
    # A range of floats up to a dynamic size is spelled with a cast of that size.
    first, last, stride = (scalar((made_by(x, "astype") or [x])[0]) for x in (start, end, step))
    if not is_float(end.dtype) or isinstance(end, Constant):
        return arange(first, last, stride, dtype)
    if first != int(first) or stride != int(stride):
        raise ValueError("a range up to a dynamic size must count whole numbers")
    return arange(int(first), last, int(stride), dtype)


def take(x: Value, indices: Value, axis: int, mode: str) -> Value:
    """`mode` is "wrap" where negative indices count from the end, or "clip"."""
    axis = axis_in(len(x.shape), axis)
    size = x.shape[axis]
    if signed := _before_wrapping(indices, size):
        indices, mode = signed, "wrap"
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if isinstance(indices, Constant) and not indices.is_symbolic and is_static(size):
        within = indices.array % size if mode == "wrap" else indices.array.clip(0, size - 1)
        indices, mode = constant(within, indices.dtype), "clip"
        if (arrays := foldable(x)) and product(shape) <= FOLD_LIMIT:
            return constant(np.take(arrays[0], indices.array, axis), x.dtype)
    if (run := ramps.run_of(indices)) and (rows := _rows(x, axis, run, mode)):
        rows = layout.reshape(rows, (*x.shape[:axis], *run.shape, *x.shape[axis + 1 :]))
        return layout.broadcast_to(rows, shape)
    if (source := made_by(indices, "astype")) and source[0].dtype in ("int32", "int64"):
        (indices,) = source
    return Tensor("take", (x, indices), shape, x.dtype, {"axis": axis, "mode": mode})


def checked_take(x: Value, indices: Value, axis: int, mode: str) -> Value:
    check_within(indices, x.shape[axis], allows_negative=mode == "wrap")
    return take(x, indices, axis, mode)


def check_within(indices: Value, size: Dim, allows_negative: bool = True) -> None:
    """Refuse fixed indices outside an axis, which `take` would wrap or clip in silence."""
    source = layout.unbroadcast(indices)
    if isinstance(source, Constant) and source.array.size and not source.is_symbolic:
        low, high = int(source.array.min()), int(source.array.max())
        if at_most(size, high) or at_most(low + 1, -size if allows_negative else 0):
            raise ValueError(f"an index is outside an axis of size {size}")


def is_within(indices: Value, size: Dim) -> Value:
    return apply("logical_and", apply("greater_equal", indices, 0), apply("less", indices, size))


def gather_nd(x: Value, coordinates: Sequence[Value], batch_dims: int, axis: int = 0) -> Value:
    """`x[*batch, *coordinates]` from `axis` on, as one `take` from those axes flattened."""
    shape = dimensions.broadcast(*(coordinate.shape for coordinate in coordinates))
    batch = [along(index, len(shape), x.shape[axis + index]) for index in range(batch_dims)]
    end = axis + batch_dims + len(coordinates)
    flat = layout.broadcast_to(flat_index([*batch, *coordinates], x.shape[axis:end]), shape)
    rows = layout.reshape(x, (*x.shape[:axis], product(x.shape[axis:end]), *x.shape[end:]))
    return take(rows, flat, axis, "wrap")


def flat_index(coordinates: Sequence[Value], shape: Sequence[Dim]) -> Value:
    """The row-major position in `shape`. Negative coordinates count from the end."""
    flat = None
    for coordinate, size in zip(coordinates, shape, strict=True):
        check_within(coordinate, size)
        index = cast(coordinate, "int64")
        index = index if ramps.is_natural(index) else apply("floor_mod", index, size)
        flat = apply("add", apply("multiply", flat, size), index) if flat else index
    assert flat is not None
    return flat


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    axis = axis_in(len(x.shape), axis)
    if not (uniform := smallest(x)).shape:  # Such as a buffer of default token types.
        return layout.broadcast_to(uniform, indices.shape)
    # Leading axes that all use the same indices stay out of the index arithmetic.
    small = layout.broadcast_to(layout.unbroadcast(indices), (1,) * len(x.shape))
    is_shared = (small.shape[i] == 1 and indices.shape[i] == x.shape[i] for i in range(axis))
    first = sum(itertools.takewhile(bool, is_shared))
    shape = indices.shape[first:]
    coordinates = [along(index, len(shape), dim) for index, dim in enumerate(shape)]
    coordinates[axis - first] = layout.broadcast_to(
        layout.reshape(small, small.shape[first:]), shape
    )
    return gather_nd(x, coordinates, 0, first)


def unstack(x: Value, axis: int) -> list[Value]:
    return [layout.squeeze(part, [axis]) for part in layout.split(x, [1] * x.shape[axis], axis)]


def triangle(x: Value, diagonal: Dim, upper: bool) -> Value:
    rows, columns = x.shape[-2:]
    edge = layout.reshape(arange(diagonal, plain(rows + diagonal), 1, "int64"), (rows, 1))
    kept = apply("greater_equal" if upper else "less_equal", along(1, 2, columns), edge)
    if x.dtype == "bool":
        return apply("logical_and", kept, x)
    return where(kept, x, constant(0, x.dtype))


def one_hot(indices: Value, depth: Dim, axis: int, on: Value, off: Value) -> Value:
    rank = len(indices.shape) + 1
    spread = layout.expand_dims(cast(indices, "int64"), [axis])
    return where(apply("equal", spread, along(axis_in(rank, axis), rank, depth)), on, off)


def along(axis: int, rank: int, size: Dim) -> Value:
    """0, 1, 2, ... along one axis of `rank`."""
    shape = [size if index == axis else 1 for index in range(rank)]
    return layout.reshape(arange(0, size, 1, "int64"), shape)


def _exact(number: Dim) -> sympy.Expr:
    if isinstance(number, float) and number * _FINEST_STEP % 1:
        raise ValueError(f"the length of a dynamic range depends on how {number} is rounded")
    return sympy.Rational(number) if isinstance(number, float) else sympy.sympify(number)


def _before_wrapping(indices: Value, size: Dim) -> Value | None:
    """The `i` of `where(i < 0, i + size, i)`, which Relay's ONNX frontend puts before a take."""
    if not (choice := made_by(indices, "where")):
        return None
    test, shifted, signed = choice
    for operands, number in ((made_by(test, "less"), 0), (made_by(shifted, "add"), size)):
        arrays = foldable(*operands[1:])
        if not (arrays and operands[0] is signed and arrays[0].tolist() == number):
            return None
    return signed


def _rows(x: Value, axis: int, run: ramps.Run, mode: str) -> Value | None:
    """The slice of `x` that consecutive indices pick, if they stay within it."""
    size, count = x.shape[axis], product(run.shape)
    first = plain(run.first + size) if mode == "wrap" and at_most(run.first, -count) else run.first
    if at_most(0, first) and at_most(first + count, size):
        return layout.slice_axis(x, axis, first, plain(first + count))
    if is_static(first, size) and first >= 0 and isinstance(count, SizeSymbol):
        return layout.slice_axis(layout.slice_axis(x, axis, first, size), axis, 0, count)
    return None

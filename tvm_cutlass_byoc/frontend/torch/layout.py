"""The rows of the ATen table for ops that make a tensor, or move its elements."""

import functools
from collections.abc import Sequence
from typing import Any

from ..tracing import indexing, layout, resizing
from ..tracing.dimensions import Dim, axis_in, is_static, minimum, plain, product
from ..tracing.elementwise import apply, fill
from ..tracing.limits import DIMENSION
from ..tracing.values import Value, foldable, is_float
from .sites import Converter, Site, each


def _view(site: Site, x: Value, shape: Any = None) -> Value:
    if x.dtype != site.dtype:
        raise ValueError("it reinterprets bits")
    return x if shape is None else layout.reshape(x, shape)


def _flatten(site: Site, x: Value, start_dim: int, end_dim: int) -> Value:
    shape = x.shape or (1,)
    first, end = axis_in(len(shape), start_dim), axis_in(len(shape), end_dim) + 1
    return layout.reshape(x, (*shape[:first], product(shape[first:end]), *shape[end:]))


def _unflatten(site: Site, x: Value, dim: int, sizes: Sequence[Dim]) -> Value:
    dim = axis_in(len(x.shape), dim)
    return layout.reshape(x, (*x.shape[:dim], *sizes, *x.shape[dim + 1 :]))


def _squeeze(site: Site, x: Value, dim: Any = None) -> Value:
    axes = range(len(x.shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    return layout.squeeze(x, [axis for axis in axes if x.shape and x.shape[axis] == 1])


def _expand(site: Site, x: Value, sizes: Sequence[Dim]) -> Value:
    return layout.broadcast_to(x, [1 if size == -1 else size for size in sizes])


def _transpose(site: Site, x: Value, a: int = 0, b: int = -1) -> Value:
    return layout.swap_axes(x, a, b) if x.shape else x


def _slice(
    site: Site, x: Value, dim: int = 0, start: Dim = None, end: Dim = None, step: int = 1
) -> Value:
    return layout.slice_axis(x, dim, start or 0, DIMENSION if end is None else end, step)


def _split(site: Site, x: Value, lengths: Any, dim: int = 0) -> Sequence[Value]:
    if not isinstance(lengths, list | tuple):
        whole = len(site.node.meta["val"]) - 1
        lengths = [*[lengths] * whole, plain(x.shape[dim] - lengths * whole)]
    return layout.split(x, lengths, dim)


def _chunk(site: Site, x: Value, count: int, dim: int = 0) -> Sequence[Value]:
    return _split(site, x, plain((x.shape[dim] + count - 1) // count), dim)


def _concat(site: Site, parts: Sequence[Value], dim: int = 0) -> Value:
    """PyTorch skips an empty vector, whatever the rank of the others."""
    parts = [part for part in parts if part.shape != (0,)] or parts
    return layout.concat([site.tensor(part) for part in parts], dim)


def _pad(
    site: Site, x: Value, widths: Sequence[Dim], mode: str = "constant", value: float | None = None
) -> Value:
    mode = "wrap" if mode == "circular" else mode
    value = 0 if value is None else value
    for index in range(0, len(widths), 2):
        x = resizing.pad(x, -1 - index // 2, widths[index : index + 2], mode, site.tensor(value))
    return x


def _roll(site: Site, x: Value, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return layout.reshape(_roll(site, layout.reshape(x, [-1]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        if is_static(shift, size):
            x = layout.concat(layout.split(x, [size - shift % size, shift % size], dim)[::-1], dim)
        else:
            x = indexing.take(x, indexing.arange(-shift, size - shift, 1, "int64"), dim, "wrap")
    return x


def _diagonal(site: Site, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    pair = [axis_in(len(x.shape), axis) for axis in (dim1, dim2)]
    x = layout.transpose(x, [axis for axis in range(len(x.shape)) if axis not in pair] + pair)
    firsts = max(-offset, 0), max(offset, 0)
    count = minimum(x.shape[-2] - firsts[0], x.shape[-1] - firsts[1])
    coordinates = [indexing.arange(first, first + count, 1, "int64") for first in firsts]
    return indexing.gather_nd(x, coordinates, 0, len(x.shape) - 2)


def _unfold(site: Site, x: Value, dim: int, size: Dim, step: int) -> Value:
    dim = axis_in(len(x.shape), dim)
    starts = indexing.along(0, 2, plain((x.shape[dim] - size) // step + 1))
    positions = apply("add", apply("multiply", starts, step), indexing.along(1, 2, size))
    order = [axis for axis in range(len(x.shape) + 1) if axis != dim + 1]
    return layout.transpose(indexing.take(x, positions, dim, "clip"), [*order, dim + 1])


def _strided(
    site: Site, x: Value, sizes: Sequence[Dim], strides: Sequence[Dim], storage_offset: Dim
) -> Value:
    """The strides count elements of PyTorch's storage, so `x` must fill that in some order."""
    traced = site.traced(0)
    order = list(traced.dim_order())
    if traced.storage_offset() != 0 or not traced.permute(order).is_contiguous():
        raise ValueError("it reads the storage round a slice")
    positions = site.tensor(storage_offset or 0, "int64")
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        steps = apply("multiply", indexing.along(axis, len(sizes), size), stride)
        positions = apply("add", positions, steps)
    indexing.check_within(positions, product(x.shape))
    return indexing.take(layout.reshape(layout.transpose(x, order), [-1]), positions, 0, "clip")


def _arange(site: Site, end: Any, start: Any = 0, step: Any = 1) -> Value:
    start, end, step = (
        int(x) if isinstance(x, float) and x % 1 == 0 else x for x in (start, end, step)
    )
    # Whole floats are counted in integers, and rounded once.
    is_whole = is_float(site.dtype) and not any(isinstance(x, float) for x in (start, end, step))
    return indexing.arange(start, end, step, "int64" if is_whole else site.dtype)


def _fills(names: str, value: float) -> dict[str, Converter]:
    """As `zeros(size)`, `zeros_like(x)` and `x.new_zeros(size)`."""

    def convert(site: Site, like: Any = None, size: Any = None, fill_value: Any = value) -> Value:
        return fill(like.shape if size is None else size, site.tensor(fill_value))

    return each(" ".join(f"{name} {name}_like new_{name}" for name in names.split()), convert)


def _dropout(site: Site, x: Value, rate: float, is_training: bool) -> Value:
    if is_training and rate:
        raise ValueError("it is random even in eval mode; pass it training=self.training")
    return x


def _number(site: Site, x: Value) -> Any:
    """`x.item()`. A number that depends on the data stays a tensor."""
    arrays = foldable(x)
    return arrays[0].item() if arrays else layout.reshape(x, ())


CONVERTERS: dict[str, Converter] = {
    **each(
        "alias positive clone contiguous detach lift_fresh_copy to _to_copy "
        "prims_convert_element_type",
        lambda site, x: x,
    ),
    **each("type_as to.other", lambda site, x, like: x),
    **each("dropout feature_dropout alpha_dropout", _dropout),
    "copy": lambda site, x, source: layout.broadcast_to(source, x.shape),
    "sym_size": lambda site, x, dim: x.shape[dim],
    "sym_numel": lambda site, x: product(x.shape),
    **each("item _local_scalar_dense", _number),
    # Fills
    **_fills("zeros empty full", 0),
    **_fills("ones", 1),
    **each("empty_strided empty_permuted", lambda site, shape, _: fill(shape, site.tensor(0))),
    "fill": lambda site, x, value: fill(x.shape, site.tensor(value)),
    "scalar_tensor": lambda site, value: site.tensor(value),
    "arange": _arange,
    # Views
    **each("view _unsafe_view reshape", _view),
    **each("view_as reshape_as", lambda site, x, like: layout.reshape(x, like.shape)),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": lambda site, x, dim: layout.expand_dims(x, [dim]),
    **each("expand broadcast_to", _expand),
    "expand_as": lambda site, x, like: layout.broadcast_to(x, like.shape),
    "permute": lambda site, x, order: layout.transpose(x, order),
    **each("transpose t", _transpose),
    "slice": _slice,
    "select": lambda site, x, dim, index: layout.select(x, dim, index),
    **each("split split_with_sizes", _split),
    "chunk": _chunk,
    "unbind": lambda site, x, dim=0: indexing.unstack(x, dim),
    "diagonal": _diagonal,
    "unfold": _unfold,
    "as_strided": _strided,
    # Copies
    **each("cat concat", _concat),
    "stack": lambda site, parts, dim=0: layout.stack([site.tensor(x) for x in parts], dim),
    **each("repeat tile", lambda site, x, counts: layout.tile(x, counts)),
    "flip": lambda site, x, dims: functools.reduce(layout.flip, dims, x),
    "roll": _roll,
    **each("pad constant_pad_nd", _pad),
    "tril": lambda site, x, diagonal=0: indexing.triangle(x, diagonal, upper=False),
    "triu": lambda site, x, diagonal=0: indexing.triangle(x, diagonal, upper=True),
}

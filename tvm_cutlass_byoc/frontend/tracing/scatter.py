"""Writes through indices.

Each element looks for the updates that name it. That costs a comparison for each such pair along
the axis, but needs no atomics, so results repeat, and no index can write outside the tensor.
"""

from collections.abc import Sequence

import numpy as np

from . import dimensions, indexing, layers, layout
from .dimensions import axis_in, plain, product
from .elementwise import apply, cast, where
from .values import Value, constant, foldable, made_by

_COMBINATIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int, reduction: str | None = None
) -> Value:
    """With no reduction, the last update of an element wins."""
    axis = axis_in(len(x.shape), axis)
    if (arrays := foldable(x, indices, updates)) and not reduction:  # Importers patch shapes so.
        result = arrays[0].astype(np.result_type(arrays[0], arrays[2]))
        places: tuple[np.ndarray, ...] = np.indices(indices.shape, sparse=True)
        result[(*places[:axis], arrays[1], *places[axis + 1 :])] = arrays[2]
        return constant(result, x.dtype)
    indices = indexing.flat_index([indices], [x.shape[axis]])
    for other, size in enumerate(x.shape):
        if other != axis and (widths := (0, plain(size - indices.shape[other])))[1] != 0:
            indices = layout.pad(indices, other, widths, constant(-1, "int64"))
            updates = layout.pad(updates, other, widths, constant(0, x.dtype))
    return _scatter(x, indices, updates, axis, reduction)


def scatter_nd(
    x: Value, coordinates: Sequence[Value], updates: Value, axis: int, reduction: str | None = None
) -> Value:
    """`x[*coordinates] = updates`, from `axis` on."""
    end = axis + len(coordinates)
    before, after = x.shape[:axis], x.shape[end:]
    shape = dimensions.broadcast(*(coordinate.shape for coordinate in coordinates))
    flat = layout.broadcast_to(indexing.flat_index(coordinates, x.shape[axis:end]), shape)
    updates = layout.broadcast_to(updates, (*before, *shape, *after))
    operands = (
        layout.reshape(x, (*before, product(x.shape[axis:end]), *after)),
        layout.reshape(flat, (*[1] * axis, product(shape), *[1] * len(after))),
        layout.reshape(updates, (*before, product(shape), *after)),
    )
    return layout.reshape(_scatter(*operands, axis, reduction), x.shape)


def _scatter(x: Value, indices: Value, updates: Value, axis: int, reduction: str | None) -> Value:
    rank, count = len(x.shape) + 1, indices.shape[axis]
    if count == 0:
        return x
    (order,) = made_by(indices, "reshape") or (indices,)
    if made_by(order, "argsort") and not reduction and order.shape == (count,) == (x.shape[axis],):
        # A permutation writes each element once, so its inverse can gather them.
        return indexing.take(updates, layers.argsort(order, 0, False), axis, "clip")
    hits = apply(
        "equal", layout.expand_dims(indices, [axis]), indexing.along(axis, rank, x.shape[axis])
    )
    if reduction:
        terms = where(
            hits, layout.expand_dims(updates, [axis]), layers.identity(reduction, x.dtype)
        )
        total = layers.reduce(reduction, terms, [axis + 1], False)
        return apply(_COMBINATIONS[reduction], x, total)
    # One more than the position of the last update, or 0.
    ranks = apply("add", indexing.along(axis + 1, rank, count), 1)
    last = layers.reduce("max", where(hits, ranks, constant(0, "int64")), [axis + 1], False)
    sources = layout.broadcast_to(apply("subtract", last, 1), x.shape)
    return where(cast(last, "bool"), indexing.gather_elements(updates, sources, axis), x)

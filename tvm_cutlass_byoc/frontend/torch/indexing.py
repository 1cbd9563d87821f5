"""The rows of the ATen table for ops that read and write through indices.

As in PyTorch, `x[indices]` counts a negative index from the end, and `embedding` and
`index_select` have no negative indices.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..tracing import indexing, layers, layout, scatter
from ..tracing.dimensions import Dim, axis_in, plain, product
from ..tracing.elementwise import apply, where
from ..tracing.indexing import checked_take
from ..tracing.limits import DIMENSION
from ..tracing.values import Value, constant, foldable
from .sites import Converter, Site, each

_REDUCTIONS = {"sum": "sum", "add": "sum", "prod": "prod", "multiply": "prod"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}

Indices = Sequence[Value | None]  # None takes a whole axis.


def _index(site: Site, x: Value, indices: Indices) -> Value:
    order, axis, coordinates = _grouped(x, indices)
    x = layout.transpose(x, order)
    if len(coordinates) == 1:
        return checked_take(x, coordinates[0], axis, "wrap")
    return indexing.gather_nd(x, coordinates, 0, axis)


def _index_put(
    site: Site, x: Value, indices: Indices, values: Value, accumulate: bool = False
) -> Value:
    *whole, mask = indices
    values = site.tensor(values)
    if mask and _is_mask(mask) and not any(whole) and product(values.shape) == 1:
        later = len(x.shape) - len(whole) - len(mask.shape)
        values = layout.reshape(values, ())
        values = apply("add", x, values) if accumulate else values
        return where(layout.reshape(mask, mask.shape + (1,) * later), values, x)
    order, axis, coordinates = _grouped(x, indices)
    reduction = "sum" if accumulate else None
    y = scatter.scatter_nd(layout.transpose(x, order), coordinates, values, axis, reduction)
    return layout.transpose(y, np.argsort(order).tolist())


def _grouped(x: Value, indices: Indices) -> tuple[list[int], int, list[Value]]:
    """An order of the axes that has the indexed ones together, the first of those, and each index.

    NumPy's rule: they stay in place if they are neighbours, and otherwise go to the front.
    """
    spread = [each for index in indices for each in _coordinates(index)]
    indexed = [axis for axis, index in enumerate(spread) if index]
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    order = [axis for axis in range(len(x.shape)) if axis not in indexed]
    order[first:first] = indexed
    return order, first, [index for index in spread if index]


def _coordinates(index: Value | None) -> Indices:
    if not (index and _is_mask(index)):
        return [index]
    if not (arrays := foldable(index)):
        raise ValueError("the size of its result depends on the data of a mask")
    return [constant(each, "int64") for each in np.nonzero(arrays[0])]


def _is_mask(index: Value) -> bool:
    return index.dtype in ("bool", "uint8")


def _scatter(
    site: Site, x: Value, dim: int, indices: Value, updates: Any, reduce: str | None = None
) -> Value:
    updates = site.tensor(updates)
    for axis, size in enumerate(indices.shape[: len(updates.shape)]):
        updates = layout.slice_axis(updates, axis, 0, size)
    updates = layout.broadcast_to(updates, indices.shape)
    if reduce and reduce not in _REDUCTIONS:
        raise ValueError(f"the reduction {reduce!r} is not supported")
    return scatter.scatter_elements(x, indices, updates, dim, reduce and _REDUCTIONS[reduce])


def _scatter_reduce(
    site: Site,
    x: Value,
    dim: int,
    indices: Value,
    updates: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    if not include_self and reduce in _REDUCTIONS:
        x = _scatter(site, x, dim, indices, layers.identity(_REDUCTIONS[reduce], x.dtype))
    return _scatter(site, x, dim, indices, updates, reduce)


def _slice_scatter(
    site: Site,
    x: Value,
    values: Value,
    dim: int = 0,
    start: Dim = None,
    end: Dim = None,
    step: int = 1,
) -> Value:
    """`x[start:end:step] = values`"""
    before = layout.slice_axis(x, dim, 0, start or 0)
    first, values = before.shape[dim], site.tensor(values)
    last = plain(first + step * values.shape[dim])
    if step == 1:
        return layout.concat([before, values, layout.slice_axis(x, dim, last, DIMENSION)], dim)
    rows = indexing.arange(first, last, step, "int64")
    return scatter.scatter_nd(x, [rows], values, axis_in(len(x.shape), dim))


def _select_scatter(site: Site, x: Value, values: Value, dim: int, index: Dim) -> Value:
    return _slice_scatter(site, x, layout.expand_dims(values, [dim]), dim, index)


def _one_hot(site: Site, indices: Value, num_classes: Dim) -> Value:
    if num_classes == -1:
        raise ValueError("its size depends on the data; pass num_classes")
    return indexing.one_hot(indices, num_classes, -1, site.tensor(1), site.tensor(0))


CONVERTERS: dict[str, Converter] = {
    # A padding row is read like any other. It only gets no gradient.
    "embedding": lambda site, table, ids, padding_idx: checked_take(table, ids, 0, "clip"),
    "index_select": lambda site, x, dim, rows: checked_take(
        x, layout.reshape(rows, [-1]), dim, "clip"
    ),
    "take": lambda site, x, indices: checked_take(layout.reshape(x, [-1]), indices, 0, "wrap"),
    "gather": lambda site, x, dim, indices: indexing.gather_elements(x, indices, dim),
    **each("index _unsafe_index", _index),
    **each("index_put _unsafe_index_put", _index_put),
    "scatter": _scatter,
    "scatter_add": lambda site, x, dim, indices, updates: _scatter(
        site, x, dim, indices, updates, "sum"
    ),
    "scatter_reduce": _scatter_reduce,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "one_hot": _one_hot,
}

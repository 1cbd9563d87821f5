"""Resizes and pads one axis, by reading its elements again."""

from collections.abc import Callable

import numpy as np

from . import dimensions, indexing, layers, layout, limits
from .dimensions import Dim, is_static, plain
from .elementwise import apply, in_fp32
from .values import FOLD_LIMIT, Value, constant

# From a position among `count` results to one among `size` elements, by their ratio `scale`.
_COORDINATES = {
    "half_pixel": lambda at, size, count, scale: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, size, count, scale: ((at + 0.5) / scale - 0.5) * (count > 1),
    "align_corners": lambda at, size, count, scale: at * (size - 1) / ((count - 1) or 1),
    "asymmetric": lambda at, size, count, scale: at / scale,
}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


def resize(
    x: Value, axis: int, count: Dim, scale: float | None, coordinates: str, rounding: str | None
) -> Value:
    """To the nearest element or, with no `rounding`, linearly. The names are ONNX's."""
    size = x.shape[axis]
    if coordinates not in _COORDINATES or rounding not in (None, *_ROUNDINGS):
        raise ValueError(f"the mode {coordinates}, {rounding or 'linear'} is not supported")
    if count == size and scale in (None, 1):
        return x
    if not is_static(size, count):
        factor = plain(count / size)
        if not (is_static(factor) and (coordinates, rounding) == ("asymmetric", "floor")):
            raise ValueError("a dynamic size can only be repeated a whole number of times")
        return layout.repeat(x, factor, axis)
    limits.check("The size of a resized axis", count, FOLD_LIMIT)
    places = _COORDINATES[coordinates](np.arange(count), size, count, scale or count / size)
    if rounding:
        return _rows(x, _ROUNDINGS[rounding](places), axis)
    return _between(x, places.clip(0, size - 1), axis)


def pad(x: Value, axis: int, before: Dim, after: Dim, mode: str) -> Value:
    """`mode` is "reflect", "wrap" or "edge". A negative width crops."""
    if mode == "wrap":  # This mode alone crops before it pads.
        x = layout.pad(x, axis, (min(before, 0), min(after, 0)), constant(0, x.dtype))
        before, after = max(before, 0), max(after, 0)
    if before == after == 0:
        return x
    last = x.shape[axis] - 1
    rows = indexing.arange(-before, plain(last + 1 + after), 1, "int64")
    if mode == "reflect":
        period = dimensions.maximum(plain(2 * last), 1)
        rows = apply("subtract", apply("floor_mod", rows, period), last)
        rows = apply("subtract", last, apply("abs", rows))
    return indexing.take(x, rows, axis, "wrap" if mode == "wrap" else "clip")


def _rows(x: Value, places: np.ndarray, axis: int) -> Value:
    return indexing.take(x, constant(places, "int64"), axis, "clip")


@in_fp32
def _between(x: Value, places: np.ndarray, axis: int) -> Value:
    low, high = _rows(x, np.floor(places), axis), _rows(x, np.ceil(places), axis)
    share = layers.along_axis(constant(places % 1, x.dtype), x, axis)
    return apply("add", low, apply("multiply", apply("subtract", high, low), share))

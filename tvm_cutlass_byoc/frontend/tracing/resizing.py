"""Resizes and pads one axis, by reading its elements again.

A result's *place* is where it lies among the elements, such as 2.5. Which side of a tie a place
falls on depends on how it was rounded, so each frontend computes places in its source's own steps.
The same steps give constants for static sizes, and ops for dynamic ones.
"""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import sympy

from . import dimensions, indexing, layers, layout, ranges
from .dimensions import Dim, is_static, plain
from .elementwise import apply, cast, clip, combined, in_fp32, where, widened
from .values import Value, constant, made_by

_LARGEST_DENOMINATOR = 1024  # The limit is for a scale that applies to a size with no range.
# How a place becomes an index, and what TVM adds to it first.
_ROUNDINGS: dict[str, tuple[str, Value | float]] = {
    "floor": ("floor", 1e-5),
    "ceil": ("ceil", -1e-5),
    "round_prefer_floor": ("ceil", -0.5),
}
_ROUNDINGS |= dict.fromkeys(("round", "round_prefer_ceil"), ("floor", 0.5))


class Filter(NamedTuple):
    """The weight of an element by its distance from a place, which is at most `radius`."""

    radius: int
    weight: Callable[[Value], Value]


LINEAR = Filter(1, lambda distance: apply("subtract", 1, distance))


def cubic(a: float) -> Filter:
    """Keys' cubic convolution, whose slope at a distance of 1 is `a`."""

    def weight(distance: Value) -> Value:
        near = _polynomial(distance, a + 2, -(a + 3), 0, 1)
        far = _polynomial(distance, a, -5 * a, 8 * a, -4 * a)
        return where(apply("less", distance, 1), near, far)

    return Filter(2, weight)


def holds(condition: Any) -> Value:
    """A condition on sizes as a tensor, which is a constant wherever their ranges decide it."""
    if isinstance(condition, sympy.And | sympy.Or):
        op = f"logical_{type(condition).__name__.lower()}"
        return combined(op, *map(holds, condition.args))
    return constant(np.array(dimensions.simplest(plain(condition)), object), "bool")


def number(size: Dim, dtype: str = "float32") -> Value:
    return cast(constant(size, "int64"), dtype)


def scaled_size(size: Dim, scale: np.floating) -> Dim:
    """`floor(size * scale)`, with the product rounded to the type of `scale`."""
    if is_static(size):
        return int(type(scale)(size) * scale)
    ratio = Fraction(float(scale))
    if ratio.denominator > _LARGEST_DENOMINATOR:
        if (table := ranges.tabulate(size)) is None:
            raise ValueError(f"to scale {size} by {scale:g}, it needs a range in `shapes`")
        sizes = np.unique(table.values[table.values > 0])
        counts = (sizes.astype(type(scale)) * scale).astype("int64")
        steepest = np.argmax(counts / sizes)
        ratio = Fraction(int(counts[steepest]), int(sizes[steepest]))
        for odd in sizes[sizes * ratio.numerator // ratio.denominator != counts][:1]:
            raise ValueError(f"{odd} times {scale:g} rounds unlike the other sizes in its range")
    return plain(size * ratio.numerator // ratio.denominator)


def places(
    mode: str, count: Dim, scaled: Callable[[Value], Value], dtype: str = "float32"
) -> Value:
    """`mode` is ONNX's name for the coordinates. `scaled` turns results into elements."""
    at = cast(indexing.arange(0, count, 1, "int64"), dtype)
    if mode in ("asymmetric", "align_corners"):
        return scaled(at)
    centres = scaled(apply("add", at, 0.5))
    if mode == "tf_half_pixel_for_nn":
        return centres
    if mode == "half_pixel":
        return apply("subtract", centres, 0.5)
    if mode == "pytorch_half_pixel":
        return unless(holds(sympy.Eq(count, 1)), apply("subtract", centres, 0.5))
    raise ValueError(f"the mode {mode} is not supported")


def step(size: Dim, count: Dim, aligns_corners: bool, dtype: str = "float32") -> Value:
    """The distance between the places of two neighbouring results."""
    if aligns_corners:
        size, count = plain(size - 1), dimensions.maximum(plain(count - 1), 1)
    return apply("divide", number(size, dtype), number(count, dtype))


def unless(condition: Value, places: Value) -> Value:
    """Where `condition` holds, each result is the element of its own index."""
    own = cast(indexing.arange(0, places.shape[0], 1, "int64"), places.dtype)
    return where(condition, own, places)


def rows(x: Value, axis: int, places: Value) -> Value:
    """The elements at whole places, or at the nearest edge."""
    # A cast to fp32 follows the lookup, or the layer before would store its result in fp32.
    narrow = next((each for each in made_by(x, "astype") if widened(each).dtype == x.dtype), x)
    return cast(indexing.take(narrow, cast(places, "int64"), axis, "clip"), x.dtype)


@in_fp32
def interpolate(
    x: Value, axis: int, places: Value, kind: Filter, skips_outside: bool = False
) -> Value:
    """Taps outside the axis read its edge, unless `skips_outside` leaves them out."""
    size = x.shape[axis]
    if kind is LINEAR:  # Past an edge it reads that edge alone, even beside an infinity.
        places = clip(places, constant(0, places.dtype), number(plain(size - 1), places.dtype))
    floors = apply("floor", places)
    # Each tap has a vector of the elements that the results read, and one of their weights.
    indices = [apply("add", floors, tap) for tap in range(1 - kind.radius, 1 + kind.radius)]
    weights = [kind.weight(apply("abs", apply("subtract", places, index))) for index in indices]
    if skips_outside:
        are_inside = (indexing.is_within(cast(index, "int64"), size) for index in indices)
        kept = [apply("where", *pair, 0) for pair in zip(are_inside, weights, strict=True)]
        weights = [apply("divide", weight, combined("add", *kept)) for weight in kept]
    shares = (layers.along_axis(cast(weight, x.dtype), x, axis) for weight in weights)
    pairs = zip(indices, shares, strict=True)
    terms = (apply("multiply", rows(x, axis, index), share) for index, share in pairs)
    return combined("add", *terms)


def as_topi(
    x: Value,
    counts: Sequence[Dim],
    method: str,
    coordinates: str,
    rounding: str,
    *,
    dtype: str = "",
    to_even: bool = False,
) -> Value:
    """Resizes the axes after the channels, as TVM does. `to_even` is for the rounding "round"."""
    if method not in ("nearest_neighbor", "linear"):
        raise ValueError("only nearest and linear resizing are supported")
    aligns_corners = coordinates == "align_corners"
    rounding = rounding or ("round" if aligns_corners else "floor")
    y = cast(x, "float32") if method == "linear" and x.dtype != "float64" else x
    for axis, count in enumerate(counts, 2):
        gap = step(x.shape[axis], count, aligns_corners)
        at = places(coordinates, count, functools.partial(apply, "multiply", gap))
        if method == "linear":
            y = interpolate(y, axis, at, LINEAR)
            continue
        op, shift = ("round", 0) if to_even and rounding == "round" else _ROUNDINGS[rounding]
        if (coordinates, rounding, plain(count % x.shape[axis])) == ("asymmetric", "floor", 0):
            shift = apply("multiply", gap, 0.5)  # TVM divides integers here, which is exact.
        y = rows(y, axis, apply(op, apply("add", at, shift)))
    return cast(y, dtype or x.dtype)


def pad(x: Value, axis: int, widths: Sequence[Dim], mode: str, value: Value) -> Value:
    """`mode` is "reflect", "wrap", "edge" or, for `value`, "constant". A negative width crops."""
    before, after = widths
    if mode == "constant":
        return layout.pad(x, axis, widths, value)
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


def _polynomial(x: Value, first: float, *others: float) -> Value:
    total: Value = constant(first, x.dtype)
    for coefficient in others:
        total = apply("add", apply("multiply", total, x), coefficient)
    return total

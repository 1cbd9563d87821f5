"""Convolution and pooling, with the channels on axis 1 and one to three spatial axes after it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy

from . import indexing, layers, layout
from .dimensions import Dim, is_static, maximum, minimum, plain, require_equal, simplest
from .elementwise import apply, cast, in_fp32, where
from .ranges import restrict
from .values import Tensor, Value, common_dtype, constant


class Window(NamedTuple):
    """How a kernel slides along one axis."""

    size: int
    stride: int = 1
    before: Dim = 0  # Padding.
    after: Dim = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def positions(self, length: Dim) -> Dim:
        return plain((length + self.before + self.after - self.span) // self.stride + 1)

    def keeping(self, length: Dim, extra_after: bool = True) -> Window:
        """Padded so that it has `ceil(length / stride)` positions."""
        total = maximum(plain(self.span - 1 - (length - 1) % self.stride), 0)
        before = simplest(plain((total + int(not extra_after)) // 2))
        # Dynamic padding grows to its most. It adds no position, and is static if `before` is.
        return self._replace(
            before=before, after=plain((total if is_static(total) else self.span - 1) - before)
        )


def sliding(*columns: Sequence[int]) -> list[Window]:
    """A window for each spatial axis, from a list for each field of `Window`."""
    return [Window(*row) for row in zip(*columns, strict=True)]


def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    windows: Sequence[Window],
    groups: int,
    out_dtype: str | None = None,
) -> Value:
    require_equal(x.shape[1], weight.shape[1] * groups)
    attrs = {"groups": groups, "out_dtype": out_dtype}
    y = _slide("conv{}d", (x, weight), weight.shape[0], windows, **attrs)
    return apply("add", y, layers.along_axis(bias, y, 1)) if bias else y


def transposed_convolution(
    x: Value, weight: Value, bias: Value | None, windows: Sequence[Window], groups: int
) -> Value:
    """A convolution of the input, spread out with zeros, by the flipped kernel."""
    require_equal(x.shape[1], weight.shape[0])
    zero, dense, crops = constant(0, x.dtype), [], []
    for axis, window in enumerate(windows, 2):
        spread = layout.pad(
            layout.expand_dims(x, [axis + 1]), axis + 1, (0, window.stride - 1), zero
        )
        longer = plain(x.shape[axis] * window.stride)
        x = layout.reshape(spread, (*x.shape[:axis], longer, *x.shape[axis + 1 :]))
        weight = layout.flip(weight, axis)
        widths = window.span - 1 - window.before, window.span - window.stride - window.after
        before, after = (maximum(n, 0) for n in widths)
        dense.append(window._replace(stride=1, before=before, after=after))
        crops.append([minimum(n, 0) for n in widths])
    inputs, outputs, *kernel = weight.shape
    weight = layout.reshape(weight, (groups, inputs // groups, outputs, -1))
    weight = layout.reshape(layout.transpose(weight, (0, 2, 1, 3)), (groups * outputs, -1, *kernel))
    y = convolution(x, weight, bias, dense, groups)
    for axis, crop in enumerate(crops, 2):
        y = layout.pad(y, axis, crop, zero)
    return y


def transposed_windows(windows: Sequence[Window], output_padding: Sequence[int]) -> list[Window]:
    """The padding crops a transposed result, which `output_padding` lengthens again."""
    pairs = zip(windows, output_padding, strict=True)
    return [window._replace(after=window.after - more) for window, more in pairs]


def max_pool(x: Value, windows: Sequence[Window], rounds_up: bool) -> Value:
    return _pool("max_pool{}d", x, _rounded_up(windows) if rounds_up else windows)


@in_fp32
def average_pool(
    x: Value,
    windows: Sequence[Window],
    rounds_up: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Value:
    """What lies past the padding, where the last window overhangs it, is never counted."""
    full = _rounded_up(windows) if rounds_up else windows
    y = _pool("avg_pool{}d", x, full, count_include_pad=True)
    if divisor:
        return apply("multiply", y, math.prod(window.size for window in windows) / divisor)
    for axis, (window, whole) in enumerate(zip(windows, full, strict=True), 2):
        before, after = (window.before, window.after) if counts_padding else (0, 0)
        if (before, after) == (whole.before, whole.after):
            continue
        if window.dilation > 1:
            raise ValueError("a dilated window must count its padding")
        starts = indexing.arange(0, y.shape[axis], 1, "int64")
        starts = apply("subtract", apply("multiply", starts, window.stride), window.before)
        ends = apply("minimum", apply("add", starts, window.size), x.shape[axis] + after)
        counts = cast(apply("subtract", ends, apply("maximum", starts, -before)), y.dtype)
        y = apply("multiply", y, layers.along_axis(apply("divide", window.size, counts), y, axis))
    return y


def global_pool(op: str, x: Value) -> Value:
    return layers.reduce(op, x, range(2, len(x.shape)), True)


@in_fp32
def adaptive_average_pool(x: Value, counts: Sequence[Dim]) -> Value:
    """The mean of each of `count` nearly equal parts of an axis, which may overlap."""
    first = len(x.shape) - len(counts)
    if all(count == 1 for count in counts):
        return layers.reduce("mean", x, range(first, len(x.shape)), True)
    for axis, count in enumerate(counts, first):
        size = x.shape[axis]
        if plain(size % count) == 0:
            groups = (*x.shape[:axis], count, -1, *x.shape[axis + 1 :])
            x = layers.reduce("mean", layout.reshape(x, groups), [axis + 1], False)
            continue
        if not is_static(count):
            raise ValueError("it needs a static number of results")
        ends = ((n * size // count, ((n + 1) * size + count - 1) // count) for n in range(count))
        parts = (layout.slice_axis(x, axis, *map(plain, pair)) for pair in ends)
        x = layout.concat([layers.reduce("mean", part, [axis], True) for part in parts], axis)
    return x


def _rounded_up(windows: Sequence[Window]) -> list[Window]:
    """With padding for a last, partial window, unless that would start past the input."""
    return [w._replace(after=plain(minimum(w.after + w.stride, w.span) - 1)) for w in windows]


def _padded(x: Value, axis: int, window: Window, fill: Value) -> Value:
    """Relax's windows take only static padding, and its concatenation loses a sum of widths."""
    length = x.shape[axis]
    count = plain(length + window.before + window.after)
    rows = apply("subtract", indexing.arange(0, count, 1, "int64"), window.before)
    is_inside = layers.along_axis(indexing.is_within(rows, length), x, axis)
    return where(is_inside, indexing.take(x, rows, axis, "clip"), fill)


def _pool(op: str, x: Value, windows: Sequence[Window], **attrs: Any) -> Value:
    sizes = [1] * (len(windows) == 1) + [window.size for window in windows]
    return _slide(op, (x,), x.shape[1], windows, pool_size=sizes, **attrs)


def _slide(
    op: str, operands: tuple[Value, ...], channels: Dim, windows: Sequence[Window], **attrs: Any
) -> Value:
    if len(windows) == 1:  # As an image of one row, so that the rewrites meet one op.
        rows = tuple(layout.expand_dims(operand, [2]) for operand in operands)
        return layout.squeeze(_slide(op, rows, channels, [Window(1), *windows], **attrs), [2])
    x = operands[0]
    if len(windows) not in (2, 3) or len(x.shape) != len(windows) + 2:
        raise ValueError("it needs a batch axis, a channel axis and one to three spatial axes")
    windows, fill = list(windows), layers.identity("max" if "max" in op else "sum", x.dtype)
    for index, window in enumerate(windows):
        if not is_static(window.before, window.after):
            x = _padded(x, 2 + index, window, fill)
            windows[index] = window._replace(before=0, after=0)
    _, strides, before, after, dilation = map(list, zip(*windows, strict=True))
    attrs |= {"strides": strides, "padding": before + after, "dilation": dilation}
    shape = (x.shape[0], channels, *map(Window.positions, windows, x.shape[2:]))
    for count in shape[2:]:
        restrict(sympy.Ge(count, 1))  # No source runs an image that is smaller than its window.
    dtype = attrs.get("out_dtype") or common_dtype(*operands)
    return Tensor(f"nn.{op.format(len(windows))}", (x, *operands[1:]), shape, dtype, attrs)

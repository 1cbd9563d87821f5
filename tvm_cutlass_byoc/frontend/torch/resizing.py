"""The rows of the ATen table for `interpolate`, in the steps and the precision of PyTorch's CPU.

PyTorch's own decompositions pick other elements than its kernels do, at a tie and where a scale
leaves a size as it is.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from ..tracing import indexing, layers, layout, resizing
from ..tracing.dimensions import Dim, is_static
from ..tracing.elementwise import apply, cast, clip, where, widened
from ..tracing.resizing import LINEAR, Filter, holds
from ..tracing.values import Value, constant
from .sites import Converter, Site

_SMALL_IMAGE = 128  # Up to this height plus width, PyTorch takes its channels-last kernel.
_WEIGHT_SCALES = 2.0 ** np.arange(23)  # For bytes, a weight is 16 bits over one of these.


@dataclass(frozen=True)
class _Axis:
    axis: int
    size: Dim
    count: Dim
    scale: float | None
    aligns_corners: bool

    def step(self, dtype: str) -> Value:
        if self.scale and not self.aligns_corners:
            return constant(1 / self.scale, dtype)
        return resizing.step(self.size, self.count, self.aligns_corners, dtype)

    def places(self, mode: str, dtype: str) -> Value:
        scaled = functools.partial(apply, "multiply", self.step(dtype))
        return resizing.places(
            "align_corners" if self.aligns_corners else mode, self.count, scaled, dtype
        )

    @property
    def keeps_size(self) -> Value:
        return holds(sympy.Eq(self.size, self.count))

    @property
    def is_idle(self) -> bool:
        return self.size == self.count and (self.aligns_corners or self.scale in (None, 1))


def _nearest(is_exact: bool, site: Site, x: Value, axes: Sequence[_Axis]) -> Value:
    """PyTorch has two kernels, which disagree in a few places, and picks one by the layout."""
    channel_stride = site.traced(0).stride(1)
    is_channels_last = len(axes) > 1 and is_static(channel_stride) and channel_stride == 1
    is_small = len(axes) == 2 and sympy.Le(sum(each.count for each in axes), _SMALL_IMAGE)
    is_vectorized = holds(sympy.Or(is_channels_last and sympy.Gt(x.shape[1], 3), is_small))
    for each in (each for each in axes if not each.is_idle):
        mode = "tf_half_pixel_for_nn" if is_exact else "asymmetric"
        usual = vectorized = each.places(mode, "float32")
        if x.dtype == "float64":
            usual = cast(each.places(mode, "float64"), "float32")
        elif is_exact:  # A fused multiply-add takes away the half that the next step adds.
            step = functools.partial(apply, "multiply", cast(each.step("float32"), "float64"))
            fused = resizing.places("half_pixel", each.count, step, "float64")
            usual = apply("add", cast(fused, "float32"), 0.5)
        if not is_exact and each.scale and each.scale % 1:
            halves = resizing.places(mode, each.count, lambda at: apply("multiply", at, 0.5))
            vectorized = where(holds(sympy.Eq(each.count, 2 * each.size)), halves, vectorized)
            vectorized = resizing.unless(each.keeps_size, vectorized)
        places = usual if usual is vectorized else where(is_vectorized, vectorized, usual)
        x = resizing.rows(x, each.axis, places)
    return x


def _interpolated(kind: Filter, site: Site, x: Value, axes: Sequence[_Axis]) -> Value:
    def along(x: Value, axis: int, each: _Axis) -> Value:
        places = each.places("half_pixel", x.dtype)
        if kind is LINEAR and each.scale and each.scale % 1:
            places = resizing.unless(each.keeps_size, places)
        return resizing.interpolate(x, axis, places, kind)

    if x.dtype == "uint8":
        return _by_matrices(x, axes, lambda each, dtype: along(_eye(each.size, dtype), 1, each))
    x = widened(x)
    for each in (each for each in reversed(axes) if not each.is_idle):
        x = along(x, each.axis, each)
    return x


def _antialiased(kind: Filter, site: Site, x: Value, axes: Sequence[_Axis]) -> Value:
    """The filter widens with the step, and its weights inside the image sum to 1."""

    def matrix(each: _Axis, dtype: str) -> Value:
        step = each.step(dtype)
        elements, results = (
            apply("add", cast(indexing.along(axis, 2, size), dtype), 0.5)
            for axis, size in enumerate((each.size, each.count))
        )
        gaps = apply("abs", apply("subtract", elements, apply("multiply", results, step)))
        gaps = apply("divide", gaps, apply("maximum", step, 1))
        weights = where(apply("less", gaps, kind.radius), kind.weight(gaps), constant(0, dtype))
        totals = layers.reduce("sum", weights, [0], True)
        return apply("divide", weights, where(cast(totals, "bool"), totals, constant(1, dtype)))

    return _by_matrices(x, axes, matrix)


def _by_matrices(x: Value, axes: Sequence[_Axis], matrix: Callable[[_Axis, str], Value]) -> Value:
    """Resizes the columns, transposes, and does so again. Bytes are rounded after each pass."""
    is_bytes = x.dtype == "uint8"
    x = cast(x, "float64") if is_bytes else widened(x)
    for each in reversed(axes):
        if each.size != each.count:
            weights = where(
                each.keeps_size, _eye(each.size, x.dtype, each.count), matrix(each, x.dtype)
            )
            x = layers.matmul(x, _in_fixed_point(weights) if is_bytes else weights)
            if is_bytes:
                x = clip(_rounded(x), constant(0, x.dtype), constant(255, x.dtype))
        x = layout.swap_last_axes(x)
    return x


def _in_fixed_point(weights: Value) -> Value:
    """Rounded to the finest power of two at which the largest is still an int16."""
    scales = constant(_WEIGHT_SCALES, weights.dtype)
    largest = _rounded(apply("multiply", layers.reduce("max", weights, None, False), scales))
    fitting = where(apply("less", largest, 2**15), scales, constant(1, weights.dtype))
    scale = layers.reduce("max", fitting, None, False)
    sizes = _rounded(apply("multiply", apply("abs", weights), scale))
    return apply("divide", apply("multiply", sizes, apply("sign", weights)), scale)


def _rounded(x: Value) -> Value:
    return apply("floor", apply("add", x, 0.5))


def _eye(rows: Dim, dtype: str, columns: Dim = None) -> Value:
    down, across = indexing.along(0, 2, rows), indexing.along(1, 2, columns or rows)
    return cast(apply("equal", down, across), dtype)


def _converter(resize: Callable[[Site, Value, Sequence[_Axis]], Value]) -> Converter:
    """Each op has an overload with a list of scales, and one with an argument for each."""

    def convert(
        site: Site,
        x: Value,
        output_size: Sequence[Dim] | None,
        align_corners: bool = False,
        scale_factors: Sequence[float] | None = None,
        scales: float | None = None,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Value:
        sizes = x.shape[2:]
        given: Any = scale_factors or (scales_d, scales_h, scales_w or scales)[-len(sizes) :]
        counts = output_size or map(resizing.scaled_size, sizes, map(np.float64, given))
        rows = enumerate(zip(sizes, counts, given, strict=True), 2)
        return resize(site, x, [_Axis(axis, *row, align_corners) for axis, row in rows])

    return convert


_RESIZERS: dict[str, Any] = {
    **{f"upsample_nearest{n}d": (_nearest, False) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": (_nearest, True) for n in (1, 2, 3)},
    **{
        f"upsample_{op}": (_interpolated, LINEAR)
        for op in ("linear1d", "bilinear2d", "trilinear3d")
    },
    "upsample_bicubic2d": (_interpolated, resizing.cubic(-0.75)),
    "_upsample_bilinear2d_aa": (_antialiased, LINEAR),
    "_upsample_bicubic2d_aa": (_antialiased, resizing.cubic(-0.5)),
}
CONVERTERS = {name: _converter(functools.partial(*row)) for name, row in _RESIZERS.items()}

"""The row of the ONNX table for Resize, in the steps and the precision of onnxruntime's CPU."""

import numpy as np
import sympy

from ..tracing import resizing
from ..tracing.dimensions import Dim, maximum, plain
from ..tracing.elementwise import apply, cast
from ..tracing.source import SourceOp
from ..tracing.values import Value, constant, is_float, known

_COORDINATES = (
    b"half_pixel pytorch_half_pixel asymmetric align_corners tf_half_pixel_for_nn".split()
)
# A place rounds up once it is this far past a half.
_TIES = {b"round_prefer_floor": 1e-6, b"round_prefer_ceil": -1e-6}


def resize(
    node: SourceOp,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
) -> Value:
    get, one_of = node.attrs.get, node.attrs.one_of
    filters = {b"linear": resizing.LINEAR, b"cubic": resizing.cubic(get("cubic_coeff_a", -0.75))}
    mode = one_of("mode", b"nearest", *(filters if is_float(x.dtype) else ()))
    coordinates = one_of("coordinate_transformation_mode", *_COORDINATES).decode()
    rounding = one_of("nearest_mode", *_TIES, b"floor", b"ceil")
    skips_outside = bool(get("exclude_outside"))
    one_of("keep_aspect_ratio_policy", b"stretch")
    one_of("antialias", 0)
    node.attrs.ignore("extrapolation_value")  # Like `roi`, it serves only tf_crop_and_resize.
    if not (given := sizes or scales):
        raise ValueError("it has neither scales nor sizes")

    axes = []
    for axis, number in zip(get("axes", range(len(x.shape))), known(given), strict=True):
        size = x.shape[axis]
        count = number if sizes else resizing.scaled_size(size, np.float32(number))
        if count != size or not (sizes or number == 1):
            scale = resizing.step(count, size, False) if sizes else constant(number, "float32")
            axes.append((axis, size, count, scale))
    # If no size changes, onnxruntime copies the input whatever the scales are.
    is_copy = resizing.holds(sympy.And(*(sympy.Eq(size, count) for _, size, count, _ in axes)))
    for axis, size, count, scale in axes:
        places = resizing.unless(is_copy, _places(coordinates, size, count, scale))
        if mode == b"nearest":
            x = resizing.rows(x, axis, _rounded(places, rounding))
        else:
            x = resizing.interpolate(x, axis, places, filters[mode], skips_outside)
    return x


def _places(mode: str, size: Dim, count: Dim, scale: Value) -> Value:
    def scaled(at: Value) -> Value:
        if mode != "align_corners":
            return apply("divide", at, scale)
        gaps = map(resizing.number, (plain(size - 1), maximum(plain(count - 1), 1)))
        return apply("divide", apply("multiply", at, next(gaps)), next(gaps))

    return resizing.places(mode, count, scaled)


def _rounded(places: Value, mode: bytes) -> Value:
    if mode not in _TIES:
        return apply(mode.decode(), places)
    floors = apply("floor", places)
    past_half = apply("subtract", apply("subtract", places, floors), 0.5)
    return apply("add", floors, cast(apply("greater", past_half, _TIES[mode]), places.dtype))

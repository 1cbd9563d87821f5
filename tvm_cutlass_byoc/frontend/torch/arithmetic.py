"""The rows of the ATen table for elementwise ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...workloads.dtypes import HALVES
from ..tracing import functions, layers
from ..tracing.elementwise import apply, clip, fill, fits, in_fp32, where
from ..tracing.values import Value, foldable, is_float
from .calls import dtype_name
from .sites import Converter, Site, each

_SAME_NAMES = (
    "abs sqrt rsqrt exp log erf sigmoid floor ceil trunc maximum minimum atan2 "
    "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh "
    "bitwise_and bitwise_or bitwise_xor bitwise_not logical_and logical_or logical_xor logical_not"
)
_RENAMED = {
    "neg": "negative",
    "round.default": "round",
    "max.other": "maximum",
    "min.other": "minimum",
    "remainder": "floor_mod",
    "fmod": "mod",
    **{f"__{op}__": f"bitwise_{op}" for op in ("and", "or", "xor")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), "left_shift"),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), "right_shift"),
}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _elementwise(op: str, site: Site, *operands: Any) -> Value:
    return apply(op, *map(site.tensor, operands))


def _function(function: Callable[..., Value], *fixed: float) -> Converter:
    return lambda site, x: function(site.tensor(x), *fixed)


def _arithmetic(op: str, site: Site, *operands: Any) -> Value:
    """A number, a size or a tensor with no axes is not rounded to the others' 16 bits."""

    def is_held(x: Any) -> bool:
        if not isinstance(x, Value):
            return fits(x, site.dtype)
        if x.shape or x.dtype == site.dtype:
            return True
        return any(fits(array.item(), site.dtype) for array in foldable(x))

    is_wide = site.dtype in HALVES and not all(map(is_held, operands))
    return apply(op, *(site.tensor(x, "float32" if is_wide else None) for x in operands))


def _add(op: str, site: Site, a: Any, b: Any, alpha: Any = 1) -> Value:
    if alpha == 1:
        return _arithmetic(op, site, a, b)
    dtype = "float32" if site.dtype in HALVES else site.dtype
    a, b, alpha = (site.tensor(x, dtype) for x in (a, b, alpha))
    return apply(op, a, apply("multiply", b, alpha))


def _divide(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _arithmetic("floor_divide", site, a, b)
    quotient = _arithmetic("divide", site, a, b)
    return apply("trunc", quotient) if rounding_mode else quotient


def _power(site: Site, x: Any, exponent: Any) -> Value:
    if is_float(site.dtype):
        return _arithmetic("power", site, x, exponent)
    exponent = exponent if isinstance(exponent, int) else site.tensor(exponent)
    return functions.integer_power(site.tensor(x), exponent)


def _compare(op: str, site: Site, a: Any, b: Any) -> Value:
    kinds = {torch.SymInt: 0, torch.SymFloat: 0.0}  # `result_type` would fix a dynamic size.
    traced = (kinds.get(type(x), x) for x in map(site.traced, (0, 1)))
    dtype = dtype_name(torch.result_type(*traced))
    return apply(op, site.tensor(a, dtype), site.tensor(b, dtype))


def _test(op: str, otherwise: bool, site: Site, x: Value) -> Value:
    return apply(op, x) if is_float(x.dtype) else fill(x.shape, site.tensor(otherwise))


def _sign(site: Site, x: Value) -> Value:
    """The sign of a NaN is 0."""
    return apply("subtract", *(site.tensor(apply(op, x, 0)) for op in ("greater", "less")))


def _clamp(site: Site, x: Value, min: Any = None, max: Any = None) -> Value:
    bounds = (None if bound is None else site.tensor(bound) for bound in (min, max))
    return clip(site.tensor(x), *bounds)


def _where(site: Site, condition: Value, a: Any, b: Any) -> Value:
    return where(condition, site.tensor(a), site.tensor(b))


@in_fp32
def _softplus(x: Value, beta: float, threshold: float) -> Value:
    line = functions.scaled(x, beta)
    curve = functions.scaled(functions.softplus(line), 1 / beta)
    return where(apply("greater", line, threshold), x, curve)


def _prelu(site: Site, x: Value, slope: Value) -> Value:
    is_per_channel = len(x.shape) > 1 and len(slope.shape) == 1
    return functions.prelu(x, layers.along_axis(slope, x, 1) if is_per_channel else slope)


CONVERTERS: dict[str, Converter] = {
    **{op: functools.partial(_elementwise, op) for op in _SAME_NAMES.split()},
    **{name: functools.partial(_elementwise, op) for name, op in _RENAMED.items()},
    **{name: functools.partial(_compare, op) for name, op in _COMPARISONS.items()},
    **{op: functools.partial(_test, op, op == "isfinite") for op in ("isnan", "isinf", "isfinite")},
    "add": functools.partial(_add, "add"),
    "sub": functools.partial(_add, "subtract"),
    "rsub": lambda site, a, b, alpha: _add("subtract", site, b, a, alpha),
    "mul": functools.partial(_arithmetic, "multiply"),
    **each("div true_divide", _divide),
    "floor_divide": functools.partial(_arithmetic, "floor_divide"),
    "pow": _power,
    "exp2": lambda site, x: _power(site, 2, x),
    **each("sign sgn", _sign),
    "square": lambda site, x: _power(site, x, 2),
    "reciprocal": lambda site, x: _divide(site, 1, x),
    **each("clamp clamp_min clamp_max clip", _clamp),
    "hardtanh": lambda site, x, min_val, max_val: _clamp(site, x, min_val, max_val),
    "relu6": lambda site, x: _clamp(site, x, 0, 6),
    **{f"where.{kind}": _where for kind in ("self", "Scalar", "ScalarSelf", "ScalarOther")},
    "masked_fill": lambda site, x, mask, value: _where(site, mask, value, x),
    "log2": _function(functions.logarithm, 2),
    "log10": _function(functions.logarithm, 10),
    **{op: _function(getattr(functions, op)) for op in ("log1p", "expm1", "mish")},
    "elu": lambda site, x, alpha, scale, input_scale: functions.elu(x, alpha, scale, input_scale),
    "celu": lambda site, x, alpha: functions.celu(x, alpha),
    "hardsigmoid": _function(functions.hard_sigmoid, 1 / 6, 0.5),
    "hardswish": _function(functions.hard_swish),
    "softplus": lambda site, x, beta, threshold: _softplus(x, beta, threshold),
    **each("prelu _prelu_kernel", _prelu),
    "relu": lambda site, x: layers.activation("relu", x),
    "silu": lambda site, x: layers.activation("silu", x),
    "gelu": lambda site, x, approximate: layers.activation(_GELUS[approximate], x),
    "leaky_relu": lambda site, x, negative_slope: layers.activation(
        "leakyrelu", x, alpha=float(negative_slope)
    ),
}

"""Elementwise functions that Relax lacks, or lowers with too little range or too few digits."""

import math
from collections.abc import Sequence

import numpy as np

from . import layout
from .elementwise import apply, clip, in_fp32, where
from .values import Value, constant, is_float

_SERIES_TERMS = range(1, 8)


def scaled(x: Value, factor: float) -> Value:
    if not is_float(x.dtype) and factor != int(factor):
        raise ValueError(f"integers cannot be scaled by {factor}")
    return x if factor == 1 else apply("multiply", x, factor)


@in_fp32
def log1p(x: Value) -> Value:
    series = [(-1) ** (n + 1) / n for n in _SERIES_TERMS]
    return _near_zero(x, series, apply("log", apply("add", x, 1)))


@in_fp32
def expm1(x: Value) -> Value:
    series = [1 / math.factorial(n) for n in _SERIES_TERMS]
    return _near_zero(x, series, apply("subtract", apply("exp", x), 1))


@in_fp32
def logarithm(x: Value, base: float) -> Value:
    return apply("divide", apply("log", x), math.log(base))


@in_fp32
def softplus(x: Value) -> Value:
    tail = log1p(apply("exp", apply("negative", apply("abs", x))))
    return where(apply("greater", x, 0), apply("add", x, tail), tail)


@in_fp32
def mish(x: Value) -> Value:
    return apply("multiply", x, apply("tanh", softplus(x)))


@in_fp32
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    curve = scaled(expm1(scaled(x, input_scale)), alpha)
    return scaled(where(apply("less", x, 0), curve, x), scale)


def celu(x: Value, alpha: float = 1) -> Value:
    return elu(x, alpha, 1, 1 / alpha)


@in_fp32
def softsign(x: Value) -> Value:
    return apply("divide", x, apply("add", apply("abs", x), 1))


@in_fp32
def swish(x: Value, alpha: float) -> Value:
    return apply("multiply", x, apply("sigmoid", scaled(x, alpha)))


@in_fp32
def hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    return clip(apply("add", scaled(x, alpha), beta), constant(0, x.dtype), constant(1, x.dtype))


@in_fp32
def hard_swish(x: Value) -> Value:
    return apply("multiply", x, hard_sigmoid(x, 1 / 6, 0.5))


def prelu(x: Value, slope: Value) -> Value:
    return where(apply("less", x, 0), apply("multiply", x, slope), x)


def integer_power(x: Value, exponent: Value | int) -> Value:
    """By repeated squaring: TVM has powers of floats only, and those would round."""
    result: Value = constant(1, x.dtype)
    if isinstance(exponent, int):
        if exponent < 0:
            raise ValueError("integers cannot be raised to a negative power")
        for bit in f"{exponent:b}":
            result = apply("multiply", result, result)
            result = apply("multiply", result, x) if bit == "1" else result
        return layout.broadcast_to(result, x.shape)
    # Past 63, only the powers of -1, 0 and 1 fit, and those depend on the parity alone.
    count = apply("abs", exponent)
    count = apply("minimum", count, apply("add", apply("bitwise_and", count, 1), 62))
    square = x
    for place in range(6):
        result = where(
            apply("bitwise_and", count, 1 << place), apply("multiply", result, square), result
        )
        square = apply("multiply", square, square)
    is_fraction = apply(
        "logical_and", apply("less", exponent, 0), apply("not_equal", apply("abs", x), 1)
    )
    return where(is_fraction, constant(0, x.dtype), result)


def _near_zero(x: Value, series: Sequence[float], elsewhere: Value) -> Value:
    """`series[0] * x + series[1] * x**2 + ...`, wherever its next term would round away."""
    total = scaled(x, series[-1])
    for coefficient in reversed(series[:-1]):
        total = apply("multiply", apply("add", total, coefficient), x)
    reach = float(np.finfo(x.dtype).eps) ** (1 / len(series))
    return where(apply("less", apply("abs", x), reach), total, elsewhere)

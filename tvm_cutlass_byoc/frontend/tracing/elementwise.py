"""Elementwise ops and casts, under their Relax names."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import sympy

from ...workloads.dtypes import HALVES
from ...workloads.elementwise import OPS
from . import dimensions, layout, limits, ramps
from .dimensions import Dim, at_most
from .values import (
    FOLD_LIMIT,
    SHAPE_LIMIT,
    Constant,
    Tensor,
    Value,
    common_dtype,
    constant,
    foldable,
    is_float,
)


class _Undecided(Exception):
    """The result is no expression of sizes, so the graph must compute it."""


def _on_naturals(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim]:
    """Flooring and truncating division agree only where nothing is negative."""

    def checked(a: Dim, b: Dim) -> Dim:
        if not (at_most(0, a) and at_most(1, b)):
            raise _Undecided
        return function(a, b)

    return checked


def _settled(compare: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim]:
    """A comparison that has one answer at every size in range is a constant."""
    return lambda a, b: dimensions.simplest(dimensions.plain(compare(a, b)))


def _choose(condition: Dim, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, int):
        return a if condition else b
    if isinstance(condition, sympy.Rel) and set(condition.args) == {a, b}:
        if isinstance(condition, sympy.Eq | sympy.Ne):
            return b if isinstance(condition, sympy.Eq) else a
        return (dimensions.maximum if condition.gts == a else dimensions.minimum)(a, b)
    raise _Undecided


# What an op gives for symbolic sizes.
_ON_SIZES: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    **dict.fromkeys(("divide", "floor_divide"), _on_naturals(operator.floordiv)),
    **dict.fromkeys(("mod", "floor_mod"), _on_naturals(operator.mod)),
    "maximum": dimensions.maximum,
    "minimum": dimensions.minimum,
    "negative": operator.neg,
    "abs": lambda a: dimensions.maximum(a, -a),
    "where": _choose,
    "equal": sympy.Eq,
    "not_equal": sympy.Ne,
    "less": _settled(sympy.Lt),
    "less_equal": _settled(sympy.Le),
    "greater": _settled(sympy.Gt),
    "greater_equal": _settled(sympy.Ge),
}
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "power")
_E5M2_OVERFLOW = 61440  # The least value that rounds past the largest, 57344.
_ON_BOOLEANS = {
    **dict.fromkeys(("add", "maximum"), "logical_or"),
    **dict.fromkeys(("multiply", "minimum"), "logical_and"),
    **{f"bitwise_{op}": f"logical_{op}" for op in ("and", "or", "xor", "not")},
}


def apply(op: str, *operands: Value | float) -> Value:
    """Numbers take the type of the last tensor. Broadcasts move past the op, to keep it small.

    Arithmetic with a number that 16 bits cannot hold is done in fp32, and rounded once.
    """
    like = next(x for x in reversed(operands) if isinstance(x, Value))
    if (
        op in _ARITHMETIC
        and like.dtype in HALVES
        and not all(fits(x, like.dtype) for x in operands)
    ):
        return cast(apply(op, *map(widened, operands)), like.dtype)
    values = [x if isinstance(x, Value) else constant(x, like.dtype) for x in operands]
    dtype = common_dtype(*(values[1:] if op == "where" else values))
    if op in ("floor", "ceil", "trunc", "round") and not is_float(dtype):
        return values[0]
    if dtype == "bool":
        op = _ON_BOOLEANS.get(op, op)
    shape = dimensions.broadcast(*(value.shape for value in values))
    values = [smallest(value) for value in values]
    dtype = "bool" if OPS[op].gives_bool else dtype
    small_shape = dimensions.broadcast(*(value.shape for value in values))
    result = (
        _fold(op, values, small_shape, dtype)
        or _shortcut(op, values)
        or Tensor(op, tuple(values), small_shape, dtype)
    )
    return layout.broadcast_to(result, shape)


def combined(op: str, *terms: Value) -> Value:
    """A binary op over any number of terms, from left to right."""
    return functools.reduce(functools.partial(apply, op), terms)


def where(condition: Value, a: Value, b: Value) -> Value:
    return apply("where", cast(condition, "bool"), a, b)


def cast(x: Value, dtype: str) -> Value:
    """A cast of a constant, or of a view of one, is done now."""
    if x.dtype == dtype:
        return x
    views: list[Tensor] = []
    base = x
    while isinstance(base, Tensor) and base.op in layout.VIEWS and len(views) < limits.NESTING:
        views.append(base)
        base = base.operands[0]
    # A matrix of bytes that becomes floats may be a weight, which a kernel reads as it is.
    is_packed = base.dtype in ("int8", "uint8") and len(base.shape) > 1 and is_float(dtype)
    if (
        isinstance(base, Tensor)
        or base.keeps_type
        or is_packed
        or (base.is_symbolic and "int" not in dtype)
    ):
        source = layout.unbroadcast(x)
        result: Value = Tensor("astype", (source,), source.shape, dtype, {"dtype": dtype})
        return layout.broadcast_to(result, x.shape)
    if dtype not in base.casts:
        base.casts[dtype] = replace(constant(base.array, dtype), name=base.name)
    result = base.casts[dtype]
    for view in reversed(views):
        result = replace(view, operands=(result,), dtype=dtype)
    return result


def fits(x: Any, dtype: str) -> bool:
    """Whether `dtype` surely holds a number or a size exactly. A tensor brings its own type."""
    if isinstance(x, Value):
        return True
    return isinstance(x, int | float) and float(constant(x, dtype).array) == x


def widened(x: Any) -> Any:
    """A 16-bit tensor in fp32, and anything else as it is."""
    return cast(x, "float32") if isinstance(x, Value) and x.dtype in HALVES else x


def in_fp32(function: Callable[..., Value]) -> Callable[..., Value]:
    """For an op of several steps, whose inner values may not fit 16 bits though its result does.

    The result takes the type of the first tensor.
    """

    @functools.wraps(function)
    def rounded_once(*args: Any) -> Value:
        dtype = next(x.dtype for x in args if isinstance(x, Value))
        return cast(function(*map(widened, args)), dtype)

    return rounded_once


def fill(shape: list[Dim] | dimensions.Shape, value: Value) -> Value:
    return layout.broadcast_to(layout.reshape(value, ()), shape)


def saturated(number: float, dtype: str) -> Constant:
    """The value of `dtype` that is nearest to `number`."""
    info = ml_dtypes.finfo(dtype) if is_float(dtype) else np.iinfo(dtype)
    kind = float if is_float(dtype) else int
    return constant(min(max(number, kind(info.min)), kind(info.max)), dtype)


def saturating_cast(x: Value, dtype: str, may_saturate: bool = True) -> Value:
    """A cast that gives fp8's largest value for any that is larger, on every target."""
    if dtype.startswith("float8") and x.dtype != dtype:
        if not may_saturate:
            raise ValueError("a cast to fp8 always saturates on a GPU")
        largest = float(ml_dtypes.finfo(dtype).max)
        x = clip(cast(x, "float32"), constant(-largest, "float32"), constant(largest, "float32"))
    return cast(x, dtype)


def overflowing_cast(x: Value, dtype: str) -> Value:
    """A cast that gives infinity for a value past e5m2's range, where a GPU's own saturates."""
    y = cast(x, dtype)
    if dtype != "float8_e5m2" or x.dtype == dtype or foldable(y):
        return y
    wide = cast(x, "float32")
    # The infinities are read from memory, since a literal would go through that same cast.
    infinities = constant([np.inf, -np.inf], dtype)
    signs = cast(apply("less", wide, 0), "int64")
    infinity = Tensor("take", (infinities, signs), signs.shape, dtype, {"axis": 0, "mode": "clip"})
    return where(apply("greater_equal", apply("abs", wide), _E5M2_OVERFLOW), infinity, y)


def clip(x: Value, low: Value | None, high: Value | None) -> Value:
    bounds = foldable(low, high) if low and high and not foldable(x) else []
    is_fixed = all(bound.size == 1 and bound.dtype != object for bound in bounds)
    if bounds and is_fixed and is_float(x.dtype):
        attrs = {"min": float(bounds[0].item()), "max": float(bounds[1].item())}
        return Tensor("clip", (x,), x.shape, x.dtype, attrs)
    x = apply("maximum", x, low) if low else x
    return apply("minimum", x, high) if high else x


def smallest(x: Value) -> Value:
    """`x` without its broadcast; rank 0 if it is a constant that holds one value."""
    x = layout.unbroadcast(x)
    if (arrays := foldable(x)) and 0 < arrays[0].size <= FOLD_LIMIT:
        first = arrays[0].flat[0]
        if arrays[0].size == 1 or (arrays[0] == first).all():
            return constant(np.array(first, arrays[0].dtype), x.dtype)
    return x


def _fold(op: str, values: list[Value], shape: dimensions.Shape, dtype: str) -> Value | None:
    arrays = foldable(*values)
    if not arrays or dimensions.product(shape) > FOLD_LIMIT:
        return None
    if all(array.dtype != object for array in arrays):
        with np.errstate(all="ignore"):
            return constant(OPS[op].numpy(*arrays), dtype)
    if op not in _ON_SIZES or is_float(dtype) or dimensions.product(shape) > SHAPE_LIMIT:
        return None
    arrays = [array.astype(object) for array in arrays]
    try:
        results = np.frompyfunc(_ON_SIZES[op], len(arrays), 1)(*arrays)
    except _Undecided:
        return None
    return constant(np.array(results, object), dtype)


def _shortcut(op: str, values: list[Value]) -> Value | None:
    """The identities that exporters leave in their masks."""
    scalars = [
        value.array.item() if isinstance(value, Constant) and not value.shape else None
        for value in values
    ]
    if op == "logical_and" and True in scalars:
        return values[1 - scalars.index(True)]
    if op == "where" and scalars[0] in (True, False):
        return values[1 if scalars[0] else 2]
    if op in ("greater_equal", "less") and scalars[1] == 0 and ramps.is_natural(values[0]):
        return constant(op == "greater_equal", "bool")
    return None

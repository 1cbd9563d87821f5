"""Matmuls, reductions, norms and activations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import dimensions, functions, indexing, layout
from .dimensions import Dim, at_most, axis_in, product, require_equal
from .elementwise import apply, cast, fill, in_fp32, saturated, where, widened
from .values import Tensor, Value, common_dtype, constant, foldable, is_float

_SWAP_HEADS = (0, 2, 1, 3)
_LONGEST_COUNT = 8192  # Past this, a sum for each element costs more than TVM's scan.


def matmul(a: Value, b: Value, out_dtype: str | None = None) -> Value:
    """NumPy's matmul."""
    require_equal(a.shape[-1], b.shape[-2 if len(b.shape) > 1 else 0])
    batch = dimensions.broadcast(a.shape[:-2], b.shape[:-2])
    shape = batch + a.shape[-2:-1] + (b.shape[-1:] if len(b.shape) > 1 else ())
    if out_dtype is None or a.dtype == b.dtype == out_dtype:
        return Tensor("matmul", (a, b), shape, common_dtype(a, b))
    return Tensor("matmul", (a, b), shape, out_dtype, {"out_dtype": out_dtype})


def gemm(
    a: Value, b: Value, c: Value | None, alpha: float, beta: float, sums: Value | None = None
) -> Value:
    """`alpha * a @ b + beta * c`. The product may overflow 16 bits before it is scaled.

    `sums` is `a @ b`, where the caller has a better way to it.
    """
    is_scaled = alpha != 1 or (c and beta not in (0, 1))
    y = functions.scaled(sums or matmul(a, b, widened(a).dtype if is_scaled else None), alpha)
    y = apply("add", y, functions.scaled(cast(c, y.dtype), beta)) if c and beta else y
    return cast(y, a.dtype)


def attention(
    q: Value, k: Value, v: Value, mask: Value | None, scale: float | None, is_causal: bool
) -> Value:
    """Over [batch, heads, tokens, depth]. A boolean mask is true where a key is seen.

    Groups of query heads may share a key and a value. A query that sees no key gives zeros.
    """
    require_equal(q.shape[3], k.shape[3])
    dimensions.exact_quotient(q.shape[1], k.shape[1])
    for axis in range(3):
        require_equal(k.shape[axis], v.shape[axis])
    require_equal(q.shape[0], k.shape[0])
    operands = tuple(layout.transpose(x, _SWAP_HEADS) for x in (q, k, v))
    if mask:
        if mask.dtype == "bool":
            mask = where(mask, constant(0, q.dtype), constant(-math.inf, q.dtype))
        dimensions.broadcast(mask.shape, (*q.shape[:3], k.shape[2]))
        operands += (layout.broadcast_to(mask, (1, 1, 1, k.shape[2])),)
    attrs = {"scale": scale, "causal_mask": "TopLeft" if is_causal else None}
    shape = (*operands[0].shape[:3], v.shape[3])
    y = Tensor("nn.attention", operands, shape, common_dtype(q, k, v), attrs)
    return layout.transpose(y, _SWAP_HEADS)


def along_axis(vector: Value, x: Value, axis: int) -> Value:
    """`vector`, shaped to broadcast along one axis of `x`."""
    rank = len(x.shape)
    return layout.reshape(vector, vector.shape + (1,) * (rank - 1 - axis_in(rank, axis)))


def reduce(op: str, x: Value, axes: Sequence[int] | None, keepdims: bool) -> Value:
    """`axes` of None means all of them."""
    rank = len(x.shape)
    axes = sorted({axis_in(rank, axis) for axis in (range(rank) if axes is None else axes)})
    kept = (1 if axis in axes else dim for axis, dim in enumerate(x.shape))
    shape = tuple(dim for axis, dim in enumerate(kept) if keepdims or axis not in axes)
    if not axes:
        return x
    if _count(x, axes) == 0:
        return fill(shape, identity(op, x.dtype))
    if x.dtype == "bool":  # TVM reduces numbers only.
        return cast(reduce(op, cast(x, "int32"), axes, keepdims), "bool")
    if op == "mean" and not is_float(x.dtype):  # TVM would divide in floats.
        total = reduce("sum", cast(x, "int64"), axes, keepdims)
        return cast(apply("divide", total, _count(x, axes)), x.dtype)
    arrays = foldable(x) and foldable(widened(x))
    if arrays and (op in ("sum", "prod") or (op != "mean" and arrays[0].dtype != object)):
        folded = getattr(np, op)(arrays[0], tuple(axes), keepdims=True)
        return constant(folded.reshape(shape), x.dtype)
    return Tensor(op, (x,), shape, x.dtype, {"axis": axes, "keepdims": bool(keepdims)})


def identity(op: str, dtype: str) -> Value:
    """What a reduction of nothing gives."""
    number = {"sum": 0, "prod": 1, "max": -math.inf, "min": math.inf, "mean": math.nan}[op]
    if dtype == "bool":
        return constant(number > 0, dtype)
    return constant(number, dtype) if is_float(dtype) else saturated(number, dtype)


def arg_reduce(op: str, x: Value, axis: int, keepdims: bool, prefer_last: bool) -> Value:
    axis = axis_in(len(x.shape), axis)
    if prefer_last:
        from_end = arg_reduce(op, layout.flip(x, axis), axis, keepdims, False)
        return apply("subtract", x.shape[axis] - 1, from_end)
    shape = x.shape[:axis] + (1,) * keepdims + x.shape[axis + 1 :]
    return Tensor(op, (x,), shape, "int64", {"axis": axis, "keepdims": bool(keepdims)})


def cumsum(x: Value, axis: int, exclusive: bool) -> Value:
    axis = axis_in(len(x.shape), axis)
    length = x.shape[axis]
    if is_float(x.dtype) or axis != len(x.shape) - 1 or not at_most(length, _LONGEST_COUNT):
        return Tensor(
            "cumsum", (x,), x.shape, x.dtype, {"axis": axis, "exclusive": bool(exclusive)}
        )
    # Counts of tokens are a masked sum: one small kernel, where TVM's scan takes several.
    positions = indexing.arange(0, length, 1, "int64")
    order = "less" if exclusive else "less_equal"
    is_earlier = apply(order, positions, layout.expand_dims(positions, [1]))
    terms = where(is_earlier, layout.expand_dims(x, [-2]), constant(0, x.dtype))
    return reduce("sum", terms, [-1], False)


def argsort(x: Value, axis: int, descending: bool) -> Value:
    attrs = {"axis": axis_in(len(x.shape), axis), "descending": descending, "dtype": "int64"}
    return Tensor("argsort", (widened(x),), x.shape, "int64", attrs)


def activation(op: str, x: Value, **attrs: Any) -> Value:
    """One of Relax's `nn` ops that keep the shape."""
    return Tensor(f"nn.{op}", (x,), x.shape, x.dtype, attrs)


def softmax(op: str, x: Value, axis: int) -> Value:
    return activation(op, x, axis=axis_in(len(x.shape), axis))


@in_fp32
def variance(
    x: Value, mean: Value, axes: Sequence[int] | None, keepdims: bool, correction: float = 0
) -> Value:
    """The sum of squared deviations, over the count less `correction`."""
    spread = reduce("mean", apply("power", apply("subtract", x, mean), 2), axes, keepdims)
    if not correction:
        return spread
    count = cast(constant(_count(x, axes), "int64"), x.dtype)
    degrees = apply("maximum", apply("subtract", count, correction), 0)
    return apply("multiply", spread, apply("divide", count, degrees))


def layer_norm(
    x: Value, gain: Value | None, bias: Value | None, first_axis: int, epsilon: float
) -> Value:
    """Normalise over `first_axis` and all later axes."""
    return _norm("nn.layer_norm", x, [gain, bias], axis_in(len(x.shape), first_axis), epsilon)


def rms_norm(x: Value, gain: Value | None, first_axis: int, epsilon: float) -> Value:
    axis = axis_in(len(x.shape), first_axis)
    if axis == 0:  # TVM's kernel needs an axis that is not normalised.
        return layout.squeeze(rms_norm(layout.expand_dims(x, [0]), gain, 1, epsilon), [0])
    return _norm("nn.rms_norm", x, [gain], axis, epsilon)


@in_fp32
def batch_norm(x: Value, statistics: Sequence[Value | None], axis: int, epsilon: float) -> Value:
    """For inference; `statistics` are the gain, bias, mean and variance."""
    gain, bias, mean, spread = (v and along_axis(cast(v, x.dtype), x, axis) for v in statistics)
    if not (mean and spread):
        raise ValueError("it has no running statistics")
    scale = apply("divide", gain or 1, apply("sqrt", apply("add", spread, epsilon)))
    return _affine(apply("subtract", x, mean), scale, bias)


def group_norm(
    x: Value, groups: Dim, gain: Value | None, bias: Value | None, epsilon: float
) -> Value:
    rows = layer_norm(layout.reshape(x, (x.shape[0], groups, -1)), None, None, -1, epsilon)
    affine = (v and along_axis(cast(v, x.dtype), x, 1) for v in (gain, bias))
    return _affine(layout.reshape(rows, x.shape), *affine)


def _norm(op: str, x: Value, affine: list[Value | None], axis: int, epsilon: float) -> Value:
    """Relax takes a gain and a bias only in the type of `x` and the shape of one of its rows."""
    row = x.shape[axis:]
    given = [v for v in affine if v]
    if any(v.dtype != x.dtype or product(v.shape[: -len(row)]) != 1 for v in given):
        y = _norm(op, widened(x), [None] * len(affine), axis, epsilon)
        return cast(_affine(y, *(v and cast(v, y.dtype) for v in affine)), x.dtype)
    operands = [
        layout.reshape(layout.broadcast_to(v or constant(default, x.dtype), row), row)
        for v, default in zip(affine, (1, 0), strict=False)
    ]
    attrs = {"axes": list(range(axis, len(x.shape))), "epsilon": epsilon}
    return Tensor(op, (x, *operands), x.shape, x.dtype, attrs)


def _affine(x: Value, gain: Value | None, bias: Value | None = None) -> Value:
    x = apply("multiply", x, gain) if gain else x
    return apply("add", x, bias) if bias else x


def _count(x: Value, axes: Sequence[int] | None) -> Dim:
    return product(x.shape if axes is None else [x.shape[axis] for axis in axes])

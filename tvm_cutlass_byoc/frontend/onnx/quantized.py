"""The rows of the ONNX table for quantized models.

A product of two dequantized tensors multiplies their 8-bit values, and scales the sums.
"""

from dataclasses import dataclass, field

import numpy as np

from ..tracing import layers, layout
from ..tracing.dimensions import axis_in
from ..tracing.elementwise import apply, cast, clip, saturating_cast, where
from ..tracing.source import Converter, SourceOp
from ..tracing.values import Constant, Tensor, Value, constant, is_float
from .reader import dtype_name


@dataclass(frozen=True)
class Quantized:
    """Stands for (values - zero) * scale. The last two broadcast to the first."""

    values: Value
    scale: Value
    zero: Value | None


@dataclass(frozen=True, eq=False, repr=False)
class _Dequantized(Tensor):
    source: Quantized = field(kw_only=True)


def product(a: Value, b: Value) -> Value | None:
    """`a @ b` in fp32, if both come from 8 bits and no scale varies along K."""
    left, right = _source(a), _source(b)
    if not (left and right and _is_even_along(left, -1) and _is_even_along(right, -2)):
        return None
    kinds = {(np.dtype(x.values.dtype).itemsize, is_float(x.values.dtype)) for x in (left, right)}
    has_zero = left.zero or right.zero
    is_direct = kinds == {(1, False)} or (kinds == {(1, True)} and not has_zero)
    return scaled_product(left, right) if is_direct else None


def _source(x: Value) -> Quantized | None:
    if isinstance(x, _Dequantized):
        return x.source
    if isinstance(x, Tensor) and x.op == "permute_dims" and (found := _source(x.operands[0])):
        axes = x.attrs["axes"]

        def turned(part: Value) -> Value:
            return layout.transpose(part, axes) if part.shape else part

        return Quantized(
            turned(found.values), turned(found.scale), found.zero and turned(found.zero)
        )
    return None


def _is_even_along(x: Quantized, axis: int) -> bool:
    return len(x.values.shape) > 1 and (not x.scale.shape or x.scale.shape[axis] == 1)


def scaled_product(a: Quantized, b: Quantized, bias: Value | None = None) -> Value:
    """In fp32. `bias` holds integers, at the scale of the sums."""
    if is_float(a.values.dtype):
        sums = layers.matmul(a.values, b.values, "float32")
    else:
        sums = integer_product(a, b)
        sums = cast(apply("add", sums, bias) if bias else sums, "float32")
    return apply("multiply", sums, apply("multiply", *(cast(x.scale, "float32") for x in (a, b))))


def integer_product(left: Quantized, right: Quantized) -> Value:
    """(a - a_zero) @ (b - b_zero). Zero points come off afterwards, so operands keep 8 bits."""
    a, a_zero, b, b_zero = left.values, left.zero, right.values, right.zero
    sums = layers.matmul(a, b, "int32")
    if a_zero:
        columns = layers.reduce("sum", cast(b, "int32"), [-2], keepdims=True)
        sums = apply("subtract", sums, apply("multiply", cast(a_zero, "int32"), columns))
    if b_zero:
        rows = layers.reduce("sum", _less_zero(a, a_zero, "int32"), [-1], keepdims=True)
        sums = apply("subtract", sums, apply("multiply", rows, cast(b_zero, "int32")))
    return sums


def _less_zero(values: Value, zero: Value | None, dtype: str) -> Value:
    values = cast(values, dtype)
    return apply("subtract", values, cast(zero, dtype)) if zero else values


def unless_zero(zero: Value | None) -> Value | None:
    return None if isinstance(zero, Constant) and not zero.array.astype("float32").any() else zero


def spread(part: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or a zero point, which is for the whole of `x`, for each index of an axis, or for
    each block of indices, shaped to broadcast to it."""
    if block:
        return layout.slice_axis(layout.repeat(part, block, axis), axis, 0, x.shape[axis], 1)
    if part.shape in ((), (1,)):
        return layout.reshape(part, ())
    if len(part.shape) > 1:
        return part
    axis = axis_in(len(x.shape), axis)
    return layout.reshape(part, [x.shape[n] if n == axis else 1 for n in range(len(x.shape))])


def _parts(
    node: SourceOp, x: Value, scale: Value, zero: Value | None
) -> tuple[Value, Value | None]:
    place, zero = (node.attrs.get("axis", 1), node.attrs.get("block_size", 0)), unless_zero(zero)
    return spread(scale, x, *place), zero and spread(zero, x, *place)


def rounded(x: Value, zero: Value | None, dtype: str) -> Value:
    """To the nearest value of an integer type, after adding the zero point."""
    x, limits = apply("round", cast(x, "float32")), np.iinfo(dtype)
    x = apply("add", x, cast(zero, "float32")) if zero else x
    return cast(clip(x, constant(limits.min, "float32"), constant(limits.max, "float32")), dtype)


def _quantize(node: SourceOp, x: Value, scale: Value, zero: Value | None = None) -> Value:
    get = node.attrs.get
    code, saturates = get("output_dtype"), get("saturate", 1)
    dtype = dtype_name(code) if code else zero.dtype if zero else "uint8"
    scale, zero = _parts(node, x, scale, zero)
    precision = dtype_name(code) if (code := get("precision")) else scale.dtype
    scaled = apply("divide", cast(x, precision), cast(scale, precision))
    if not is_float(dtype):
        return rounded(scaled, zero, dtype)
    scaled = apply("add", scaled, cast(zero, precision)) if zero else scaled
    return saturating_cast(scaled, dtype, saturates)


def _dequantize(node: SourceOp, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = dtype_name(code) if (code := node.attrs.get("output_dtype")) else scale.dtype
    block = node.attrs.get("block_size")
    axis = axis_in(len(x.shape), node.attrs.get("axis", 1)) if block else 0
    if block and x.shape[axis] == scale.shape[axis] * block:
        # With an axis for each block's own values, a dense layer can see its groups.
        grouped = layout.reshape(x, (*scale.shape[: axis + 1], block, *x.shape[axis + 1 :]))
        zero = unless_zero(zero)
        zero = zero and layout.expand_dims(zero, [axis + 1])
        scale = layout.expand_dims(scale, [axis + 1])
        return layout.reshape(decoded(Quantized(grouped, scale, zero), dtype), x.shape)
    source = Quantized(x, *_parts(node, x, scale, zero))
    result = decoded(source, dtype)
    is_plain = isinstance(result, Tensor) and result.op in ("multiply", "astype")
    return _Dequantized(**vars(result), source=source) if is_plain else result


def decoded(x: Quantized, dtype: str) -> Value:
    """fp32 holds a difference of 16-bit integers, and a 16-bit float one of bytes."""
    wide = dtype if np.dtype(x.values.dtype).itemsize == 1 and x.scale.dtype == dtype else "float32"
    return cast(apply("multiply", _less_zero(x.values, x.zero, wide), cast(x.scale, wide)), dtype)


def dynamic_quantize(node: SourceOp, x: Value) -> tuple[Value, ...]:
    """The range is the whole tensor's, and includes zero."""
    low = apply("minimum", layers.reduce("min", x, None, keepdims=False), 0)
    high = apply("maximum", layers.reduce("max", x, None, keepdims=False), 0)
    scale = apply("divide", apply("subtract", high, low), 255)
    scale = where(apply("equal", high, low), constant(1, x.dtype), scale)
    zero = rounded(apply("negative", apply("divide", low, scale)), None, "uint8")
    return rounded(apply("divide", x, scale), zero, "uint8"), scale, zero


def _matmul_n_bits(
    node: SourceOp,
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    order: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """The weights are [N, blocks, bytes], unsigned, and by default half their range too high."""
    k, n, block = (node.attrs[name] for name in ("K", "N", "block_size"))
    bits = node.attrs.one_of("bits", 4, 8)
    if order:
        raise ValueError("its g_idx is not supported")
    frame = (n, blocks := -(-k // block), block)
    zero: Value = constant(1 << bits - 1, a.dtype)
    if zeros:
        zero = zeros if is_float(zeros.dtype) else _unpacked(zeros, bits)
        zero = layout.slice_axis(layout.reshape(zero, (n, -1, 1)), 1, 0, blocks, 1)
    values = layout.reshape(_unpacked(packed, bits), frame)
    weight = decoded(Quantized(values, layout.reshape(scales, (n, blocks, 1)), zero), a.dtype)
    weight = layout.slice_axis(layout.reshape(weight, (n, blocks * block)), 1, 0, k, 1)
    y = layers.matmul(a, layout.transpose(weight))
    return apply("add", y, bias) if bias else y


def _unpacked(packed: Value, bits: int) -> Value:
    """With an axis more, for the halves of each byte. The low one comes first."""
    if bits == 8:
        return packed
    column = layout.expand_dims(packed, [-1])
    return layout.concat([apply("bitwise_and", column, 15), apply("right_shift", column, 4)], -1)


CONVERTERS: dict[str, Converter] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": dynamic_quantize,
    "com.microsoft.QuantizeLinear": _quantize,
    "com.microsoft.DequantizeLinear": _dequantize,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
}

"""The rows of the ONNX table for ops that take quantized operands, with their scales.

onnxruntime's quantizers write them for dynamic quantization, and in their QOperator format.
Products multiply the 8-bit values. Any other op computes on the dequantized ones.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..tracing import layers, layout, windows
from ..tracing.elementwise import apply, cast, fill, where
from ..tracing.functions import scaled
from ..tracing.source import Converter, SourceOp, ignoring_node
from ..tracing.values import Value, constant, is_float
from . import contrib, images
from . import layers as onnx_layers
from .quantized import (
    Quantized,
    decoded,
    dynamic_quantize,
    integer_product,
    rounded,
    scaled_product,
    spread,
    unless_zero,
)

_WIDE = "float32"
_UNIT = constant(1, _WIDE)


def _operand(values: Value, scale: Value, zero: Value | None, axis: int) -> Quantized:
    """One of a product's, whose scales may differ along one axis."""
    if len(values.shape) < 2:
        raise ValueError("its operands must be matrices")
    if is_float(values.dtype):
        raise ValueError("only its integer form is supported")
    zero = unless_zero(zero)
    return Quantized(values, spread(scale, values, axis), zero and spread(zero, values, axis))


def _dequantized(values: Value, scale: Value, zero: Value | None = None) -> Value:
    """With one scale for the whole tensor."""
    zero = unless_zero(zero)
    parts = layout.reshape(scale, ()), zero and layout.reshape(zero, ())
    return decoded(Quantized(values, *parts), _WIDE)


def _requantized(y: Value, scale: Value, zero: Value | None, dtype: str, axis: int = -2) -> Value:
    """`dtype` serves where there is no zero point to give the type."""
    y = apply("divide", y, cast(spread(scale, y, axis), _WIDE))
    return rounded(y, unless_zero(zero and spread(zero, y, axis)), zero.dtype if zero else dtype)


def _matmul_integer(
    node: SourceOp, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return integer_product(_operand(a, _UNIT, a_zero, -2), _operand(b, _UNIT, b_zero, -1))


def _matmul_to_float(
    node: SourceOp,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = scaled_product(_operand(a, a_scale, a_zero, -2), _operand(b, b_scale, b_zero, -1))
    return contrib.plus(cast(y, a_scale.dtype), bias)


def _dynamic_matmul(node: SourceOp, a: Value, b: Value, b_scale: Value, *rest: Value) -> Value:
    values, scale, zero = dynamic_quantize(node, a)
    return _matmul_to_float(node, values, b, scale, b_scale, zero, *rest)


def _matmul(node: SourceOp, *operands: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    if is_float(zero.dtype):
        raise ValueError("only its integer form is supported")
    y = scaled_product(_operand(a, a_scale, a_zero, -2), _operand(b, b_scale, b_zero, -1))
    return _requantized(y, scale, zero, a.dtype)


def _gemm(
    node: SourceOp,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Value:
    """With no scale for its result, that stays in floats."""
    a = layout.transpose(a) if node.attrs.get("transA") else a
    b = layout.transpose(b) if node.attrs.get("transB") else b
    y = scaled_product(_operand(a, a_scale, a_zero, -2), _operand(b, b_scale, b_zero, -1), bias)
    y = scaled(y, node.attrs.get("alpha", 1))
    return _requantized(y, scale, zero, a.dtype) if scale else y


def _conv_integer(
    node: SourceOp, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    """conv(x - x_zero, w - w_zero). Zero points come off afterwards, so operands keep 8 bits."""
    kernel, groups = images.filter_windows(node, x, w), node.attrs.get("group", 1)
    if x_zero := unless_zero(x_zero):  # The padding stands for real zeros.
        for axis, window in enumerate(kernel, 2):
            x = layout.pad(x, axis, (window.before, window.after), x_zero)
        kernel = [window._replace(before=0, after=0) for window in kernel]

    def centred(filters: Value, totals: Value) -> Value:
        """conv(x - x_zero, filters), given the sum of each filter."""
        y = windows.convolution(x, filters, None, kernel, groups, "int32")
        if not x_zero:
            return y
        offsets = apply("multiply", totals, cast(layout.reshape(x_zero, ()), "int32"))
        return apply("subtract", y, spread(offsets, y, 1))

    sums = centred(w, layers.reduce("sum", cast(w, "int32"), range(1, len(w.shape)), False))
    if w_zero := unless_zero(w_zero):
        ones = fill((groups, *w.shape[1:]), constant(1, w.dtype))
        patches = centred(ones, constant(math.prod(w.shape[1:]), "int32"))
        patches = layout.repeat(patches, w.shape[0] // groups, 1)
        offsets = apply("multiply", patches, cast(spread(w_zero, sums, 1), "int32"))
        sums = apply("subtract", sums, offsets)
    return sums


def _conv(node: SourceOp, *operands: Value) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = operands
    sums = _conv_integer(node, x, w, x_zero, w_zero)
    sums = apply("add", sums, spread(bias[0], sums, 1)) if any(bias) else sums
    steps = apply("multiply", layout.reshape(x_scale, ()), spread(w_scale, sums, 1))
    return _requantized(apply("multiply", cast(sums, _WIDE), steps), scale, zero, x.dtype, 1)


def _on_dequantized(function: Converter, count: int = 1) -> Converter:
    """For an op that takes `count` tensors, each with a scale and a zero point, then its own."""

    def convert(node: SourceOp, *operands: Value) -> Value:
        scale, *zero = operands[3 * count :]
        y = function(node, *_each_dequantized(operands[: 3 * count]))
        return _requantized(y, scale, next(iter(zero), None), operands[0].dtype)

    return convert


def _each_dequantized(triples: Sequence[Value]) -> list[Value]:
    return [_dequantized(*triples[start : start + 3]) for start in range(0, len(triples), 3)]


def _concat(node: SourceOp, scale: Value, zero: Value, *parts: Value) -> Value:
    y = layout.concat(_each_dequantized(parts), node.attrs["axis"])
    return _requantized(y, scale, zero, zero.dtype)


def _where(node: SourceOp, condition: Value, *operands: Value) -> Value:
    return _on_dequantized(ignoring_node(where, condition), 2)(node, *operands)


def _softmax(node: SourceOp, x: Value) -> Value:
    """It names the opset of the Softmax that it replaced."""
    original = replace(node, opset=node.attrs["opset"])
    return onnx_layers.softmax("softmax", original, x, default_axis=-1)


def _attention(
    node: SourceOp,
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    *cache: Value | None,
) -> Value:
    qkv = _matmul_to_float(node, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return contrib.self_attention(node, qkv, mask, None, cache)


def _embed_layer_norm(node: SourceOp, ids: Value, segments: Value, *rest: Value) -> tuple:
    """Three tables, a gain and a shift come before the mask, and their scales after it."""
    triples = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    weights = [each[0] and _dequantized(*each) for each in triples]
    operands = [ids, segments, *weights, rest[5]]
    return contrib.embed_layer_norm(node, *operands)


_MICROSOFT: dict[str, Converter] = {
    "QGemm": _gemm,
    "QLinearConv": _conv,
    "MatMulIntegerToFloat": _matmul_to_float,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embed_layer_norm,
    "QLinearAdd": _on_dequantized(ignoring_node(apply, "add"), 2),
    "QLinearMul": _on_dequantized(ignoring_node(apply, "multiply"), 2),
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "QLinearSoftmax": _on_dequantized(_softmax),
    "QLinearSigmoid": _on_dequantized(ignoring_node(apply, "sigmoid")),
    "QLinearLeakyRelu": _on_dequantized(onnx_layers.CONVERTERS["LeakyRelu"]),
    "QLinearAveragePool": _on_dequantized(images.CONVERTERS["AveragePool"]),
    "QLinearGlobalAveragePool": _on_dequantized(images.CONVERTERS["GlobalAveragePool"]),
}
CONVERTERS: dict[str, Converter] = {
    "MatMulInteger": _matmul_integer,
    "QLinearMatMul": _matmul,
    "ConvInteger": _conv_integer,
    "QLinearConv": _conv,
    **{f"com.microsoft.{name}": converter for name, converter in _MICROSOFT.items()},
}

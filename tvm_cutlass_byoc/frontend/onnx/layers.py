"""The rows of the ONNX table for matmuls, norms, activations and attention."""

import functools
import math

from ..tracing import functions, indexing, layers, layout
from ..tracing.dimensions import Dim, axis_in, exact_quotient
from ..tracing.einsum import einsum
from ..tracing.elementwise import apply, cast, fill, in_fp32, where
from ..tracing.functions import scaled
from ..tracing.source import Converter, SourceOp
from ..tracing.values import Value, constant
from . import quantized
from .reader import dtype_name

_GELUS = {b"none": "gelu", b"tanh": "gelu_tanh"}


def _gemm(node: SourceOp, a: Value, b: Value, c: Value | None = None) -> Value:
    get = node.attrs.get
    a = layout.swap_last_axes(a) if get("transA") and len(a.shape) > 1 else a
    b = layout.transpose(b) if get("transB") else b
    return layers.gemm(a, b, c, get("alpha", 1), get("beta", 1), quantized.product(a, b))


def _matmul(node: SourceOp, a: Value, b: Value) -> Value:
    return cast(quantized.product(a, b) or layers.matmul(a, b), a.dtype)


def softmax(op: str, node: SourceOp, x: Value, *, default_axis: int = 1) -> Value:
    if node.opset >= 13:
        return layers.softmax(op, x, node.attrs.get("axis", -1))
    # Until opset 13 it covered the axis and all later ones.
    axis = axis_in(len(x.shape), node.attrs.get("axis", default_axis))
    return layout.reshape(layers.softmax(op, layout.reshape(x, (*x.shape[:axis], -1)), -1), x.shape)


def _layer_norm(
    node: SourceOp, x: Value, gain: Value, bias: Value | None = None
) -> tuple[Value, ...]:
    axis, epsilon = node.attrs.get("axis", -1), node.attrs.get("epsilon", 1e-5)
    axes = range(axis_in(len(x.shape), axis), len(x.shape))
    wide = cast(x, dtype_name(node.attrs.get("stash_type", 1)))
    mean = layers.reduce("mean", wide, axes, True)
    scale = apply("rsqrt", apply("add", layers.variance(wide, mean, axes, True), epsilon))
    return layers.layer_norm(x, gain, bias, axis, epsilon), mean, scale


def rms_norm(node: SourceOp, x: Value, gain: Value) -> Value:
    return layers.rms_norm(x, gain, node.attrs.get("axis", -1), node.attrs.get("epsilon", 1e-5))


def _batch_norm(node: SourceOp, x: Value, *statistics: Value) -> Value:
    # Until opset 14, only its results for the new statistics said so.
    if node.attrs.get("training_mode") or (node.opset < 14 and len(node.results) > 1):
        raise ValueError("the model was exported in training mode; call eval() first")
    return layers.batch_norm(x, statistics, 1, node.attrs.get("epsilon", 1e-5))


def _attention(
    node: SourceOp, q: Value, k: Value, v: Value, mask: Value | None = None, *cache: Value | None
) -> Value:
    get = node.attrs.get
    if any(cache) or max(get("left_window_size", -1), get("right_window_size", -1)) >= 0:
        raise ValueError("a key-value cache or a window is not supported")
    is_packed = len(q.shape) == 3
    q = in_heads(node, q, "q_num_heads")
    k, v = (in_heads(node, x, "kv_num_heads") for x in (k, v))
    if mask and mask.shape[-1] != k.shape[2]:  # Keys past the end of a mask are hidden.
        hidden = constant(False if mask.dtype == "bool" else -math.inf, mask.dtype)
        mask = layout.pad(mask, -1, (0, k.shape[2] - mask.shape[-1]), hidden)
    if mask and mask.dtype != "bool":
        mask = cast(mask, q.dtype)
    operands = q, k, cast(v, q.dtype), mask, get("scale"), bool(get("is_causal"))
    cap = get("softcap", 0)
    y = _capped_attention(*operands, cap) if cap > 0 else layers.attention(*operands)
    return join_heads(y) if is_packed else y


@in_fp32
def _capped_attention(
    q: Value, k: Value, v: Value, mask: Value | None, scale: float | None, causal: bool, cap: float
) -> Value:
    """Relax's attention cannot pass its scores through a tanh."""
    k, v = (layout.repeat(x, exact_quotient(q.shape[1], x.shape[1]), 1) for x in (k, v))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    scores = scaled(layers.matmul(q, layout.swap_last_axes(k)), scale / cap)
    scores = scaled(apply("tanh", scores), cap)
    zero, hidden = constant(0, q.dtype), constant(-math.inf, q.dtype)
    if mask:
        scores = apply("add", scores, where(mask, zero, hidden) if mask.dtype == "bool" else mask)
    if causal:
        seen = indexing.triangle(fill(scores.shape[2:], constant(True, "bool")), 0, upper=False)
        scores = where(seen, scores, hidden)
    sees_none = apply("equal", layers.reduce("max", scores, [-1], True), hidden)
    return layers.matmul(where(sees_none, zero, layers.softmax("softmax", scores, -1)), v)


def _rotary_embedding(
    node: SourceOp, x: Value, cos: Value, sin: Value, positions: Value | None = None
) -> Value:
    is_packed = len(x.shape) == 3
    x = in_heads(node, x, "num_heads")
    if positions:
        cos, sin = (indexing.take(table, positions, 0, "wrap") for table in (cos, sin))
    width = node.attrs.get("rotary_embedding_dim") or x.shape[-1]
    y = rotate(x, cos, sin, width, node.attrs.get("interleaved"))
    return join_heads(y) if is_packed else y


def rotate(x: Value, cos: Value, sin: Value, width: Dim, is_interleaved: bool) -> Value:
    """The first `width` columns of [batch, heads, tokens, depth], by [batch, tokens, width / 2]."""
    cos, sin = (layout.expand_dims(angles, [1]) for angles in (cos, sin))
    turned, kept = layout.split(x, [width, x.shape[-1] - width], -1)
    pairs, axis = ((-1, 2), -1) if is_interleaved else ((2, -1), -2)
    a, b = indexing.unstack(layout.reshape(turned, (*x.shape[:3], *pairs)), axis)
    halves = (
        apply("subtract", apply("multiply", a, cos), apply("multiply", b, sin)),
        apply("add", apply("multiply", a, sin), apply("multiply", b, cos)),
    )
    return layout.concat([layout.reshape(layout.stack(halves, axis), turned.shape), kept], -1)


def join_heads(x: Value) -> Value:
    return layout.reshape(layout.transpose(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], -1))


def in_heads(node: SourceOp, x: Value, count: str) -> Value:
    """`x` as [batch, heads, tokens, depth]. If it is so already, its shape gives the count."""
    if len(x.shape) == 3:
        return split_heads(x, node.attrs[count])
    node.attrs.ignore(count)
    return x


def split_heads(x: Value, heads: int) -> Value:
    return layout.transpose(layout.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3))


CONVERTERS: dict[str, Converter] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": lambda node, *operands: einsum(node.attrs["equation"].decode(), operands),
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
    "Softmax": functools.partial(softmax, "softmax"),
    "LogSoftmax": functools.partial(softmax, "log_softmax"),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": rms_norm,
    "BatchNormalization": _batch_norm,
    "Relu": lambda node, x: layers.activation("relu", x),
    "Gelu": lambda node, x: layers.activation(_GELUS[node.attrs.one_of("approximate", *_GELUS)], x),
    "Softplus": lambda node, x: functions.softplus(x),
    "LeakyRelu": lambda node, x: layers.activation(
        "leakyrelu", x, alpha=node.attrs.get("alpha", 0.01)
    ),
    "PRelu": lambda node, x, slope: functions.prelu(x, slope),
    "Elu": lambda node, x: functions.elu(x, node.attrs.get("alpha", 1)),
    "Celu": lambda node, x: functions.celu(x, node.attrs.get("alpha", 1)),
    "Selu": lambda node, x: functions.elu(
        x, node.attrs.get("alpha", 1.6732632), node.attrs.get("gamma", 1.050701)
    ),
    "Softsign": lambda node, x: functions.softsign(x),
    "Mish": lambda node, x: functions.mish(x),
    "HardSigmoid": lambda node, x: functions.hard_sigmoid(
        x, node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5)
    ),
    "HardSwish": lambda node, x: functions.hard_swish(x),
    "Swish": lambda node, x: functions.swish(x, node.attrs.get("alpha", 1)),
}

"""The rows of the ONNX table for the fused ops that onnxruntime's optimizer writes."""

import functools
from collections.abc import Sequence

from ..tracing import functions, indexing, layers, layout
from ..tracing.dimensions import Dim, exact_quotient
from ..tracing.elementwise import apply, cast, where
from ..tracing.source import Converter, SourceOp
from ..tracing.values import Value, constant
from .layers import join_heads, rms_norm, rotate, split_heads

_EPSILON = 1e-12


def plus(x: Value, term: Value | None) -> Value:
    return apply("add", x, term) if term else x


def _gelu(kind: str, node: SourceOp, x: Value, bias: Value | None = None) -> Value:
    return layers.activation(kind, plus(x, bias))


def _skip_layer_norm(
    node: SourceOp,
    x: Value,
    skip: Value,
    gain: Value,
    shift: Value | None = None,
    bias: Value | None = None,
) -> tuple[Value | None, ...]:
    """Its mean and its scale are outputs for training alone."""
    total = apply("add", plus(x, bias), skip)
    normal = layers.layer_norm(total, gain, shift, -1, node.attrs.get("epsilon", _EPSILON))
    return normal, None, None, total


def _skip_rms_norm(
    node: SourceOp, x: Value, skip: Value, gain: Value, bias: Value | None = None
) -> tuple[Value | None, ...]:
    total = apply("add", plus(x, bias), skip)
    return layers.rms_norm(total, gain, -1, node.attrs.get("epsilon", _EPSILON)), None, None, total


def embed_layer_norm(
    node: SourceOp,
    ids: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
) -> tuple[Value, ...]:
    positions = positions or indexing.along(1, 2, ids.shape[1])
    total = indexing.take(word_table, ids, 0, "clip")
    for table, rows in ((position_table, positions), (segment_table, segments)):
        total = plus(total, table and rows and indexing.take(table, rows, 0, "clip"))
    ones = apply("equal", mask, 1) if mask else layout.broadcast_to(constant(0, "bool"), ids.shape)
    lengths = layers.reduce("sum", cast(ones, "int32"), [1], False)
    normal = layers.layer_norm(total, gain, shift, -1, node.attrs.get("epsilon", _EPSILON))
    return normal, lengths, total


def _attention(
    node: SourceOp,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
) -> Value:
    qkv = plus(layers.matmul(x, weight), bias)
    return self_attention(node, qkv, mask, score_bias, (past, past_length))


def self_attention(
    node: SourceOp,
    qkv: Value,
    mask: Value | None,
    score_bias: Value | None,
    cache: Sequence[Value | None],
) -> Value:
    if any(cache):
        raise ValueError("a key-value cache is not supported")
    widths = node.attrs.get("qkv_hidden_sizes") or [exact_quotient(qkv.shape[-1], 3)] * 3
    parts = layout.split(qkv, widths, -1)
    q, k, v = (split_heads(part, node.attrs["num_heads"]) for part in parts)
    return _attend(node, q, k, v, mask, score_bias)


def _multi_head_attention(
    node: SourceOp,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    *cache: Value | None,
) -> Value:
    if any(cache):
        raise ValueError("a key-value cache is not supported")
    # A packed operand is [batch, tokens, heads, 3 or 2, depth].
    parts = [q, k, v] if k and v else [q, *indexing.unstack(k, 3)] if k else indexing.unstack(q, 3)
    if k and v and len(k.shape) == 4:  # The keys and values are in heads already, with their bias.
        q = plus(q, bias and layout.slice_axis(bias, 0, 0, q.shape[-1]))
        return _attend(node, split_heads(q, node.attrs["num_heads"]), k, v, mask, score_bias)
    parts = [layout.reshape(part, (*part.shape[:2], -1)) for part in parts]
    if bias:
        biases = layout.split(bias, [part.shape[-1] for part in parts], 0)
        parts = list(map(plus, parts, biases))
    q, k, v = (split_heads(part, node.attrs["num_heads"]) for part in parts)
    return _attend(node, q, k, v, mask, score_bias)


def _attend(
    node: SourceOp, q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None
) -> Value:
    fill = constant(node.attrs.get("mask_filter_value", -10000), "float32")
    if mask:
        hiding = where(_seen(mask, q.shape[0], k.shape[2]), constant(0, "float32"), fill)
        bias = plus(cast(hiding, q.dtype), bias)
    scale, is_causal = node.attrs.get("scale") or None, bool(node.attrs.get("unidirectional"))
    if is_causal and q.shape[2] != k.shape[2]:
        raise ValueError("it is unidirectional, with more or fewer keys than queries")
    return join_heads(layers.attention(q, k, v, bias, scale, is_causal))


def _seen(mask: Value, batch: Dim, keys: Dim) -> Value:
    """Whether each query sees each key, from flags, from lengths, or from ends and then starts."""
    if len(mask.shape) in (2, 3):
        return layout.reshape(apply("greater", mask, 0), (mask.shape[0], 1, -1, mask.shape[-1]))
    if mask.shape not in ((batch,), (2 * batch,)):
        raise ValueError(f"a mask of the shape {mask.shape} is not supported")
    positions = cast(indexing.along(3, 4, keys), mask.dtype)
    ends, *starts = indexing.unstack(layout.reshape(mask, (-1, batch, 1, 1, 1)), 0)
    seen = apply("less", positions, ends)
    return apply("logical_and", seen, apply("less_equal", *starts, positions)) if starts else seen


def _rotary_embedding(node: SourceOp, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    node.attrs.one_of("scale", 1)
    width = node.attrs.get("rotary_embedding_dim") or 2 * cos.shape[1]
    is_packed, heads = len(x.shape) == 3, node.attrs.get("num_heads")
    if is_packed:
        x = split_heads(x, heads or exact_quotient(x.shape[2], width))
    if len(positions.shape) < 2:  # It is that of the first token.
        positions = apply("add", indexing.along(1, 2, x.shape[2]), layout.reshape(positions, ()))
    cos, sin = (layout.slice_axis(table, 1, 0, width // 2) for table in (cos, sin))
    cos, sin = (indexing.take(table, positions, 0, "clip") for table in (cos, sin))
    y = rotate(x, cos, sin, width, node.attrs.get("interleaved"))
    return join_heads(y) if is_packed else y


def _fused_matmul(node: SourceOp, a: Value, b: Value) -> Value:
    def arranged(x: Value, side: str) -> Value:
        if node.attrs.get(f"transBatch{side}"):
            x = layout.transpose(x, [*range(1, len(x.shape) - 1), 0, -1])
        is_transposed = node.attrs.get(f"trans{side}") and len(x.shape) > 1
        return layout.swap_last_axes(x) if is_transposed else x

    return layers.gemm(arranged(a, "A"), arranged(b, "B"), None, node.attrs.get("alpha", 1), 0)


_MICROSOFT: dict[str, Converter] = {
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "RotaryEmbedding": _rotary_embedding,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "EmbedLayerNormalization": embed_layer_norm,
    "FusedMatMul": _fused_matmul,
    **dict.fromkeys(("Gelu", "BiasGelu"), functools.partial(_gelu, "gelu")),
    "FastGelu": functools.partial(_gelu, "gelu_tanh"),
    "QuickGelu": lambda node, x: functions.swish(x, node.attrs.get("alpha", 1.702)),
}
CONVERTERS: dict[str, Converter] = {
    **{f"com.microsoft.{name}": converter for name, converter in _MICROSOFT.items()},
    # onnxruntime writes this one into the standard domain.
    "SimplifiedLayerNormalization": rms_norm,
}

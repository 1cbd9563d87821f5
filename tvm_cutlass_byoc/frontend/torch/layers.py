"""The rows of the ATen table for matmuls, attention, norms, convolutions and pooling."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..tracing import layers, layout, windows
from ..tracing.dimensions import Dim, broadcast, product
from ..tracing.einsum import einsum
from ..tracing.elementwise import apply, cast, widened
from ..tracing.values import Value
from .sites import Converter, Site, each

Ints = Sequence[int]


def _linear(site: Site, x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = layers.matmul(site.tensor(x), layout.transpose(site.tensor(weight)))
    return apply("add", y, site.tensor(bias)) if bias else y


def _gemm(site: Site, c: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    return layers.gemm(site.tensor(a), site.tensor(b), c, alpha, beta)


def _attention(
    site: Site,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p:
        raise ValueError("its dropout is random even in eval mode; pass dropout_p=0")
    # PyTorch takes any number of batch axes, and broadcasts them. The last is the heads.
    rank = max(len(x.shape) for x in (q, k, v))
    q, k, v = (layout.broadcast_to(site.tensor(x), (1,) * max(rank, 4)) for x in (q, k, v))
    batch = broadcast(*(x.shape[:-3] for x in (q, k, v)))
    (groups,) = broadcast(k.shape[-3:-2], v.shape[-3:-2])
    heads = groups if q.shape[-3] == 1 else q.shape[-3]

    def flat(x: Value, heads: Dim) -> Value:
        x = layout.broadcast_to(x, (*batch, heads, 1, 1))
        return layout.reshape(x, (product(batch), *x.shape[-3:]))

    mask = flat(attn_mask, 1) if attn_mask and len(batch) > 1 else attn_mask
    y = layers.attention(flat(q, heads), flat(k, groups), flat(v, groups), mask, scale, is_causal)
    return layout.reshape(y, (*batch, *y.shape[1:])[-rank:])


def _softmax(op: str, site: Site, x: Value, dim: int) -> Value:
    rows = layout.reshape(site.tensor(x), x.shape or (1,))
    return layout.reshape(layers.softmax(op, rows, dim), x.shape)


def _layer_norm(
    site: Site, x: Value, row: Sequence[Dim], weight: Value | None, bias: Value | None, eps: float
) -> Value:
    return layers.layer_norm(site.tensor(x), weight, bias, -len(row), eps)


def _rms_norm(
    site: Site, x: Value, row: Sequence[Dim], weight: Value | None, eps: float | None
) -> Value:
    if eps is None:
        eps = torch.finfo(getattr(torch, widened(x).dtype)).eps
    return layers.rms_norm(x, weight, -len(row), eps)


def _group_norm(
    site: Site, x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    return layers.group_norm(x, groups, weight, bias, eps)


def _instance_norm(
    site: Site,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    use_input_stats: bool,
    eps: float,
) -> Value:
    if use_input_stats:
        return layers.group_norm(x, x.shape[1], weight, bias, eps)
    return layers.batch_norm(x, (weight, bias, mean, variance), 1, eps)


def _batch_norm(
    site: Site,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    eps: float,
    training: bool = False,
) -> Value | list[Value]:
    if training:  # Even in eval mode, if the layer tracks no statistics.
        axes = [0, *range(2, len(x.shape))]
        mean = layers.reduce("mean", widened(x), axes, True)
        variance = layers.variance(widened(x), mean, axes, False)
        mean = layout.reshape(mean, variance.shape)
    y = layers.batch_norm(x, (weight, bias, mean, variance), 1, eps)
    return y if torch.is_tensor(site.node.meta["val"]) else [y]


def _convolution(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    transposed: bool = False,
    output_padding: Ints = (0,),
) -> Value:
    widths = (0,) if isinstance(padding, str) else padding
    kernel = _windows(len(weight.shape) - 2, weight.shape[2:], stride, widths, dilation)
    kernel = [window.keeping(1) for window in kernel] if padding == "same" else kernel
    if transposed:
        kernel = windows.transposed_windows(kernel, _per_axis(len(kernel), output_padding))
    slide = windows.transposed_convolution if transposed else windows.convolution
    operands = site.tensor(weight), bias and site.tensor(bias)
    return _batched(slide, site.tensor(x), kernel, *operands, kernel, groups)


def _max_pool(
    rank: int,
    site: Site,
    x: Value,
    size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
) -> Value:
    kernel = _windows(rank, size, stride or size, padding, dilation)
    return _batched(windows.max_pool, x, kernel, kernel, ceil_mode)


def _average_pool(
    rank: int,
    site: Site,
    x: Value,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Value:
    kernel = _windows(rank, size, stride or size, padding, (1,))
    options = ceil_mode, count_include_pad, divisor_override
    return _batched(windows.average_pool, x, kernel, kernel, *options)


def _bilinear(site: Site, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    """`a` meets the weights in one GEMM, and `b` is summed against the result."""
    outputs, width, _ = weight.shape
    matrix = layout.reshape(layout.transpose(site.tensor(weight), (1, 0, 2)), (width, -1))
    terms = layers.matmul(site.tensor(a), matrix, widened(site.tensor(a)).dtype)
    terms = layout.reshape(terms, (*a.shape[:-1], outputs, -1))
    terms = apply("multiply", terms, layout.expand_dims(cast(b, terms.dtype), [-2]))
    y = layers.reduce("sum", terms, [-1], False)
    return apply("add", y, cast(bias, y.dtype)) if bias else y


def _windows(
    rank: int, size: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> list[windows.Window]:
    return windows.sliding(
        *(_per_axis(rank, each) for each in (size, stride, padding, padding, dilation))
    )


def _per_axis(rank: int, values: Ints) -> list[int]:
    return list(values) * (rank // len(values))


def _batched(function: Converter, x: Value, kernel: Sequence[windows.Window], *args: Any) -> Value:
    """PyTorch also takes one image with no batch axis."""
    if len(x.shape) == len(kernel) + 2:
        return function(x, *args)
    return layout.squeeze(function(layout.expand_dims(x, [0]), *args), [0])


CONVERTERS: dict[str, Converter] = {
    "linear": _linear,
    "bilinear": _bilinear,
    **each(
        "matmul mm.default bmm.default mv dot",
        lambda site, a, b: layers.matmul(site.tensor(a), site.tensor(b)),
    ),
    **each("addmm.default baddbmm.default", _gemm),
    "einsum": lambda site, equation, operands: einsum(equation, [site.tensor(x) for x in operands]),
    "scaled_dot_product_attention": _attention,
    **each("softmax _softmax", functools.partial(_softmax, "softmax")),
    **each("log_softmax _log_softmax", functools.partial(_softmax, "log_softmax")),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    **each("batch_norm _native_batch_norm_legit_no_training", _batch_norm),
    **each("conv1d conv2d conv3d convolution", _convolution),
    **{f"max_pool{rank}d": functools.partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": functools.partial(_average_pool, rank) for rank in (1, 2, 3)},
    **each(
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
        lambda site, x, counts: windows.adaptive_average_pool(x, counts),
    ),
}

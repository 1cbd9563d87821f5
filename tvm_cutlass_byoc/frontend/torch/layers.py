"""The rows of the ATen table for matmuls, attention, norms, convolutions and pooling."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..builder import layers, layout, windows
from ..builder.dimensions import Dim, broadcast, is_static, product
from ..builder.einsum import einsum
from ..builder.elementwise import apply, widened
from ..builder.values import Value, constant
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


def _softmax(op: str, site: Site, x: Value, dim: int, *_: Any) -> Value:
    rows = layout.reshape(site.tensor(x), x.shape or (1,))
    return layout.reshape(layers.softmax(op, rows, dim), x.shape)


def _layer_norm(
    site: Site,
    x: Value,
    row: Sequence[Dim],
    gain: Value | None = None,
    bias: Value | None = None,
    epsilon: float = 1e-5,
    *_: Any,
) -> Value:
    return layers.layer_norm(site.tensor(x), gain, bias, -len(row), epsilon)


def _rms_norm(
    site: Site,
    x: Value,
    row: Sequence[Dim],
    gain: Value | None = None,
    epsilon: float | None = None,
) -> Value:
    if epsilon is None:
        epsilon = torch.finfo(getattr(torch, widened(x).dtype)).eps
    return layers.rms_norm(x, gain, -len(row), epsilon)


def _group_norm(
    site: Site,
    x: Value,
    groups: int,
    gain: Value | None = None,
    bias: Value | None = None,
    epsilon: float = 1e-5,
    *_: Any,
) -> Value:
    return layers.group_norm(x, groups, gain, bias, epsilon)


def _batch_norm(site: Site, x: Value, *arguments: Any) -> Value:
    gain, bias, mean, variance, uses_batch, _, epsilon, _ = arguments
    if uses_batch:  # Even in eval mode, if the layer tracks no statistics.
        axes = [0, *range(2, len(x.shape))]
        mean = layers.reduce("mean", widened(x), axes, True)
        variance = layers.variance(widened(x), mean, axes, False)
        mean = layout.reshape(mean, variance.shape)
    return layers.batch_norm(x, (gain, bias, mean, variance), 1, epsilon)


def _convolution(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = (1,),
    padding: Ints | str = (0,),
    dilation: Ints = (1,),
    groups: int = 1,
) -> Value:
    widths = (0,) if isinstance(padding, str) else padding
    kernel = _windows(len(weight.shape) - 2, weight.shape[2:], stride, widths, dilation)
    kernel = [window.keeping(1) for window in kernel] if padding == "same" else kernel
    operands = site.tensor(weight), bias and site.tensor(bias)
    return _batched(windows.convolution, site.tensor(x), kernel, *operands, kernel, groups)


def _any_convolution(site: Site, x: Value, weight: Value, bias: Value | None, *rest: Any) -> Value:
    stride, padding, dilation, is_transposed, extra, groups = rest
    if not is_transposed:
        return _convolution(site, x, weight, bias, stride, padding, dilation, groups)
    kernel = _windows(len(weight.shape) - 2, weight.shape[2:], stride, padding, dilation)
    pairs = zip(kernel, _per_axis(len(kernel), extra), strict=True)
    kernel = [window._replace(after=window.after - more) for window, more in pairs]
    return windows.transposed_convolution(x, weight, bias, kernel, groups)


def _max_pool(
    rank: int,
    site: Site,
    x: Value,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> Value:
    kernel = _windows(rank, size, stride or size, padding, dilation)
    return _batched(windows.max_pool, x, kernel, kernel, ceil_mode)


def _average_pool(
    rank: int,
    site: Site,
    x: Value,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    if divisor:
        raise ValueError("divisor_override is not supported")
    kernel = _windows(rank, size, stride or size, padding, (1,))
    return _batched(windows.average_pool, x, kernel, kernel, ceil_mode, counts_padding)


def _antialiased(site: Site, x: Value, size: Ints, aligns_corners: bool, *scales: Any) -> Value:
    """Resizing is linear along each axis, so PyTorch itself gives its matrix from the identity."""
    if not is_static(*x.shape[2:], *size):
        raise ValueError("it needs a static size")
    for index in (1, 0):  # Resize the columns, transpose, and do so again.
        basis = torch.eye(x.shape[-1], dtype=torch.float64)[None, None]
        scale = scales[index] if scales[index:] else None
        matrix = site.node.target(basis, [x.shape[-1], size[index]], aligns_corners, None, scale)
        x = widened(x)
        x = layout.swap_last_axes(layers.matmul(x, constant(matrix[0, 0].numpy(), x.dtype)))
    return x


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
    **each(
        "matmul mm.default bmm.default mv dot",
        lambda site, a, b: layers.matmul(site.tensor(a), site.tensor(b)),
    ),
    **each("addmm.default baddbmm.default", _gemm),
    "einsum": lambda site, equation, operands, path=None: einsum(
        equation, [site.tensor(x) for x in operands]
    ),
    "scaled_dot_product_attention": _attention,
    **each("softmax _softmax", functools.partial(_softmax, "softmax")),
    **each("log_softmax _log_softmax", functools.partial(_softmax, "log_softmax")),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda site, x, *rest: [
        layers.batch_norm(x, rest[:4], 1, rest[-1])
    ],
    **each("conv1d conv2d conv3d", _convolution),
    "convolution": _any_convolution,
    **{f"max_pool{rank}d": functools.partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": functools.partial(_average_pool, rank) for rank in (1, 2, 3)},
    **each(
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
        lambda site, x, counts: windows.adaptive_average_pool(x, counts),
    ),
    **each("_upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default", _antialiased),
}

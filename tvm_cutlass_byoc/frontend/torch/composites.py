"""PyTorch's layers that it decomposes badly or not at all, in terms of its plain functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_aten = torch.ops.aten
_PADDING = 1  # The kind of mask that is [batch, key]. The others broadcast as they are.
_SUM, _MEAN, _MAX = range(3)  # Modes of an embedding bag.


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_kind: int | None = None,
) -> tuple[Tensor, Tensor]:
    """A mask hides a key wherever it is not zero."""
    layers = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*x).unflatten(-1, (heads, -1)).transpose(1, 2) for x in layers)
    seen = None if mask is None else mask == 0
    if seen is not None and mask_kind == _PADDING:
        seen = seen[:, None, None]
    attended = functional.scaled_dot_product_attention(q, k, v, seen)
    result = functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)
    if not needs_weights:
        return result, result.new_empty(0)
    scores = q @ k.mT * (width // heads) ** -0.5
    weights = (scores if seen is None else scores.masked_fill(~seen, -torch.inf)).softmax(-1)
    return result, weights.mean(1) if averages_weights else weights


def _encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    projections, (uses_gelu, norms_first, epsilon) = arguments[:4], arguments[4:7]
    first_norm, second_norm, up, down = (arguments[n : n + 2] for n in range(7, 15, 2))
    mask, mask_kind = (*arguments[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        rest: Any = (*projections, mask, False, False, mask_kind)
        return _attention(x, x, x, width, heads, *rest)[0]

    def feed(x: Tensor) -> Tensor:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, affine in ((attend, first_norm), (feed, second_norm)):
        if norms_first:
            x = x + block(functional.layer_norm(x, (width,), *affine, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), *affine, epsilon)
    return x


def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_gradients: bool = False,
    mode: int = _SUM,
    is_sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    """Each bag looks at every index, which needs no atomics. The other results serve gradients."""
    bags = (offsets[:, None] <= torch.arange(indices.shape[0])).sum(0) - 1
    holds = bags == torch.arange(offsets.shape[0] - int(has_last_offset))[:, None]
    if padding is not None:
        holds = holds & (indices != padding % table.shape[0])
    rows = functional.embedding(indices, table)
    return _reduce_bags(rows, holds, mode, weights), offsets, offsets, offsets


def _reduce_bags(rows: Tensor, holds: Tensor, mode: int, weights: Tensor | None) -> Tensor:
    """`rows` is [..., index, width], and `holds` is [bag, index]. An empty bag gives zeros."""
    if mode == _MAX:
        largest = torch.where(holds[..., None], rows, -torch.inf).amax(1)
        return torch.where(holds.any(1, keepdim=True), largest, 0)
    terms = rows if weights is None else rows * weights[..., None]
    if rows.ndim == 2:
        total = _sum_by_matmul(terms, holds.to(rows.dtype))
    else:
        total = torch.where(holds[..., None], terms, 0).sum(1)
    return total / holds.sum(1, keepdim=True).clamp(min=1) if mode == _MEAN else total


def _sum_by_matmul(rows: Tensor, holds: Tensor) -> Tensor:
    """Infinities are counted apart, since zero times one would put NaN in every other bag."""
    total = holds @ torch.where(rows.abs() < torch.inf, rows, 0)
    for infinity in (torch.inf, -torch.inf):
        count = holds @ ((rows == infinity) | rows.isnan()).to(rows.dtype)
        total = torch.where(count > 0, total + infinity, total)
    return total


def _fold(patches: Tensor, *pairs: Sequence[int]) -> Tensor:
    """Each pixel gathers from the patches over it. PyTorch's own spelling is a scatter."""
    axes = list(zip(*pairs, strict=True))  # The size, taps, dilation, padding and stride of each.
    counts = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in axes]
    x = patches.unflatten(-1, counts).unflatten(-3, (-1, *pairs[1])).transpose(-3, -2)
    x = _overlap_add(x, *axes[1]).movedim(-1, -3)
    return _overlap_add(x, *axes[0]).mT


def _overlap_add(
    x: Tensor, size: int, taps: int, dilation: int, padding: int, stride: int
) -> Tensor:
    """From [..., tap, patch] to [..., pixel]."""
    count = x.shape[-1]
    if (dilation, stride) == (1, taps):  # The patches lie end to end.
        return functional.pad(x.mT.flatten(-2), (-padding, size + padding - taps * count))
    tap = torch.arange(taps)
    start = torch.arange(size)[:, None] + padding - tap * dilation
    is_patch = (start >= 0) & (start < count * stride) & (start % stride == 0)
    terms = x.flatten(-2)[..., tap * count + (start // stride).clamp(0, count - 1)]
    return torch.where(is_patch, terms, 0).sum(-1)


class EvenBags(torch.overrides.TorchFunctionMode):
    """Traces an embedding bag over a matrix of indices before its rows become offsets."""

    def __torch_function__(
        self, function: Any, _: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function is not functional.embedding_bag or args[0].ndim != 2 or keywords["max_norm"]:
            return function(*args, **keywords)
        (indices, table), padding = args, keywords["padding_idx"]
        holds = torch.ones(1, indices.shape[1], dtype=torch.bool)
        if padding is not None:
            holds = indices != padding % table.shape[0]
        mode = ("sum", "mean", "max").index(keywords["mode"])
        rows = functional.embedding(indices, table)
        return _reduce_bags(rows, holds, mode, keywords["per_sample_weights"])


DECOMPOSITIONS = {
    _aten._native_multi_head_attention.default: _attention,
    _aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    _aten.col2im.default: _fold,
    _aten.embedding_bag.default: _embedding_bag,
    _aten.embedding_bag.padding_idx: _embedding_bag,
}

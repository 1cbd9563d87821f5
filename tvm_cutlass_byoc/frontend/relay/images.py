"""The rows of the Relay table for convolutions, pools and resizing, in any order of axes."""

import functools
from collections.abc import Callable, Sequence

from ...graph.ops import SIDES
from ..tracing import layers, layout, resizing, windows
from ..tracing.elementwise import cast
from ..tracing.source import Converter, SourceOp, ignoring_node
from ..tracing.values import Value


def _channels_first(key: str, function: Callable[..., Value]) -> Converter:
    """The builder takes images with their channels first. The rewrites cancel these permutes."""

    def convert(node: SourceOp, x: Value, *others: Value) -> Value:
        given, usual = node.attrs.text(key), f"NC{SIDES[len(x.shape)]}"
        y = function(node, layout.rearranged(x, given, usual), *others)
        return layout.rearranged(y, usual, node.attrs.text("out_layout") or given)

    return convert


def _windows(node: SourceOp, sizes: Sequence[int]) -> list[windows.Window]:
    rank, get = len(sizes), node.attrs.boxed
    strides, dilation = ((list(get(key) or [1]) * rank)[:rank] for key in ("strides", "dilation"))
    padding = (get("padding") * 2 * rank)[: 2 * rank]
    return windows.sliding(sizes, strides, padding[:rank], padding[rank:], dilation)


def _convolution(node: SourceOp, x: Value, weight: Value) -> Value:
    usual = f"OI{SIDES[len(x.shape)]}"
    weight = layout.rearranged(weight, node.attrs.text("kernel_layout"), usual)
    groups, dtype = node.attrs.integer("groups"), node.attrs.text("out_dtype") or x.dtype
    if groups == x.shape[1] > 1:  # Relay also stores depthwise filters as [channels, multiplier].
        weight = layout.reshape(weight, (-1, 1, *weight.shape[2:]))
    kernel = _windows(node, weight.shape[2:])
    return windows.convolution(cast(x, dtype), cast(weight, dtype), None, kernel, groups)


def _transposed_convolution(node: SourceOp, x: Value, weight: Value) -> Value:
    rank, dtype = len(x.shape) - 2, node.attrs.text("out_dtype") or x.dtype
    weight = layout.rearranged(weight, node.attrs.text("kernel_layout"), f"IO{SIDES[rank + 2]}")
    extras = (list(node.attrs.boxed("output_padding") or [0]) * rank)[:rank]
    kernel = windows.transposed_windows(_windows(node, weight.shape[2:]), extras)
    operands = cast(x, dtype), cast(weight, dtype), None
    return windows.transposed_convolution(*operands, kernel, node.attrs.integer("groups"))


def _max_pool(node: SourceOp, x: Value) -> Value:
    kernel = _windows(node, node.attrs.boxed("pool_size"))
    return windows.max_pool(x, kernel, bool(node.attrs.integer("ceil_mode")))


def _average_pool(node: SourceOp, x: Value) -> Value:
    flags = (bool(node.attrs.integer(name)) for name in ("ceil_mode", "count_include_pad"))
    return windows.average_pool(x, _windows(node, node.attrs.boxed("pool_size")), *flags)


def _adaptive_pool(node: SourceOp, x: Value) -> Value:
    counts, rank = node.attrs.boxed("output_size") or x.shape[2:], len(x.shape) - 2
    return windows.adaptive_average_pool(x, (list(counts) * rank)[:rank])


def _resize(node: SourceOp, x: Value) -> Value:
    text = node.attrs.text
    modes = map(text, ("method", "coordinate_transformation_mode", "rounding_method"))
    return resizing.as_topi(x, node.attrs.boxed("size"), *modes, dtype=text("out_dtype"))


def _group_norm(is_instance: bool, node: SourceOp, x: Value, gain: Value, bias: Value) -> Value:
    get = node.attrs.integer
    x = layout.swap_axes(x, get("axis"), 1)
    groups = x.shape[1] if is_instance else get("num_groups")
    affine = (gain if get("scale") else None, bias if get("center") else None)
    y = layers.group_norm(x, groups, *affine, node.attrs.real("epsilon"))
    return layout.swap_axes(y, get("axis"), 1)


_BY_RANK = {"nn.max_pool{}d": _max_pool, "nn.avg_pool{}d": _average_pool}
_BY_RANK |= {"nn.adaptive_avg_pool{}d": _adaptive_pool, "image.resize{}d": _resize}

CONVERTERS: dict[str, Converter] = {
    **{f"nn.conv{n}d": _channels_first("data_layout", _convolution) for n in (1, 2, 3)},
    **{
        f"nn.conv{n}d_transpose": _channels_first("data_layout", _transposed_convolution)
        for n in (1, 2, 3)
    },
    **{op.format(n): _channels_first("layout", f) for op, f in _BY_RANK.items() for n in (1, 2, 3)},
    "nn.global_avg_pool2d": _channels_first("layout", ignoring_node(windows.global_pool, "mean")),
    "nn.global_max_pool2d": _channels_first("layout", ignoring_node(windows.global_pool, "max")),
    "nn.group_norm": functools.partial(_group_norm, False),
    "nn.instance_norm": functools.partial(_group_norm, True),
}

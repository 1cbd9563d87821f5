"""The rows of the Relax table for norms of images, adaptive pools, resizing and copies."""

from collections.abc import Callable, Sequence
from typing import Any

from ...graph.ops import SIDES
from ..tracing import layers, layout, resizing, windows
from ..tracing.values import Value, is_float


def _group_norm(attrs: Any, x: Value, gain: Value, shift: Value) -> Sequence[Value]:
    rank = len(x.shape)
    channels, axes = attrs.channel_axis % rank, (int(axis) % rank for axis in attrs.axes)
    if sorted([0, channels, *axes]) != list(range(rank)) or not (attrs.center and attrs.scale):
        raise ValueError("it does not normalize whole images, with a gain and a shift")
    x = layout.transpose(x, order := [0, channels, *(n for n in range(1, rank) if n != channels)])
    y = layers.group_norm(x, getattr(attrs, "num_groups", x.shape[1]), gain, shift, attrs.epsilon)
    return [layout.transpose(y, list(map(order.index, range(rank))))]


def _channels_first(function: Callable[..., Value]) -> Callable[..., Sequence[Value]]:
    def convert(attrs: Any, x: Value, *others: Any) -> Sequence[Value]:
        usual = f"NC{SIDES[len(x.shape)]}"
        y = function(attrs, layout.rearranged(x, attrs.layout, usual), *others)
        return [layout.rearranged(y, usual, getattr(attrs, "out_layout", attrs.layout))]

    return convert


def _adaptive_pool(attrs: Any, x: Value) -> Value:
    counts = [*map(int, attrs.output_size or ())]
    if set(counts) != {1} or not is_float(x.dtype):
        raise ValueError("it is not the mean of a whole image")
    return windows.adaptive_average_pool(x, counts)


def _resize(attrs: Any, x: Value, counts: Sequence[int]) -> Value:
    if not is_float(x.dtype) or str(attrs.out_dtype or x.dtype) != x.dtype:
        raise ValueError("it does not keep one type of float")
    # Unlike Relay's, this rounding takes a tie to the even side.
    coordinates, rounding = str(attrs.coordinate_transformation_mode), str(attrs.rounding_method)
    return resizing.as_topi(x, counts, str(attrs.method), coordinates, rounding, to_even=True)


def _repeat(attrs: Any, x: Value) -> Sequence[Value]:
    x = layout.reshape(x, [-1]) if attrs.axis is None else x
    return [layout.repeat(x, attrs.repeats, int(attrs.axis or 0))]


CONVERTERS: dict[str, Callable[..., Sequence[Value]]] = {
    "nn.group_norm": _group_norm,
    "nn.instance_norm": _group_norm,
    **{f"nn.adaptive_avg_pool{rank}d": _channels_first(_adaptive_pool) for rank in (1, 2, 3)},
    "image.resize2d": _channels_first(_resize),
    "stack": lambda attrs, *parts: [layout.stack(parts, int(attrs.axis or 0))],
    "repeat": _repeat,
    "tile": lambda attrs, x: [layout.tile(x, [*map(int, attrs.repeats)])],
}

"""Gives a convolution over few channels, such as a photograph's, an image that kernels read well.

Hopper's kernel loads 128 bytes of a window in each step. With no padding at the image's sides, it
takes a whole row of the window as one pixel, so the padding moves into the copy that aligns the
channels. With a stride, that copy also folds each block of pixels into one, for fewer rows:

    conv2d(x[224, 224, 3], 7x7, stride 2)  =>  conv2d(space_to_depth(pad(x))[115, 115, 16], 4x4)
"""

import math
from dataclasses import replace

from ...graph import Graph, Node, sizes
from ...kernels.config import ceil_div
from ...workloads import Sliding
from ..simplify.windows import Convolution, padded

ALIGNED = 8  # Elements of 16 bits, for TMA and for cp.async.
_NARROW = 32  # More channels fill at least half of a step by themselves.
# Aligned channels are copied only if they are this few, for at least this many results.
_FEW_CHANNELS, _MANY_PIXELS = 16, 1 << 15


def is_stem(graph: Graph, layer: Convolution, result: Node) -> bool:
    """Whether a copy pays for itself, though the channels are aligned."""
    across, pixels = layer.windows[1], graph.upper_bound(sizes.product(result.shape[:-1]))
    is_joined = across.before == across.after == 0 or across.dilation > 1
    return layer.channels <= _FEW_CHANNELS and not is_joined and (pixels or 0) >= _MANY_PIXELS


def with_aligned_image(graph: Graph, layer: Convolution) -> Convolution:
    """The layer on a padded copy of its image."""
    (down, across), is_narrow = layer.windows, layer.channels < _NARROW
    is_static = all(isinstance(side, int) and side for side in layer.image.shape[1:3])
    has_blocks = down.stride * across.stride > 1 and all(
        each.dilation == 1 and each.stride <= each.size for each in layer.windows
    )
    if is_narrow and is_static and has_blocks:
        return _folded(graph, layer)
    channels = {3: (0, -layer.channels % ALIGNED)}
    sides = {2: (across.before, across.after)} if is_narrow else {}
    return replace(
        layer,
        image=padded(graph, layer.image, channels | sides),
        filters=padded(graph, layer.filters, channels),
        windows=(down, replace(across, before=0, after=0) if is_narrow else across),
    )


def _folded(graph: Graph, layer: Convolution) -> Convolution:
    strides = [window.stride for window in layer.windows]
    multiple = ALIGNED // math.gcd(ALIGNED, math.prod(strides))
    channels = {3: (0, -layer.channels % multiple)}
    image, sides, taps, windows = layer.image, {}, {}, []
    for axis, window in enumerate(layer.windows, 1):
        length = sizes.parts(image.shape[axis])[0]
        positions = (length + window.before + window.after - window.size) // window.stride + 1
        size = ceil_div(window.size, window.stride)
        # The window grows to whole blocks. Its new taps are zero, and come first.
        extra = size * window.stride - window.size
        kept = (positions + size - 1) * window.stride - window.before - extra
        image = graph.slice(image, axis, 0, min(max(kept, 0), length))
        sides[axis] = window.before + extra + min(kept, 0), max(kept - length, 0)
        taps[axis] = extra, 0
        windows.append(Sliding(size, 1, 0, 0, 1))
    image = _space_to_depth(graph, padded(graph, image, channels | sides), *strides)
    filters = _space_to_depth(graph, padded(graph, layer.filters, channels | taps), *strides)
    return replace(layer, image=image, filters=filters, windows=tuple(windows))


def _space_to_depth(graph: Graph, x: Node, tall: int, wide: int) -> Node:
    count, (height, width, channels) = x.shape[0], (sizes.parts(n)[0] for n in x.shape[1:])
    blocks = graph.reshape(x, (count, height // tall, tall, width // wide, wide * channels))
    blocks = graph.permute(blocks, (0, 1, 3, 2, 4))
    return graph.reshape(blocks, (*blocks.shape[:3], tall * wide * channels))

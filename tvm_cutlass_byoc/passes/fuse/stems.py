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
STEP = 64  # The elements of 16 bits in one step of Hopper's main loop.
_NARROW = 32  # More channels fill at least half of a step by themselves.
_FEW_CHANNELS = 16  # Aligned channels are copied only if they are this few.
_MANY_PIXELS = 2048  # A layer with fewer results waits for its launch more than for its loads.


def is_large(graph: Graph, convolution: Node) -> bool:
    """A dynamic result's size may have no known bound where its image's has one."""
    images = convolution, convolution.args[0]
    bounds = (graph.upper_bound(sizes.product(x.shape[:-1])) for x in images)
    return all(bound is None or bound >= _MANY_PIXELS for bound in bounds)


def is_stem(graph: Graph, layer: Convolution, result: Node) -> bool:
    """Whether a copy pays for itself, though the channels are aligned."""
    across = layer.windows[1]
    has_rows = across.size > 2 and across.dilation == 1
    return layer.channels <= _FEW_CHANNELS and has_rows and is_large(graph, result)


def with_aligned_image(graph: Graph, layer: Convolution, fills_steps: bool) -> Convolution:
    """The layer on a padded copy of its image.

    With `fills_steps`, a row of the window gets taps of zero until it is whole steps, since TMA is
    slow to fill a step up with zeros itself.
    """
    (down, across), is_narrow = layer.windows, layer.channels < _NARROW
    is_static = all(isinstance(side, int) and side for side in layer.image.shape[1:3])
    has_blocks = down.stride * across.stride > 1 and all(
        each.dilation == 1 and each.stride <= each.size for each in layer.windows
    )
    if is_narrow and is_static and has_blocks:
        return _folded(graph, layer, fills_steps)
    channels = {3: (0, -layer.channels % ALIGNED)}
    if not is_narrow or across.dilation > 1:
        image, filters = (padded(graph, x, channels) for x in (layer.image, layer.filters))
        return replace(layer, image=image, filters=filters)
    taps = _filling_taps(across.size, layer.channels + channels[3][1]) * fills_steps
    return replace(
        layer,
        image=padded(graph, layer.image, channels | {2: (across.before, across.after + taps)}),
        filters=padded(graph, layer.filters, channels | {2: (0, taps)}),
        windows=(down, replace(across, size=across.size + taps, before=0, after=0)),
    )


def _filling_taps(size: int, channels: int) -> int:
    """The taps that make a row of the window whole steps, if it then has no more of them."""
    spare = -(size * channels) % STEP
    return 0 if spare % channels else spare // channels


def _folded(graph: Graph, layer: Convolution, fills_steps: bool) -> Convolution:
    strides = [window.stride for window in layer.windows]
    multiple = ALIGNED // math.gcd(ALIGNED, math.prod(strides))
    channels = {3: (0, -layer.channels % multiple)}
    depth = (layer.channels + channels[3][1]) * math.prod(strides)
    image, sides, taps, windows = layer.image, {}, {}, []
    for axis, window in enumerate(layer.windows, 1):
        length = sizes.parts(image.shape[axis])[0]
        positions = (length + window.before + window.after - window.size) // window.stride + 1
        size = ceil_div(window.size, window.stride)
        size += _filling_taps(size, depth) if fills_steps and axis == 2 else 0
        reach = (positions + size - 1) * window.stride - window.before
        image = graph.slice(image, axis, 0, min(max(reach, 0), length))
        sides[axis] = window.before + min(reach, 0), max(reach - length, 0)
        taps[axis] = 0, size * window.stride - window.size
        windows.append(Sliding(size, 1, 0, 0, 1))
    image = _space_to_depth(graph, padded(graph, image, channels | sides), *strides)
    filters = _space_to_depth(graph, padded(graph, layer.filters, channels | taps), *strides)
    return replace(layer, image=image, filters=filters, windows=tuple(windows))


def _space_to_depth(graph: Graph, x: Node, tall: int, wide: int) -> Node:
    count, (height, width, channels) = x.shape[0], (sizes.parts(n)[0] for n in x.shape[1:])
    blocks = graph.reshape(x, (count, height // tall, tall, width // wide, wide * channels))
    blocks = graph.permute(blocks, (0, 1, 3, 2, 4))
    return graph.reshape(blocks, (*blocks.shape[:3], tall * wide * channels))

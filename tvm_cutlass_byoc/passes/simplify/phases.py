"""A convolution over a stretched image reads the small image, with a filter for each phase.

Nearest upsampling stretches an axis by repeating each element, and a transposed convolution by
putting zeros between them. With a factor `s`, the results at `s * q + r` all read the same
neighbours of element `q`. So each phase `r` is a small convolution, whose filter sums the taps that
land on one element. One convolution gives all phases as channels, which are then interleaved.

    conv2d(upsample(x, 2), 3x3 filters)  =>  crop(depth_to_space(conv2d(x, 4 times 2x2 filters)))
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from tvm.relax import op

from ...graph import HALVES, Extents, Graph, Node, ops, rule, sizes
from ...workloads import Sliding
from .windows import Convolution, in_place_of, padded

_MOST_GROWTH = 8  # The filters of all phases may be this many times the size of the old ones.


@dataclass(frozen=True)
class _Stretch:
    factor: int = 1
    repeats: bool = False  # Otherwise zeros follow each element.


@dataclass(frozen=True)
class _Phases:
    """One axis of the small convolution."""

    window: Sliding
    taps: np.ndarray  # [phase, new tap, term]: the old taps to sum. One past the last is zero.
    crop: int  # The interleaved results that come before the first that is wanted.

    @classmethod
    def of(cls, window: Sliding, stretch: _Stretch) -> "_Phases":
        if stretch.factor == 1:
            return cls(window, np.arange(window.size)[None, :, None], 0)
        choices = (cls._cropped(window, stretch, crop) for crop in range(stretch.factor))
        return min(choices, key=lambda each: each.window.size)

    @classmethod
    def _cropped(cls, window: Sliding, stretch: _Stretch, crop: int) -> "_Phases":
        factor = stretch.factor
        places = np.arange(factor)[:, None] + np.arange(0, window.span, window.dilation)
        offsets, within = np.divmod(places - crop - window.before, factor)
        is_read = (within == 0) | stretch.repeats
        first, last = int(offsets[is_read].min()), int(offsets[is_read].max())
        lands = is_read[:, None] & (offsets[:, None] == np.arange(first, last + 1)[:, None])
        taps = np.sort(np.where(lands, np.arange(window.size), window.size))
        more = -(-(window.before + window.after - window.span + 1 + crop) // factor)
        small = Sliding(last - first + 1, 1, max(-first, 0), max(last + more, 0), 1)
        return cls(small, taps[..., : lands.sum(-1).max()], crop + factor * max(first, 0))


@rule("nn.conv2d", "nn.conv3d")
def split_into_phases(graph: Graph, node: Node) -> Node | None:
    layer = Convolution.of(graph, node)
    if layer is None or layer.groups > 1 or not layer.filters.is_float:
        return None
    image, stretches = layer.image, [_Stretch()] * len(layer.windows)
    for _ in stretches:  # The axes may have been stretched in any order.
        for n, window in enumerate(layer.windows):
            is_open = window.stride == stretches[n].factor == 1
            if is_open and (found := _unstretched(graph, image, n + 1)):
                image, stretches[n] = found
    phases = list(map(_Phases.of, layer.windows, stretches))
    windows = tuple(each.window for each in phases)
    before, after = (math.prod(x.size for x in each) for each in (layer.windows, windows))
    count = math.prod(each.factor for each in stretches)
    if count == 1 or after > before or count * after > _MOST_GROWTH * before:
        return None
    filters = _phase_filters(graph, layer.filters, phases)
    result = replace(layer, image=image, filters=filters, windows=windows).build(graph)
    lengths = tuple(node.shape[node.attrs.out_layout.index(x)] for x in "DHW"[-len(phases) :])
    return in_place_of(graph, node, _interleaved(graph, result, phases, lengths))


def _phase_filters(graph: Graph, filters: Node, phases: list[_Phases]) -> Node:
    """[outputs, *window, channels] becomes [phases * outputs, *new window, channels]."""
    rank, dtype = len(phases), filters.dtype
    wide = graph.cast(filters, "float32" if dtype in HALVES else dtype)
    wide = padded(graph, wide, dict.fromkeys(range(1, rank + 1), (0, 1)))
    for axis, each in reversed(list(enumerate(phases, 1))):
        terms = (graph.const(taps, "int64") for taps in np.moveaxis(each.taps, -1, 0))
        wide = graph.combine(op.add, (graph.call(op.take, wide, x, axis, "clip") for x in terms))
    order = [*range(1, 2 * rank, 2), 0, *range(2, 2 * rank + 1, 2), 2 * rank + 1]
    moved = graph.permute(graph.cast(wide, dtype), order)
    return graph.reshape(moved, (sizes.product(moved.shape[: rank + 1]), *moved.shape[rank + 1 :]))


def _interleaved(graph: Graph, x: Node, phases: list[_Phases], lengths: Extents) -> Node:
    """[batch, *sides, phases * channels] becomes [batch, *lengths, channels], by one gather."""
    (batch, *sides, depth), call = x.shape, graph.call
    pixel = phase = graph.const(0, "int64")
    for axis, (each, side, length) in enumerate(zip(phases, sides, lengths, strict=True)):
        places = call(op.add, graph.arange(length, "int64"), graph.const(each.crop, "int64"))
        places = graph.reshape(places, (length, *[1] * (len(phases) - 1 - axis)))
        factor = graph.const(len(each.taps), "int64")
        pixel = call(op.multiply, pixel, graph.extent(side, "int64"))
        pixel = call(op.add, pixel, call(op.floor_divide, places, factor))
        phase = call(op.add, call(op.multiply, phase, factor), call(op.floor_mod, places, factor))
    count = math.prod(len(each.taps) for each in phases)
    rows = graph.reshape(x, (batch, sizes.product(sides) * count, sizes.parts(depth)[0] // count))
    return call(op.take, rows, call(op.add, graph.times(pixel, count), phase), 1, "clip")


def _unstretched(graph: Graph, x: Node, axis: int) -> tuple[Node, _Stretch] | None:
    """The tensor that `x` stretches along an axis, and how."""
    if x.op == "take":
        return _unrepeated(x, axis)
    if x.op == "reshape":
        return _unreshaped(graph, x, axis)
    if x.op not in ("permute_dims", "astype"):
        return None
    found = _unstretched(graph, x.args[0], axis if x.op == "astype" else ops.axes_of(x)[axis])
    return found and (graph.rebuild(x, [found[0]]), found[1])


def _unrepeated(take: Node, axis: int) -> tuple[Node, _Stretch] | None:
    source, indices = take.args
    if (
        indices.op != "const"
        or indices.rank != 1
        or take.attrs.axis not in (axis, axis - take.rank)
    ):
        return None
    factor = sizes.quotient(take.shape[axis], source.shape[axis])
    if not isinstance(factor, int) or factor < 2:
        return None
    is_repeat = np.array_equal(indices.array, np.arange(indices.array.size) // factor)
    return (source, _Stretch(factor, repeats=True)) if is_repeat else None


def _unreshaped(graph: Graph, reshape: Node, axis: int) -> tuple[Node, _Stretch] | None:
    """The copies or zeros lie along the last of the axes that the reshape merges into `axis`."""
    source, shape = reshape.args[0], reshape.shape
    leading = sizes.product(shape[: axis + 1])
    ends = (n for n in range(source.rank) if sizes.product(source.shape[: n + 1]) == leading)
    if (last := next(ends, None)) is None:
        return None
    found = _unstretched(graph, source, last) or _unstacked(graph, source, last)
    length = found and sizes.quotient(shape[axis], found[1].factor)
    if not found or length is None:
        return None
    return graph.reshape(found[0], _resized(shape, axis, length)), found[1]


def _unstacked(graph: Graph, x: Node, axis: int) -> tuple[Node, _Stretch] | None:
    """`x[0]` along an axis, if the rest is copies of it, or zeros."""
    factor, thin = x.shape[axis], _resized(x.shape, axis, 1)
    if not isinstance(factor, int) or factor < 2:
        return None
    if x.op == "broadcast_to" and sizes.pad(x.args[0].shape, x.rank)[axis] == 1:
        return graph.broadcast(x.args[0], thin), _Stretch(factor, repeats=True)
    if x.op == "concat":
        first, *rest = x.args[0].args
        if first.shape == thin and all(ops.under(each, *ops.VIEWS).number == 0 for each in rest):
            return first, _Stretch(factor)
    return None


def _resized(shape: Extents, axis: int, length: sizes.Extent) -> Extents:
    return (*shape[:axis], length, *shape[axis + 1 :])

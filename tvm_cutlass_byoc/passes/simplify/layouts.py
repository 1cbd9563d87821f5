"""Keeps images channels-last from one convolution to the next, as the kernels need them.

Each tensor that such an op gives has an NHWC form, with its channels last, which later ops use. A
permute is left only where something reads the tensor as it was.
"""

import functools
from collections.abc import Sequence
from typing import Any

from tvm import relax

from ...graph import Graph, Node, ops, sizes
from .norms import is_all

_nhwc_conv2d = functools.partial(relax.op.nn.conv2d, data_layout="NHWC")


def move_channels_last(graph: Graph) -> None:
    graph.apply((), _ChannelsLast(graph).rebuild)


class _ChannelsLast:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nhwc: dict[Node, Node] = {}

    def rebuild(self, old: Node, args: list[Node]) -> Node:
        graph = self._graph
        node = graph.rebuild(old, args)
        if node.rank > 2 and ops.is_permute(node, _to_first(node.rank)):
            self._nhwc[node] = args[0]
        elif node.op in ops.PLAIN_REDUCTIONS and args[0] in self._nhwc:
            return self._reduced(node)
        elif node.op == "nn.layer_norm" and (normed := self._group_norm(node)):
            return normed
        elif (nhwc := self._nhwc_of(node)) is not None:
            return self._restored(nhwc)
        elif node.op == "nn.conv2d" and node.attrs.data_layout == node.attrs.out_layout == "NHWC":
            return self._convolution(node, args[0])
        return node

    def _restored(self, nhwc: Node) -> Node:
        node = self._graph.permute(nhwc, _to_first(nhwc.rank))
        self._nhwc[node] = nhwc
        return node

    def _last(self, node: Node, rank: int) -> Node:
        """`node` with its channels last, as an operand of an op whose result has this rank."""
        if node in self._nhwc and node.rank == rank:
            return self._nhwc[node]
        if not node.rank:
            return node
        graph, shape = self._graph, sizes.pad(node.shape, rank)
        if len(sizes.squeezed(shape)) <= 1:
            return graph.reshape(node, (shape[0], *shape[2:], shape[1]))
        return graph.permute(graph.reshape(node, shape), [0, *range(2, rank), 1])

    def _nhwc_of(self, node: Node) -> Node | None:
        graph, args, rank = self._graph, node.args, node.rank
        if node.op == "nn.conv2d" and node.attrs.data_layout == node.attrs.out_layout == "NCHW":
            return self._convolution(node, self._last(args[0], 4))
        if node.op in ops.POOLS and node.attrs.layout == node.attrs.out_layout == "NCHW":
            names = ("pool_size", "strides", "padding", "dilation")
            settings = {name: list(map(int, getattr(node.attrs, name))) for name in names}
            return graph.call(
                getattr(relax.op.nn, node.op.removeprefix("nn.")),
                self._last(args[0], 4),
                ceil_mode=node.attrs.ceil_mode,
                count_include_pad=node.attrs.count_include_pad,
                layout="NHWC",
                **settings,
            )
        if node.op == "reshape" and rank > 2 and not node.is_fixed:
            image, (batch, channels, *sides) = self._image_under(node), node.shape
            if image and image.shape[:2] == (batch, channels):
                return graph.reshape(self._nhwc[image], (batch, *sides, channels))
        operands = args[0].args if node.op == "concat" else args
        if node.is_fixed or not any(each in self._nhwc for each in operands):
            return None
        if node.op in ops.ELEMENTWISE and any(x in self._nhwc and x.rank == rank for x in args):
            return graph.rebuild(node, [self._last(each, rank) for each in args])
        if node.op == "concat":
            axis = _to_first(rank)[node.attrs.axis % rank]
            return graph.call(relax.op.concat, [self._last(x, rank) for x in operands], axis=axis)
        if node.op == "take" and args[0] in self._nhwc and args[1].rank == 1:
            axis, mode = _to_first(rank)[node.attrs.axis % rank], node.attrs.mode
            return graph.call(relax.op.take, self._nhwc[args[0]], args[1], axis=axis, mode=mode)
        if node.op in ("nn.softmax", "nn.log_softmax") and rank > 3 and node.attrs.axis % rank == 1:
            return graph.call(
                getattr(relax.op.nn, node.op.removeprefix("nn.")), self._nhwc[args[0]]
            )
        if node.op == "strided_slice" and rank > 3:
            axes = [sizes.to_expr(_to_first(rank)[each.number]) for each in args[1].args]
            return graph.rebuild(
                node, [self._nhwc[args[0]], graph.add(relax.Tuple(axes)), *args[2:]]
            )
        return None

    def _image_under(self, node: Node) -> Node | None:
        """The tensor with an NHWC form of which this one is a reshape."""
        while node not in self._nhwc and node.op == "reshape":
            node = node.args[0]
        return node if node in self._nhwc else None

    def _group_norm(self, node: Node) -> Node | None:
        """norm(reshape(x, [n, groups, -1]))  ->  norm([n, pixels, groups, width], axes=[1, 3])"""
        graph, (x, gain, shift), attrs = self._graph, node.args, node.attrs
        image = self._image_under(x)
        if not (image and x.rank == 3 and ops.is_last_axis(attrs.axes, 3) and attrs.center):
            return None
        (batch, groups, _), nhwc = x.shape, self._nhwc[image]
        width = sizes.quotient(image.shape[1], groups)
        is_plain = attrs.scale and is_all(gain, 1) and is_all(shift, 0)
        if not (is_plain and image.shape[0] == batch and isinstance(width, int)):
            return None
        pixels = sizes.product(image.shape[2:])
        grouped = graph.reshape(nhwc, (batch, pixels, groups, width))
        affine = (graph.full(value, (pixels, width), node.dtype) for value in (1, 0))
        normed = graph.call(relax.op.nn.layer_norm, grouped, *affine, [1, 3], attrs.epsilon)
        return graph.reshape(self._restored(graph.reshape(normed, nhwc.shape)), node.shape)

    def _reduced(self, node: Node) -> Node:
        graph, (x,) = self._graph, node.args
        axes = [_to_first(x.rank)[int(axis)] for axis in node.attrs.axis or range(x.rank)]
        nhwc = graph.call(getattr(relax.op, node.op), self._nhwc[x], axis=axes, keepdims=True)
        return graph.reshape(self._restored(nhwc), node.shape)

    def _convolution(self, node: Node, image: Node) -> Node:
        graph, layout, settings = self._graph, node.attrs.kernel_layout, _settings(node)
        if sorted(layout) != sorted("OHWI"):
            return graph.call(_nhwc_conv2d, image, node.args[1], kernel_layout=layout, **settings)
        wanted = "HWOI" if ops.is_depthwise(node) else "OHWI"
        filters = graph.permute(node.args[1], list(map(layout.index, wanted)))
        for axis in (1, 2, 1):  # Either may have been padded last.
            image, *widths = _without_padding(image, axis)
            settings["padding"][axis - 1] += widths[0]
            settings["padding"][axis + 1] += widths[1]
        count, tall, wide, channels = filters.shape
        is_plain = settings["groups"] == 1 and settings["strides"] == [1, 1]
        if is_plain and (tall, wide) == (1, 1) and not any(settings["padding"]):
            matrix = graph.permute(graph.reshape(filters, (count, channels)), (1, 0))
            return graph.call(relax.op.matmul, image, matrix, out_dtype=settings["out_dtype"])
        return graph.call(_nhwc_conv2d, image, filters, kernel_layout=wanted, **settings)


def _to_first(rank: int) -> list[int]:
    """For each axis of a tensor with its channels first, the same axis of its NHWC form."""
    return [0, rank - 1, *range(1, rank - 1)]


def _settings(convolution: Node) -> dict[str, Any]:
    attrs = convolution.attrs
    lists = {key: list(map(int, getattr(attrs, key))) for key in ("strides", "padding", "dilation")}
    is_widened = convolution.dtype != convolution.args[0].dtype
    return {**lists, "groups": attrs.groups, "out_dtype": convolution.dtype if is_widened else None}


def _without_padding(image: Node, axis: int) -> tuple[Node, int, int]:
    """The image inside any zeros that were joined to this axis, and their two widths."""
    if image.op != "concat" or image.attrs.axis % image.rank != axis:
        return image, 0, 0
    parts: Sequence[Node] = image.args[0].args
    kept = [n for n, part in enumerate(parts) if ops.under(part, *ops.VIEWS).number != 0]
    sides = [part.shape[axis] for part in parts]
    if len(kept) != 1 or not all(isinstance(x, int) for n, x in enumerate(sides) if n not in kept):
        return image, 0, 0
    before, after = sum(sides[: kept[0]]), sum(sides[kept[0] + 1 :])  # type: ignore[arg-type]
    return parts[kept[0]], before, after

"""Convolutions and pools over three spatial axes become those over two, which kernels take."""

from dataclasses import replace

from tvm.relax import op

from ...graph import Extent, Graph, Node, rule, sizes
from ...workloads import Sliding
from .windows import Convolution, channels_last, in_place_of, padded, settings_of, windows_of

_POINT = Sliding(1, 1, 0, 0, 1)


@rule("nn.conv3d")
def convolve_planes(graph: Graph, node: Node) -> Node | None:
    """conv3d(x, w)  ->  conv2d(the planes under each window, joined along the channels, w)

    A window that lies along the depth alone reads the volume in place, with each plane as one row.
    """
    if (layer := Convolution.of(graph, node)) is None:
        return None
    (deep, *others), (batch, depth, height, width, channels) = layer.windows, layer.image.shape
    if others == [_POINT] * 2:
        image = graph.reshape(layer.image, (batch, depth, height * width, channels))
        filters = graph.reshape(layer.filters, (layer.outputs, deep.size, 1, layer.channels))
        flat = replace(layer, image=image, filters=filters, windows=(deep, _POINT))
        return in_place_of(graph, node, flat.build(graph))

    count = node.shape[node.attrs.out_layout.index("D")]
    volume = padded(graph, layer.image, {1: (deep.before, deep.after)})
    by_group = (batch, count, height, width, layer.groups, layer.channels)
    planes = [
        graph.reshape(_planes(graph, volume, first, count, deep.stride), by_group)
        for first in range(0, deep.span, deep.dilation)
    ]
    joined = graph.call(op.concat, planes, axis=5) if deep.size > 1 else planes[0]
    image = graph.reshape(joined, (batch * count, height, width, deep.size * channels))
    filters = graph.permute(layer.filters, (0, 2, 3, 1, 4))
    filters = graph.reshape(filters, (*filters.shape[:3], deep.size * layer.channels))
    flat = replace(layer, image=image, filters=filters, windows=tuple(others))
    return in_place_of(graph, node, flat.build(graph))


@rule("nn.max_pool3d", "nn.avg_pool3d")
def pool_planes(graph: Graph, node: Node) -> Node | None:
    """pool3d(x)  ->  pool2d(pool2d(each plane), along the depth)"""
    attrs = node.attrs
    volume = channels_last(graph, node.args[0], attrs.layout)
    if volume is None or attrs.layout != attrs.out_layout or attrs.ceil_mode:
        return None

    def pool(image: Node, *windows: Sliding) -> Node:
        if windows == (_POINT,) * 2:
            return image
        return graph.call(
            op.nn.max_pool2d if node.op == "nn.max_pool3d" else op.nn.avg_pool2d,
            image,
            pool_size=[window.size for window in windows],
            count_include_pad=attrs.count_include_pad,
            layout="NHWC",
            **settings_of(windows),
        )

    (batch, depth, *plane), (deep, *others) = volume.shape, windows_of(node, attrs.pool_size)
    planes = pool(graph.reshape(volume, (batch * depth, *plane)), *others)
    _, height, width, channels = planes.shape
    rows = graph.reshape(planes, (batch, depth, height * width, channels))
    return in_place_of(graph, node, pool(rows, deep, _POINT))


def _planes(graph: Graph, volume: Node, first: int, count: Extent, stride: int) -> Node:
    if (first, count, stride) == (0, volume.shape[1], 1):
        return volume
    end = (sizes.to_expr(count) - 1) * stride + first + 1
    return graph.call(op.strided_slice, volume, [1], [first], [end], [stride], assume_inbound=True)


RULES = (convolve_planes, pool_planes)

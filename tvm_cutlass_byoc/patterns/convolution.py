"""Reads a convolution or a pool, whose channels must be last, as a workload."""

from collections.abc import Sequence
from dataclasses import replace

from ..graph import HALVES, Node
from ..graph.ops import POOLS, is_depthwise
from ..workloads import Convolution, Declined, Depthwise, Signature, Size, Sliding, Step, View
from ..workloads.convolution import Windows
from ..workloads.sizes import ONE, ZERO, product
from ..workloads.views import COLUMN
from .matmul import accumulator_of, add_product
from .operands import Operands, TreeBuilder, outputs_of


def read_convolution(
    operands: Operands, node: Node, results: Sequence[Node]
) -> Convolution | Depthwise:
    image, layout = _image(operands, node), node.attrs.kernel_layout
    if sorted(layout) != sorted("OHWI"):
        raise Declined(f"no kernel takes filters in the layout {layout}")
    filters = operands.view(node.args[1]).permute(list(map(layout.index, "OHWI")))
    if any(size.symbols or size == ZERO for size in filters.shape):
        raise Declined("the sizes of its filters must be static, and not zero")
    count, tall, wide, channels = filters.shape
    windows = _windows(node, (tall.coefficient, wide.coefficient))
    if is_depthwise(node) and filters.dtype == image.dtype:
        by_tap = filters.permute((3, 1, 2, 0)).reshape((ONE, ONE, tall * wide, count))
        return _depthwise(operands, node, results, by_tap, windows)

    groups, depth = Size(node.attrs.groups), tall * wide * channels
    width = Size(count.coefficient // groups.coefficient)
    b = filters.reshape((ONE, groups, width, depth))
    if not b.is_aligned(COLUMN, 1):
        raise Declined("its filters are not stored with their channels last")
    shape = operands.shape(node)
    tree = TreeBuilder(operands, shape)
    add_product(tree, node, accumulator_of(image, filters, operands.dtype(node)))
    steps = [tree.read(result) for result in results]
    pixels = product(shape[:-1])
    views = [
        view.reshape((ONE, pixels, groups, width)).permute((0, 2, 1, 3))
        for view in (*tree.views, *outputs_of(operands, results, shape))
    ]
    a = replace(image, shape=(ONE, groups, pixels, depth), strides=(ZERO, channels, channels, ONE))
    sources, outputs = views[: -len(results)], tuple(views[-len(results) :])
    epilogue = tree.build(steps, sources)
    return Convolution(Signature(()), outputs, a, b, epilogue, image=image, windows=windows)


def read_pool(operands: Operands, node: Node, results: Sequence[Node]) -> Depthwise:
    attrs = node.attrs
    windows = _windows(node, attrs.pool_size)
    skips_padding = not attrs.count_include_pad and any(map(int, attrs.padding))
    if attrs.ceil_mode or (POOLS[node.op] == "mean" and skips_padding):
        raise Declined("its windows do not all have one size")
    return _depthwise(operands, node, results, None, windows)


def _depthwise(
    operands: Operands, node: Node, results: Sequence[Node], filters: View | None, windows: Windows
) -> Depthwise:
    image, reduction = _image(operands, node), POOLS.get(node.op, "sum")
    if not {image.dtype, node.dtype} <= {*HALVES, "float32"}:
        raise Declined(f"no kernel slides a window over {image.dtype}")
    shape = operands.shape(node)
    tree = TreeBuilder(operands, shape)
    tree.steps_of[node] = tree.add(Step("anchor", "float32"))
    steps = [tree.read(result) for result in results]
    outputs = tuple(view.as_rows() for view in outputs_of(operands, results, shape))
    epilogue = tree.build(steps, [view.as_rows() for view in tree.views])
    return Depthwise(Signature(()), outputs, image, filters, epilogue, windows, reduction)


def _image(operands: Operands, node: Node) -> View:
    layout = node.attrs.layout if node.op in POOLS else node.attrs.data_layout
    image = operands.view(node.args[0])
    if (layout, node.attrs.out_layout) != ("NHWC", "NHWC") or not image.is_whole:
        raise Declined("its image is not contiguous, with its channels last")
    if image.shape[COLUMN].symbols:
        raise Declined("its number of channels is dynamic")
    return image


def _windows(node: Node, size: Sequence[int]) -> Windows:
    attrs = node.attrs
    columns = size, attrs.strides, attrs.padding[:2], attrs.padding[2:], attrs.dilation
    down, across = (Sliding(*map(int, row)) for row in zip(*columns, strict=True))
    if min(map(int, attrs.padding)) < 0:
        raise Declined("its padding is negative")
    return down, across

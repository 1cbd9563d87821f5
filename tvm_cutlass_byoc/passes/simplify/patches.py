"""A convolution over patches that do not overlap is a linear layer."""

from tvm import relax

from ...graph import Graph, Node, ops, rule, sizes

_CHANNELS_FIRST = (0, 3, 1, 2)


@rule("nn.conv2d")
def patches_as_matmul(graph: Graph, node: Node) -> Node | None:
    """conv2d(image, w, strides=kernel)  ->  permute(matmul(patches of image, w.T))"""
    image, weight = node.args
    attrs = node.attrs
    layouts = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    if layouts != ("NCHW", "OIHW", "NCHW") or attrs.groups != 1 or any(map(int, attrs.padding)):
        return None
    (batch, filters, down, across), (_, channels, tall, wide) = node.shape, weight.shape
    if tuple(attrs.strides) != (tall, wide) or tuple(attrs.dilation) != (1, 1):
        return None
    # With aligned channels, a convolution's own kernel reads the patches in place. A filter of
    # 1x1 becomes a dense layer once its channels are last.
    is_aligned = isinstance(channels, int) and channels % 8 == 0
    if is_aligned or (tall, wide) == (1, 1) or image.shape[2:] != (down * tall, across * wide):
        return None
    depth = channels * tall * wide
    patches = graph.reshape(image, (batch, channels, down, tall, across, wide))
    patches = graph.permute(patches, (0, 2, 4, 1, 3, 5))
    patches = graph.reshape(patches, (batch, down * across, depth))
    weight = graph.permute(graph.reshape(weight, (filters, depth)), (1, 0))
    rows = graph.call(relax.op.matmul, patches, weight, out_dtype=attrs.out_dtype)
    return graph.permute(graph.reshape(rows, (batch, down, across, filters)), _CHANNELS_FIRST)


@rule("add")
def bias_before_permute(graph: Graph, node: Node) -> Node | None:
    """permute(matmul(...)) + bias[:, None, None]  ->  permute(matmul(...) + bias)"""
    for image, bias in ops.either_order(node):
        if not ops.is_permute(image, _CHANNELS_FIRST):
            continue
        rows, filters = ops.under(image.args[0], "reshape"), image.shape[1]
        is_per_filter = node.rank == 4 and sizes.pad(bias.shape, 4) == (1, filters, 1, 1)
        if rows.op == "matmul" and rows.shape[-1:] == (filters,) and is_per_filter:
            rows = graph.call(relax.op.add, rows, graph.reshape(bias, (filters,)))
            return graph.permute(graph.reshape(rows, image.args[0].shape), _CHANNELS_FIRST)
    return None


RULES = (patches_as_matmul, bias_before_permute)

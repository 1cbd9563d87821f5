"""Folds a batch norm, however it is spelt, into the filters of the convolution before it.

    (conv(x, w) + b - mean) * scale + shift   ->   conv(x, w * scale) + ((b - mean) * scale + shift)

The new weights are computed in fp32 at load, and rounded once.
"""

from collections.abc import Callable

import numpy as np
from tvm import relax

from ...graph import HALVES, Graph, Node, sizes
from ...graph.ops import VIEWS, axes_of, is_float_cast, under
from ..simplify.linear import is_dense
from ..simplify.views import replay

_SHIFTS = {"add": relax.op.add, "subtract": relax.op.subtract}
_SCALINGS = {"multiply": relax.op.multiply, "divide": relax.op.divide}


def fold_batch_norms(graph: Graph) -> None:
    fold_batch_norms_after(graph, _is_a_convolution)


def fold_batch_norms_after(graph: Graph, is_wanted: Callable[[list[Node]], bool]) -> None:
    """`is_wanted` is asked about each convolution or dense layer, with the steps of its norm."""
    users, replacements = graph.users(), {}
    for layer in filter(_has_filters, graph.nodes()):
        chain, axis = [layer], layer.rank - 1
        while len(readers := users[chain[-1]]) == 1:
            if (moved := _channels_after(readers[0], chain[-1], axis)) is None:
                break
            chain, axis = [*chain, readers[0]], moved
        while len(chain) > 1 and under(chain[-1], "astype").op not in _SHIFTS:
            chain.pop()
        # A scale with no shift after it may be a tiny one on a residual branch, which 16 bits lose.
        if any(node.op in _SCALINGS for node in chain) and is_wanted(chain):
            replacements[chain[-1]] = _folded(graph, chain)
    graph.substitute(replacements)


def _is_a_convolution(chain: list[Node]) -> bool:
    """One of 1x1, or one over patches, is a matmul by now."""
    return any(node.rank == 4 for node in chain)


def _has_filters(node: Node) -> bool:
    if node.op == "nn.conv2d":
        is_known = node.attrs.out_layout == "NHWC" and len(node.attrs.kernel_layout) == 4
    else:
        is_known = is_dense(node)
    return is_known and node.is_float and node.args[1].is_float and node.args[1].is_fixed


def _channels_after(node: Node, x: Node, axis: int) -> int | None:
    """The axis of the channels, if `node` moves `x` or changes each channel by a fixed number."""
    if node.op == "permute_dims":
        return axes_of(node).index(axis)
    if node.op == "reshape":
        kept = sizes.product(x.shape[:axis]), x.shape[axis]
        splits = [(sizes.product(node.shape[:n]), size) for n, size in enumerate(node.shape)]
        return splits.index(kept) if kept in splits else None
    if node.op not in (*_SHIFTS, *_SCALINGS):
        return axis if is_float_cast(node) else None
    is_swapped = node.op in ("add", "multiply") and node.args[0] is not x
    first, other = node.args[::-1] if is_swapped else node.args
    vector = under(other, "broadcast_to")
    shape = sizes.pad(vector.shape, node.rank)
    is_per_channel = sizes.product(shape) == shape[axis] and vector.is_fixed
    return axis if first is x and node.shape == x.shape and is_per_channel else None


def _folded(graph: Graph, chain: list[Node]) -> Node:
    layer, *steps = chain
    wide = "float32" if layer.dtype in HALVES else layer.dtype
    scale, shift = (graph.full(number, layer.shape[-1:], wide) for number in (1, 0))
    for x, step in zip(chain, steps, strict=False):
        if step.op in ("astype", *VIEWS):
            continue
        vector = under(next(arg for arg in step.args if arg is not x), "broadcast_to")
        vector = graph.reshape(_unrounded(graph, vector, wide), sizes.squeezed(vector.shape))
        shift = graph.call((_SHIFTS | _SCALINGS)[step.op], shift, vector)
        if step.op in _SCALINGS:
            scale = graph.call(_SCALINGS[step.op], scale, vector)

    image, weights = layer.args
    if layer.op == "matmul":  # Scaled as [N, K], as the kernel wants it.
        weights, axis = graph.permute(weights, (1, 0)), 0
    else:
        axis = layer.attrs.kernel_layout.index("O")
    scale = graph.reshape(scale, (*scale.shape, *[1] * (weights.rank - 1 - axis)))
    scaled = graph.call(relax.op.multiply, graph.cast(weights, wide), scale)
    scaled = graph.cast(scaled, weights.dtype)
    scaled = graph.permute(scaled, (1, 0)) if layer.op == "matmul" else scaled
    last = steps[-1]
    dtype = min(last.dtype, under(last, "astype").dtype, key=lambda x: np.dtype(x).itemsize)
    product = graph.cast(graph.rebuild(layer, [image, scaled]), dtype)
    result = graph.cast(graph.call(relax.op.add, product, graph.cast(shift, dtype)), last.dtype)
    return replay(graph, [step for step in steps if step.op in VIEWS], result)


def _unrounded(graph: Graph, vector: Node, wide: str, depth: int = 8) -> Node:
    """With its last few steps in the wide type too, such as `gain / sqrt(variance)`."""
    if is_float_cast(vector) and depth:
        return _unrounded(graph, vector.args[0], wide, depth - 1)
    if depth and vector.op in (*_SHIFTS, *_SCALINGS, "sqrt", "rsqrt", "reshape"):
        args = [_unrounded(graph, x, wide, depth - 1) if x.is_tensor else x for x in vector.args]
        return graph.rebuild(vector, args)
    return graph.cast(vector, wide)

"""Joins a convolution's narrow groups into wide ones, whose filters are block-diagonal.

    conv2d(x, 32 groups of 4 channels)  =>  conv2d(x, 2 groups of 64 channels)

A tile is at least 64 channels deep, so the zeros cost the tensor cores nothing that was not idle.
"""

from dataclasses import replace

import numpy as np
from tvm.relax import op

from ...graph import Graph
from ..simplify.windows import Convolution
from .stems import STEP

_MOST_CHANNELS = 192  # In a wider group, the zeros cost more than the faster kernel gains.


def with_wide_groups(graph: Graph, layer: Convolution) -> Convolution:
    groups, channels = layer.groups, layer.channels
    counts = [n for n in range(1, groups + 1) if groups % n == 0 and n * channels <= _MOST_CHANNELS]
    # Hopper's kernel takes one group, or groups that are whole steps.
    whole = (n for n in counts if n == groups or n * channels % STEP == 0)
    count = next(whole, max((n for n in counts if n * channels <= STEP), default=1))
    if count == 1:
        return layer
    _, tall, wide, _ = layer.filters.shape
    blocks = (groups // count, count, layer.outputs // groups * tall * wide, 1, channels)
    is_own = graph.const(np.eye(count, dtype=bool)[:, None, :, None], "bool")
    zero = graph.const(0, layer.filters.dtype)
    filters = graph.call(op.where, is_own, graph.reshape(layer.filters, blocks), zero)
    filters = graph.reshape(filters, (layer.outputs, tall, wide, count * channels))
    return replace(layer, filters=filters, groups=groups // count)

"""Scales that kernels read from memory."""

import numpy as np
from tvm.relax import op

from ...graph import Graph, Node


def as_operand(graph: Graph, number: float, dtype: str) -> Node:
    """A scalar that is computed at load. A constant would give each layer a kernel of its own."""
    return graph.call(op.max, graph.const(np.full(2, number), dtype))

"""The types of a matrix product, which a matmul and a convolution share."""

from ..graph import Node
from ..workloads import Declined, Step, View
from ..workloads.dtypes import DTYPES
from ..workloads.gemm import ACCUMULATORS
from .operands import TreeBuilder


def accumulator_of(a: View, b: View, result: str) -> str:
    accumulator = ACCUMULATORS.get((a.dtype, b.dtype))
    if accumulator is None:
        raise Declined(f"no kernel multiplies {a.dtype} by {b.dtype}")
    wanted, summed = DTYPES[result], DTYPES[accumulator]
    if wanted.is_float != summed.is_float or wanted.bytes > summed.bytes:
        raise Declined(f"kernels sum {a.dtype} in {accumulator}, not in {result}")
    return accumulator


def add_product(tree: TreeBuilder, node: Node, accumulator: str, anchor: int | None = None) -> None:
    """Makes `node` stand for the sums: a new anchor of the tree, or the one at a given step."""
    step = tree.add(Step("anchor", accumulator)) if anchor is None else anchor
    wraps = not DTYPES[node.dtype].is_float and node.dtype != accumulator
    tree.steps_of[node] = tree.add(Step("astype", node.dtype, (step,))) if wraps else step

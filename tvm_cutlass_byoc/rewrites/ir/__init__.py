"""The graph that rewrites work on, and the way between it and Relax."""

from tvm_cutlass_byoc.rewrites.ir.graph import Graph, Rule, rule
from tvm_cutlass_byoc.rewrites.ir.node import HALVES, Node
from tvm_cutlass_byoc.rewrites.ir.regions import map_functions, map_regions
from tvm_cutlass_byoc.rewrites.ir.sizes import Shape, Size

__all__ = [
    "HALVES",
    "Graph",
    "Node",
    "Rule",
    "Shape",
    "Size",
    "map_functions",
    "map_regions",
    "rule",
]

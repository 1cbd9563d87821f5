"""A program as plain Relax, in which each kernel node is an external call."""

import hashlib
from typing import NamedTuple

import tvm
from tvm import relax

from ..graph import Graph, Node, relax_ir, rule
from ..passes import Program
from ..patterns.table import expansions
from ..workloads import Workload
from .bounds import within_bounds
from .widening import widen


class Lowered(NamedTuple):
    mod: tvm.IRModule
    workloads: dict[str, Workload]  # The workload of each symbol that the module calls.


def with_external_calls(program: Program) -> Lowered:
    """The program stays as it is."""
    distinct = dict.fromkeys(call.workload for call in program.calls())
    # A digest keeps two models apart where their calls go to functions of one process.
    symbols = {
        each: f"cutlass_{each.label}_{hashlib.sha256(repr(each).encode()).hexdigest()[:8]}"
        for each in distinct
    }

    @rule("kernel")
    def call_externally(graph: Graph, node: Node) -> Node:
        ty = node.expr.ty
        results = ty if node.is_tensor else list(ty.fields)
        arguments = graph.call(relax.Tuple, list(node.args))
        return graph.call(relax.call_dps_packed, symbols[node.attrs], arguments, results)

    roots = {graph: graph.roots for graph in program.graphs()}
    for graph in roots:
        graph.apply((call_externally, *expansions()))
    mod = within_bounds(widen(program.to_relax()))
    if "main" in mod and relax_ir.GROWS in mod["main"].attrs:
        mod["main"] = mod["main"].without_attr(relax_ir.UPPER_BOUNDS)
    for graph in roots:
        graph.roots = roots[graph]
    return Lowered(mod, {symbol: workload for workload, symbol in symbols.items()})

"""A partition is a Relax function for `RunCodegen`. Its meaning is read from its body alone."""

from collections.abc import Sequence

import tvm
from tvm import relax

from ..graph import Graph, Node, relax_ir
from ..graph.graph import post_order
from ..passes.quantize import packed_weights
from ..patterns.table import is_anchor, read_region
from ..workloads import Declined, Workload

# Attributes of a partition.
WEIGHTS = "cutlass.constants"  # The numbers of the parameters that are weights.
READ_EARLY = "cutlass.settled"  # The weights that were written before the caller's call began.
WORKSPACE = "cutlass.workspace"  # Present if the last result is scratch memory.
ORIGINAL = "cutlass.original"  # In one that TVM compiles: itself, before it was widened for that.
CONFIG = "cutlass.config"  # The profiler's choice.


def is_partition(function: tvm.ir.BaseFunc) -> bool:
    attributes = function.attrs
    if "Codegen" in attributes:
        return attributes["Codegen"] == "cutlass"
    return str(attributes.get("Composite", "")).startswith("cutlass.")


def partitions(mod: tvm.IRModule) -> list[tuple[relax.GlobalVar, relax.Function]]:
    return [item for item in relax_ir.functions(mod) if is_partition(item[1])]


def read_workload(function: relax.Function) -> Workload:
    """What a partition computes. Raises Declined if no kernel can."""
    if ORIGINAL in function.attrs:
        function = tvm.ir.load_json(function.attrs[ORIGINAL])
    graph = Graph()
    arguments = [graph.add(parameter) for parameter in function.params]
    returned = _inline(graph, function, arguments)
    nodes = post_order([returned])
    if not all(
        relax_ir.is_readable(node.expr.ty) for node in (*arguments, *nodes) if node.is_tensor
    ):
        raise Declined("a shape is unknown; R.match_cast can give it symbolic dimensions")
    if any(node.op == "matmul" and node.args[1].op != "leaf" for node in nodes):
        returned = _with_packed_weights(graph, returned)
    anchors = [node for node in post_order([returned]) if is_anchor(node.op)]
    if len(anchors) != 1:
        raise Declined("it does not hold exactly one matmul, convolution, attention or norm")
    results = list(returned.args) if returned.op == "tuple" else [returned]
    scratch = results.pop().shape[0] if WORKSPACE in function.attrs else 0
    workload = read_region(anchors[0], arguments, results, *relax_ir.bounds(function))
    weights, early = ([*map(int, function.attrs.get(key, ()))] for key in (WEIGHTS, READ_EARLY))
    assert isinstance(scratch, int)
    return workload.with_weights(weights, early).with_workspace(scratch)


def _with_packed_weights(graph: Graph, returned: Node) -> Node:
    """Any other partition stays as it is spelt."""
    graph.roots = [returned]
    packed_weights.find_quantized_layers(graph)
    is_found = any(node.own_attrs is not None for node in graph.nodes())
    return graph.roots[0] if is_found else returned


def _inline(graph: Graph, function: relax.Function, arguments: Sequence[Node]) -> Node:
    """The result of a function, through the composite functions that it calls."""
    for parameter, argument in zip(function.params, arguments, strict=True):
        graph.bind(parameter, argument)
    composites = {}
    for binding in (binding for block in function.body.blocks for binding in block.bindings):
        value = binding.value
        if isinstance(value, relax.Function):
            composites[binding.var] = value
        elif isinstance(value, relax.Call) and value.op in composites:
            callee = _in_callers_symbols(composites[value.op], value)
            graph.bind(binding.var, _inline(graph, callee, list(map(graph.add, value.args))))
        else:
            graph.bind(binding.var, graph.add(value))
    return graph.add(function.body.body)


def _in_callers_symbols(callee: relax.Function, call: relax.Call) -> relax.Function:
    extents = ([relax_ir.dimensions(x) or () for x in each] for each in (callee.params, call.args))
    symbols = {
        inner: outer
        for shapes in zip(*extents, strict=True)
        for inner, outer in zip(*shapes, strict=False)
        if isinstance(inner, relax.Var) and not inner.same_as(outer)
    }
    return callee.bind_symbolic_vars(symbols) if symbols else callee

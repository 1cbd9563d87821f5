"""A partition is a Relax function for `RunCodegen`.

One of ours carries its workload, which holds for as long as its body is the same. Any other
partition's meaning is read from its body, and never from its name.
"""

import hashlib

import tvm
import tvm_ffi
from tvm import relax

from ..errors import CutlassError
from ..graph import Graph, Node, relax_ir
from ..graph.graph import post_order
from ..passes.quantize import packed_weights
from ..patterns.table import is_anchor, read_region
from ..workloads import Declined, Workload, stored

# Attributes of a partition.
WEIGHTS = "cutlass.constants"  # The numbers of the parameters that are weights.
READ_EARLY = "cutlass.settled"  # The weights that were written before the caller's call began.
WORKSPACE = "cutlass.workspace"  # Present if the last result is scratch memory.
CONFIG = "cutlass.config"  # The profiler's choice.
_WORKLOAD, _DIGEST = "cutlass.workload", "cutlass.digest"
_ORIGINAL = "cutlass.original"  # Stored modules may hold it: the body, before it was widened.


def is_partition(function: tvm.ir.BaseFunc) -> bool:
    attributes = function.attrs
    if "Codegen" in attributes:
        return attributes["Codegen"] == "cutlass"
    return str(attributes.get("Composite", "")).startswith("cutlass.")


def partitions(mod: tvm.IRModule) -> list[tuple[relax.GlobalVar, relax.Function]]:
    return [item for item in relax_ir.functions(mod) if is_partition(item[1])]


def described(function: relax.Function, workload: Workload) -> relax.Function:
    return function.with_attrs({_WORKLOAD: stored.to_text(workload), _DIGEST: _digest(function)})


def is_stale(function: relax.Function) -> bool:
    """Whether a pass has changed its body since its workload and its plan were written down."""
    return _DIGEST in function.attrs and function.attrs[_DIGEST] != _digest(function)


def read_workload(function: relax.Function) -> Workload:
    """What a partition computes. Raises Declined if no kernel can."""
    if _ORIGINAL in function.attrs:
        return _read_body(tvm.ir.load_json(function.attrs[_ORIGINAL]))
    if _WORKLOAD not in function.attrs:
        return _read_body(function)
    if not is_stale(function):
        return stored.from_text(str(function.attrs[_WORKLOAD]))
    try:
        return _read_body(function)
    except Declined as declined:
        raise Declined(
            f"a later pass changed it, and now {declined}. Run that pass before "
            "PartitionForCutlass, or after RunCodegen"
        ) from None


def workload_of(name: str, function: relax.Function) -> Workload:
    try:
        return read_workload(function)
    except Declined as declined:
        advice = (
            "" if _DIGEST in function.attrs else " PartitionForCutlass leaves such work to TVM."
        )
        raise CutlassError(f"Cannot compile the partition {name}: {declined}.{advice}") from None


def _as_graph(function: relax.Function) -> tuple[Graph, list[Node], Node]:
    graph = Graph()
    arguments = [graph.add(parameter) for parameter in function.params]
    return graph, arguments, graph.inline(function, arguments)


def _digest(function: relax.Function) -> str:
    """The digest is of its graph, so names, blocks and repeated bindings make no difference."""
    _, arguments, returned = _as_graph(function)
    numbers = {node: number for number, node in enumerate(post_order([*arguments, returned]))}

    def line(node: Node) -> object:
        if node.op == "leaf":
            return str(node.expr.ty if isinstance(node.expr, relax.Var) else node.expr)
        is_call = isinstance(node.expr, relax.Call)
        own = node.attrs if is_call else node.expr.index if node.op == "item" else None
        own = node.expr if node.op == "const" else own
        return node.op, [numbers[arg] for arg in node.args], tvm_ffi.structural_hash(own)

    lines = [*map(line, numbers), [sorted(each.items()) for each in relax_ir.bounds(function)]]
    return hashlib.sha256(repr(lines).encode()).hexdigest()[:16]


def _read_body(function: relax.Function) -> Workload:
    graph, arguments, returned = _as_graph(function)
    nodes = post_order([returned])
    if not all(
        relax_ir.is_readable(node.expr.ty) for node in (*arguments, *nodes) if node.is_tensor
    ):
        raise Declined("a shape is unknown; R.match_cast can give it symbolic dimensions")
    if any(node.op == "matmul" and node.args[1].op != "leaf" for node in nodes):
        returned = _with_packed_weights(graph, returned)
    anchors = [node for node in post_order([returned]) if is_anchor(node.op)]
    if len(anchors) > 1:
        raise Declined("it holds more than one matmul, convolution, attention or norm")
    results = list(returned.args) if returned.op == "tuple" else [returned]
    scratch = results.pop().shape[0] if WORKSPACE in function.attrs else 0
    workload = read_region(
        next(iter(anchors), None), arguments, results, *relax_ir.bounds(function)
    )
    weights, early = ([*map(int, function.attrs.get(key, ()))] for key in (WEIGHTS, READ_EARLY))
    assert isinstance(scratch, int)
    return workload.with_weights(weights, early).with_workspace(scratch)


def _with_packed_weights(graph: Graph, returned: Node) -> Node:
    """Any other partition stays as it is spelt."""
    graph.roots = [returned]
    packed_weights.find_quantized_layers(graph)
    is_found = any(node.own_attrs is not None for node in graph.nodes())
    return graph.roots[0] if is_found else returned

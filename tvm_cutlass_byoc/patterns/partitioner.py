"""Replaces each anchor, with the region round it, by a `kernel` node whose attribute is a Workload.

    y = matmul(x, permute_dims(w))
    z = gelu(add(y, b))               ->   z = kernel[dense_bias_gelu](w, x, b)

TVM's `FuseOpsByPattern` cannot do this: it matches fixed patterns, not trees of any shape, and it
turns a tree's scalars into arguments that a code generator cannot read.
"""

from collections.abc import Callable, Mapping, Sequence

from tvm import relax

from ..graph import Graph, Node, relax_ir
from ..workloads import Declined, Workload
from .regions import Region, RegionFinder
from .table import read_region

OFFLOAD = "offload"  # The name under which an anchor is declined.
# Builds the ops that a kernel stands for, from its arguments to its results.
Body = Callable[[Graph, Sequence[Node]], list[Node]]


def partition(graph: Graph, packs: bool = False) -> dict[Workload, Body]:
    """Returns a body for each distinct workload."""
    finder = RegionFinder(graph, packs)
    bodies: dict[Workload, Body] = {}
    replacements: dict[Node, Node] = {}
    for anchor in finder.anchors:
        for region in finder.regions(anchor):
            arguments = arguments_of(graph, region)
            try:
                workload = read_region(anchor, arguments, region.results, graph.lows, graph.highs)
            except Declined as declined:
                reason = str(declined)
                continue
            workload = workload.with_workspace()
            bodies.setdefault(workload, body_of(region, arguments, bodies))
            finder.claimed |= region.owned
            results = add_kernel(graph, workload, arguments, [n.expr.ty for n in region.results])
            replacements |= zip(region.results, results, strict=True)
            break
        else:
            graph.decline(OFFLOAD, anchor, reason)
    graph.substitute(replacements)
    return bodies


def offload_whole(graph: Graph, node: Node) -> list[Node]:
    """The results of a kernel for one op of our own, which gives a tuple, and no other op."""
    items = tuple(graph.item(node, index) for index in range(len(node.expr.ty.fields)))
    arguments = arguments_of(graph, Region(node, (node, *items), frozenset(), items))
    workload = read_region(node, arguments, items, graph.lows, graph.highs)
    return add_kernel(graph, workload, arguments, node.expr.ty.fields)


def body_of(region: Region, old: Sequence[Node], bodies: Mapping[Workload, Body]) -> Body:
    """A kernel within the region, as a concat's piece may be, gives way to its own body."""

    def body(graph: Graph, args: Sequence[Node]) -> list[Node]:
        graph.adopt(region.results)
        new = dict(zip(old, args, strict=True))
        for node in region.nodes:
            operands = [new.get(arg, arg) for arg in node.args]
            if node.op != "kernel":
                new[node] = graph.rebuild(node, operands)
                continue
            results = bodies[node.attrs](graph, operands)
            new[node] = results[0] if node.is_tensor else graph.call(relax.Tuple, results)
        return [new[result] for result in region.results]

    return body


def add_kernel(
    graph: Graph, workload: Workload, arguments: Sequence[Node], types: Sequence[relax.Type]
) -> list[Node]:
    """The results of a new kernel node.

    A workspace is one more result, so that TVM plans it like any other tensor.
    """
    signature = workload.signature
    scratch = [relax.TensorType([signature.workspace_bytes], "uint8")] * signature.has_workspace
    if len(types) == 1 and not scratch:
        return [graph.own_op("kernel", arguments, workload, types[0])]
    kernel = graph.own_op("kernel", arguments, workload, relax.TupleType([*types, *scratch]))
    return [graph.item(kernel, index) for index in range(len(types))]


def results_of(graph: Graph, kernel: Node) -> list[Node]:
    """The results of a kernel node, without its workspace."""
    if kernel.is_tensor:
        return [kernel]
    count = len(kernel.expr.ty.fields) - kernel.attrs.signature.has_workspace
    return [graph.item(kernel, index) for index in range(count)]


def arguments_of(graph: Graph, region: Region) -> list[Node]:
    """A dimension such as `batch * seq` defines neither symbol, so they travel as a shape."""
    tensors = region.arguments
    types = (node.expr.ty for node in (*tensors, *region.nodes))
    symbols = dict.fromkeys(s for ty in types for s in relax.analysis.tir_vars_in_type(ty))
    extents = (extent for node in tensors for extent in relax_ir.dimensions(node.expr) or ())
    bare = {extent for extent in extents if isinstance(extent, relax.Var)}
    unbound = [symbol for symbol in symbols if symbol not in bare]
    return [*tensors, *([graph.add(relax.ShapeExpr(unbound))] if unbound else [])]

"""Moves all that depends on weights alone into `prepare_weights`, which runs once.

    main(x, q, k):                            prepare_weights(q, k):
        w = concat([q, k], axis=1)      =>        return (permute_dims(concat([q, k], axis=1)),)
        return kernel[dense](x, w)            main(x, w):
                                                  return kernel[dense](x, w)

It comes after partitioning, so each workload says in which layout it wants its weights.
"""

import functools
from collections import ChainMap
from collections.abc import Sequence

import tvm
from tvm import relax

from ..errors import CutlassError
from ..graph import Function, Graph, Node, reachable, relax_ir
from ..graph.ops import VIEWS, under
from ..options import Options
from ..patterns.partitioner import Body
from ..workloads import Workload
from .program import Program

PREPARE = "prepare_weights"


def lift_weights(program: Program) -> None:
    for name, function in list(program.functions.items()):
        for graph in function.graphs:
            flagged = functools.partial(_with_weights, function, program.bodies.get(graph, {}))
            program.replace_kernels(flagged, [graph])
        if relax_ir.BORROWS_WEIGHTS not in function.source.attrs:
            _lift(program, name)


def with_weights_lifted(mod: tvm.IRModule) -> tvm.IRModule:
    """Lifts the work on weights out of a module that TVM compiles alone."""
    lift_weights(program := Program(mod, Options.parse({})))
    return program.to_relax()


def _lift(program: Program, name: str) -> None:
    function = program.functions[name]
    weights = relax_ir.fixed_weights(function.source)
    # What no graph holds reads a weight as it is, and so does a graph that may see it written.
    read_directly = {var for value in function.opaque for var in relax.analysis.free_vars(value)}
    read_directly.update(relax.analysis.free_vars(function.source.body.body))
    nodes = (node for graph in function.graphs for node in graph.nodes())
    read_directly.update(node.expr for node in nodes if node.op == "leaf" and not node.is_fixed)
    prepared = {var: Graph().add(var) for var in weights if var in read_directly}
    for graph in function.graphs:
        stored = {
            node: node.expr if node.op == "leaf" else relax.Var(node.name, node.expr.ty)
            for node in _values_to_store(graph)
        }
        prepared |= {var: node for node, var in stored.items()}
        graph.substitute({node: graph.add_weight(var) for node, var in stored.items() if node.args})
    function.parameters[len(function.parameters) - len(weights) :] = prepared
    preparer = program.preparers[name] = PREPARE if name == "main" else f"{name}_{PREPARE}"
    if preparer in program.functions:
        raise CutlassError(f"The name {preparer} is kept for the work on weights. Rename it.")
    program.functions[preparer] = Function.computing(preparer, weights, list(prepared.values()))
    bodies = ChainMap(*(program.bodies.get(graph, {}) for graph in function.graphs))
    program.bodies |= {graph: dict(bodies) for graph in program.functions[preparer].graphs}


def _with_weights(
    function: Function, bodies: dict[Workload, Body], graph: Graph, kernel: Node
) -> Node:
    """The kernel knows which operands are weights, and gets the fixed ones in its best layout."""
    if kernel.is_fixed:
        return kernel
    weights, args = set(relax_ir.weights(function.source)), kernel.args
    passed = [n for n, x in enumerate(args) if under(x, "reshape", "item").expr in weights]
    if relax_ir.BORROWS_WEIGHTS in function.source.attrs:
        workload = kernel.attrs.with_weights(passed, passed)
        return graph.own_op("kernel", args, workload, kernel.expr.ty)
    fixed = [n for n, arg in enumerate(args) if arg.is_fixed]
    # A kernel of ours that is still running may be writing a weight that a script passes, or one
    # that ends `prepare_weights`.
    early = [n for n in fixed if under(args[n], "item", *VIEWS).op != "kernel"]
    workload, transposed = kernel.attrs.with_weights(fixed, early).with_preferred_layout()
    workload = workload.with_weights([*fixed, *passed], early)

    def swapped(graph: Graph, args: Sequence[Node]) -> list[Node]:
        return [graph.permute(a, (1, 0)) if n in transposed else a for n, a in enumerate(args)]

    bodies.setdefault(workload, lambda at, args: bodies[kernel.attrs](at, swapped(at, args)))
    return graph.own_op("kernel", swapped(graph, kernel.args), workload, kernel.expr.ty)


def _values_to_store(graph: Graph) -> list[Node]:
    """The fixed tensors that the rest reads. A broadcast is cheaper as a view."""
    stays = {node for node in graph.nodes() if not node.is_fixed or not node.is_tensor}
    stays.update(node for node in graph.nodes() if node.op in ("const", "broadcast_to"))
    needed = reachable(graph.roots, lambda node: node.args if node in stays else ())
    return [node for node in graph.nodes() if node in needed and node not in stays]

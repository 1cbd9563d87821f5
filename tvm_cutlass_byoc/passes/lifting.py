"""Moves all that depends on weights alone into `prepare_weights`, which runs once at load.

    main(x, q, k):                            prepare_weights(q, k):
        w = concat([q, k], axis=1)      =>        return (permute_dims(concat([q, k], axis=1)),)
        return kernel[dense](x, w)            main(x, w):
                                                  return kernel[dense](x, w)

It comes after partitioning, so each workload says in which layout it wants its weights.
"""

import functools
from collections.abc import Set

import tvm
from tvm import relax

from ..graph import Function, Graph, Node, relax_ir
from ..graph.ops import VIEWS, under
from ..options import Options
from .program import Program

PREPARE = "prepare_weights"


def lift_weights(program: Program) -> None:
    main = program.functions["main"]
    count = main.source.attrs["num_input"]
    inputs, weights = main.parameters[:count], main.parameters[count:]
    if relax_ir.BORROWS_WEIGHTS in main.source.attrs:
        program.replace_kernels(functools.partial(_with_weights_in_place, set(weights)))
        return
    program.replace_kernels(_with_weights_prepared)
    # What no graph holds reads a weight as it is.
    read_directly = {var for value in main.opaque for var in relax.analysis.free_vars(value)}
    read_directly.update(relax.analysis.free_vars(main.source.body.body))
    prepared = {var: Graph().add(var) for var in weights if var in read_directly}
    for graph in main.graphs:
        stored = {
            node: node.expr if node.op == "leaf" else relax.Var(node.name, node.expr.ty)
            for node in _values_to_store(graph)
        }
        prepared |= {var: node for node, var in stored.items()}
        graph.substitute({node: graph.add_weight(var) for node, var in stored.items() if node.args})
    main.parameters = [*inputs, *prepared]
    program.functions[PREPARE] = Function.computing(PREPARE, weights, list(prepared.values()))


def with_weights_lifted(mod: tvm.IRModule) -> tvm.IRModule:
    """Lifts the work on weights out of a module that TVM compiles alone."""
    lift_weights(program := Program(mod, Options.parse({})))
    return program.to_relax()


def _with_weights_prepared(graph: Graph, kernel: Node) -> Node:
    if kernel.is_fixed:
        return kernel
    weights = [number for number, arg in enumerate(kernel.args) if arg.is_fixed]
    # A kernel of ours may end `prepare_weights`, and still be running as `main` starts.
    early = [n for n in weights if under(kernel.args[n], "item", *VIEWS).op != "kernel"]
    workload, transposed = kernel.attrs.with_weights(weights, early).with_preferred_layout()
    args = [graph.permute(a, (1, 0)) if n in transposed else a for n, a in enumerate(kernel.args)]
    return graph.own_op("kernel", args, workload, kernel.expr.ty)


def _with_weights_in_place(weights: Set[relax.Var], graph: Graph, kernel: Node) -> Node:
    """A borrowed weight keeps its layout, but a kernel may still load it before its wait."""
    places = [n for n, arg in enumerate(kernel.args) if under(arg, "reshape").expr in weights]
    workload = kernel.attrs.with_weights(places, places)
    return graph.own_op("kernel", kernel.args, workload, kernel.expr.ty)


def _values_to_store(graph: Graph) -> list[Node]:
    """The fixed tensors that the rest reads. A broadcast is cheaper as a view."""
    stays = {node for node in graph.nodes() if not node.is_fixed or not node.is_tensor}
    stays.update(node for node in graph.nodes() if node.op in ("const", "broadcast_to"))
    needed = set(graph.roots)
    for node in reversed(graph.nodes()):
        if node in needed and node in stays:
            needed.update(node.args)
    return [node for node in graph.nodes() if node in needed and node not in stays]

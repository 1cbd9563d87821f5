"""Kernel nodes to partitions, as `partition_for_cutlass` returns them, and back."""

import itertools
from typing import Any

import tvm
from tvm import relax

from ..graph import Graph, Node, relax_ir
from ..graph.function import write_bindings
from ..graph.graph import post_order
from ..kernels import Plan
from ..options import Options
from ..passes.program import DECLINED, Program
from ..patterns.partitioner import arguments_of
from ..patterns.regions import Region
from ..patterns.table import expansions
from ..workloads import Workload
from .bounds import within_bounds
from .partitions import (
    CONFIG,
    ORIGINAL,
    READ_EARLY,
    WEIGHTS,
    WORKSPACE,
    is_partition,
    partitions,
    read_workload,
)
from .widening import widen


def with_partitions(program: Program, annotate_codegen: bool) -> tvm.IRModule:
    """Without `annotate_codegen`, partitions are plain functions that any target compiles."""
    builder, names = relax.BlockBuilder(program.source.clone()), {}

    def call_partition(graph: Graph, kernel: Node) -> Node:
        if (workload := kernel.attrs) not in names:
            function = _outline(graph, program.regions[workload], workload)
            label, taken = f"cutlass.{workload.label}", builder.get()
            free = (f"cutlass_{workload.label}_{number}" for number in itertools.count())
            name = next(name for name in free if name not in taken)
            if annotate_codegen:
                function = _for_codegen(function, label, name)
            else:
                function = function.with_attrs(
                    {"Composite": label, ORIGINAL: tvm.ir.save_json(function)}
                )
            names[workload] = builder.add_func(function, name)
        return graph.add(relax.Call(names[workload], [arg.handle for arg in kernel.args]))

    program.replace_kernels(call_partition)
    for graph in program.graphs():
        graph.apply(expansions())
    program.source = builder.get()
    mod = within_bounds(widen(program.to_relax()))
    for name in program.functions:
        mod[name] = _Retyper(mod).visit_expr(mod[name])
        if declined := program.declined(name):
            mod[name] = mod[name].with_attr(DECLINED, declined)
    return mod


def from_partitions(mod: tvm.IRModule, options: Options) -> Program:
    """The program of a partitioned module, with the plans that its partitions hold."""
    program = Program(mod, options)
    workloads = {name: read_workload(function) for name, function in partitions(mod)}
    for graph in program.graphs():
        calls = (n for n in graph.nodes() if n.op == "call" and n.args[0].expr in workloads)
        graph.substitute(
            {
                n: graph.own_op("kernel", n.args[1:], workloads[n.args[0].expr], n.expr.ty)
                for n in calls
            }
        )
    program.source = mod.clone()
    for name, workload in workloads.items():
        del program.source[name]
        if CONFIG in mod[name].attrs:
            program.plans[workload] = Plan.from_text(str(mod[name].attrs[CONFIG]))
    return program


def num_cutlass_partitions(mod: tvm.IRModule) -> int:
    """The number of offloaded calls."""
    functions = relax_ir.functions(relax_ir.require_module(mod))
    names = {name for name, function in functions if is_partition(function)}
    values = (b.value for _, function in functions for b in relax_ir.bindings(function.body))
    return sum(isinstance(value, relax.Call) and value.op in names for value in values)


def _outline(graph: Graph, region: Region, workload: Workload) -> relax.Function:
    """The region as a function, which keeps its caller's bounds on the dynamic dimensions."""
    arguments = enumerate(arguments_of(graph, region))
    parameters = {node: relax.Var(f"p{number}", node.expr.ty) for number, node in arguments}
    results = [relax.Var("result", node.expr.ty) for node in region.results]
    nodes, roots = _in_relax_ops(graph, region)
    bindings = list(write_bindings(nodes, roots, results, parameters=parameters))
    signature = workload.signature
    attributes: dict[str, Any] = {
        WEIGHTS: [number for number, buffer in enumerate(signature.buffers) if buffer.constant],
        READ_EARLY: [number for number, buffer in enumerate(signature.buffers) if buffer.is_early],
        relax_ir.LOWER_BOUNDS: {s.name: s.low for s in signature.symbols if s.name in graph.lows},
        relax_ir.UPPER_BOUNDS: {s.name: s.high for s in signature.symbols if s.name in graph.highs},
    }
    if size := signature.workspace_bytes:
        results.append(relax.Var("workspace", relax.TensorType([size], "uint8")))
        bindings.append(relax.VarBinding(results[-1], relax.op.zeros([size], "uint8")))
        attributes[WORKSPACE] = True
    function = _function(list(parameters.values()), bindings, results, attributes)
    return relax.utils.copy_with_new_vars(function)


def _in_relax_ops(graph: Graph, region: Region) -> tuple[list[Node], list[Node]]:
    """Its nodes and its results."""
    new: dict[Node, Node] = {}
    nodes: list[Node] = []
    for node in region.nodes:
        args = [new.get(arg, arg) for arg in node.args]
        with graph.under_rules(expansions()):
            new[node] = graph.rebuild(node, args)
        known = set(post_order(args)) if node.own_attrs is not None else None
        nodes += [n for n in post_order([new[node]]) if n not in known] if known else [new[node]]
    return nodes, [new[result] for result in region.results]


def _for_codegen(function: relax.Function, label: str, symbol: str) -> relax.Function:
    """The form that `RunCodegen` takes: an outer function that calls the composite one."""
    composite = relax.utils.copy_with_new_vars(function)
    composite = relax.Function(composite.params, composite.body, composite.ret_ty)
    local, result = relax.Var("composite", composite.ty), relax.Var("result", function.ret_ty)
    bindings = [
        relax.VarBinding(local, composite.with_attr("Composite", label)),
        relax.VarBinding(result, relax.Call(local, list(function.params))),
    ]
    attributes = {**function.attrs, "Codegen": "cutlass", "global_symbol": symbol}
    return _function(list(function.params), bindings, [result], attributes)


def _function(
    parameters: list[relax.Var],
    bindings: list[relax.VarBinding],
    results: list[relax.Expr],
    attributes: dict[str, Any],
) -> relax.Function:
    single = len(results) == 1
    body = relax.SeqExpr(
        [relax.BindingBlock(bindings)], results[0] if single else relax.Tuple(results)
    )
    returns = results[0].ty if single else relax.TupleType([result.ty for result in results])
    function = relax.Function(parameters, body, returns).with_attrs(attributes)
    return relax.BlockBuilder().normalize(function)


@relax.expr_functor.mutator
class _Retyper(relax.PyExprMutator):
    """`RunCodegen` fails on a type that it would spell otherwise, such as `2 * n` for `n * 2`."""

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        return relax.Call(call.op, call.args, call.attrs, call.ty_args)

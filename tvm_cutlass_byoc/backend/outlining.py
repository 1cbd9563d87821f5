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
from ..patterns.partitioner import Body, results_of
from ..patterns.table import expansions
from ..workloads import Workload
from .bounds import clamp_take, within_bounds
from .partitions import (
    CONFIG,
    READ_EARLY,
    WEIGHTS,
    WORKSPACE,
    described,
    is_partition,
    is_stale,
    partitions,
    workload_of,
)
from .widening import widen


def with_partitions(program: Program, annotate_codegen: bool) -> tvm.IRModule:
    """Without `annotate_codegen`, partitions are plain functions that any target compiles."""
    builder = relax.BlockBuilder(program.source.clone())
    names: dict[Workload, relax.GlobalVar] = {}

    def call_partition(graph: Graph, kernel: Node) -> Node:
        if (workload := kernel.attrs) not in names:
            function = _outline(graph, kernel, program.bodies[graph][workload])
            taken = builder.get()
            free = (f"cutlass_{workload.label}_{number}" for number in itertools.count())
            name = next(name for name in free if name not in taken)
            if annotate_codegen:
                function = function.with_attrs({"Codegen": "cutlass", "global_symbol": name})
            else:
                function = function.with_attr("Composite", f"cutlass.{workload.label}")
            names[workload] = builder.add_func(function, name)
        return graph.add(relax.Call(names[workload], [arg.handle for arg in kernel.args]))

    program.replace_kernels(call_partition)
    for graph in program.graphs():
        graph.apply(expansions())
    program.source = builder.get()
    mod = within_bounds(widen(program.to_relax()))
    for name in program.functions:
        mod[name] = _Retyper(mod).visit_expr(mod[name])
        mod[name] = mod[name].with_attr(DECLINED, program.declined(name))
    for workload, name in names.items():
        mod[name] = described(mod[name], workload)
    return mod


def from_partitions(mod: tvm.IRModule, options: Options) -> Program:
    """The program of a partitioned module, with the plans that its partitions hold."""
    program = Program(mod, options)
    workloads = {name: workload_of(name.name_hint, function) for name, function in partitions(mod)}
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
        if CONFIG in mod[name].attrs and not is_stale(mod[name]):
            program.plans[workload] = Plan.from_text(str(mod[name].attrs[CONFIG]))
    return program


def num_cutlass_partitions(mod: tvm.IRModule) -> int:
    """The number of offloaded calls."""
    functions = relax_ir.functions(relax_ir.require_module(mod))
    names = {name for name, function in functions if is_partition(function)}
    values = (b.value for _, function in functions for b in relax_ir.bindings(function.body))
    return sum(isinstance(value, relax.Call) and value.op in names for value in values)


def _outline(caller: Graph, kernel: Node, body: Body) -> relax.Function:
    """A kernel's ops as a function, which keeps its caller's bounds on the dynamic dimensions."""
    graph, signature = Graph(), kernel.attrs.signature
    parameters = [relax.Var(f"p{number}", arg.expr.ty) for number, arg in enumerate(kernel.args)]
    with graph.under_rules([*expansions(), clamp_take]):
        roots = body(graph, list(map(graph.add, parameters)))
    results = [relax.Var("result", each.expr.ty) for each in results_of(caller, kernel)]
    bindings = list(write_bindings(post_order(roots), roots, results))
    symbols = signature.symbols
    attributes: dict[str, Any] = {
        WEIGHTS: [number for number, buffer in enumerate(signature.buffers) if buffer.constant],
        READ_EARLY: [number for number, buffer in enumerate(signature.buffers) if buffer.is_early],
        relax_ir.LOWER_BOUNDS: {s.name: s.low for s in symbols if s.name in caller.lows},
        relax_ir.UPPER_BOUNDS: {s.name: s.high for s in symbols if s.name in caller.highs},
    }
    if size := signature.workspace_bytes:
        results.append(relax.Var("workspace", relax.TensorType([size], "uint8")))
        bindings.append(relax.VarBinding(results[-1], relax.op.zeros([size], "uint8")))
        attributes[WORKSPACE] = True
    result, returns = results[0], results[0].ty
    if len(results) > 1:
        result, returns = relax.Tuple(results), relax.TupleType([each.ty for each in results])
    # The block is no dataflow block, so TVM's passes that fold and fuse leave it alone.
    sequence = relax.SeqExpr([relax.BindingBlock(bindings)], result)
    function = relax.Function(parameters, sequence, returns).with_attrs(attributes)
    return relax.utils.copy_with_new_vars(relax.BlockBuilder().normalize(function))


@relax.expr_functor.mutator
class _Retyper(relax.PyExprMutator):
    """`RunCodegen` fails on a type that it would spell otherwise, such as `2 * n` for `n * 2`."""

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        return relax.Call(call.op, call.args, call.attrs, call.ty_args)

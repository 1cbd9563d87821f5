"""Relax functions to graphs and back.

A region is a run of bindings, within one block, that are pure and have known shapes and types.
Anything else (`match_cast`, `if`, a call with effects) stays where it is, between two regions.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator

import tvm
from tvm import relax

from tvm_cutlass_byoc.rewrites.ir.graph import Graph
from tvm_cutlass_byoc.rewrites.ir.node import Node

# TVM calls these pure, but they name or write memory.
_MEMORY_OPS = ("relax.memory.", "relax.vm.", "relax.builtin.", "relax.call_builtin_with_ctx")


def map_functions(
    mod: tvm.IRModule, change: Callable[[relax.Function], relax.Function]
) -> tvm.IRModule:
    """A new module, with `change` applied to each Relax function."""
    result = mod.clone()
    for name, function in mod.functions.items():
        if isinstance(function, relax.Function):
            result[name] = change(function)
    return result


def map_regions(
    function: relax.Function,
    change: Callable[[Graph], None],
    *,
    skip: Callable[[relax.Function], bool],
    only: Callable[[relax.Expr], bool] | None = None,
) -> relax.Function:
    """Apply `change` to each region, in branches and inner functions too.

    With `only`, each binding whose value it accepts is a region of its own, and no other is read.
    """

    def visit(expr: relax.Expr) -> relax.Expr:
        if isinstance(expr, relax.Function) and not skip(expr):
            body = visit(expr.body)
            return relax.Function(expr.params, body, expr.ret_ty, expr.is_pure, expr.attrs)
        if isinstance(expr, relax.If):
            return relax.If(expr.cond, visit(expr.true_branch), visit(expr.false_branch))
        if isinstance(expr, relax.SeqExpr):
            reads = _count_reads([expr.body, *(b.value for b in _bindings(expr))])
            blocks = [type(block)(list(visit_block(block, reads))) for block in expr.blocks]
            return relax.SeqExpr(blocks, expr.body)
        return expr

    def is_open(binding: relax.Binding) -> bool:
        return _is_plain(binding) and (only is None or only(binding.value))

    def visit_block(block: relax.BindingBlock, reads: Counter) -> Iterator[relax.Binding]:
        new_var = relax.DataflowVar if isinstance(block, relax.DataflowBlock) else relax.Var
        for is_region, group in itertools.groupby(block.bindings, is_open):
            if is_region:
                for region in [[binding] for binding in group] if only else [list(group)]:
                    yield from _change_region(region, reads, change, new_var)
                continue
            for binding in group:
                is_nested = isinstance(binding.value, relax.Function | relax.If)
                if is_nested and isinstance(binding, relax.VarBinding):
                    binding = relax.VarBinding(binding.var, visit(binding.value))
                yield binding

    return function if skip(function) else relax.BlockBuilder().normalize(visit(function))


def _change_region(
    bindings: list[relax.VarBinding],
    reads: Counter,
    change: Callable[[Graph], None],
    new_var: type[relax.Var],
) -> Iterator[relax.VarBinding]:
    graph = Graph()
    for binding in bindings:
        graph.bind(binding.var, graph.add(binding.value, binding.var.name))
    inner_reads = _count_reads([binding.value for binding in bindings])
    outputs = [b.var for b in bindings if reads[b.var] > inner_reads[b.var]]
    graph.roots = [graph.add(var) for var in outputs]
    change(graph)

    # An output keeps its variable, so nothing outside the region has to change.
    names = dict(zip(graph.roots, outputs, strict=True))
    values: dict[Node, relax.Expr] = {}
    for node in graph.nodes():
        if node.op in ("const", "leaf"):
            values[node] = node.expr
            continue
        values[node] = node.with_operands([values[arg] for arg in node.args], same_type=True)
        if node.op != "tuple":
            var = names[node] if node in names else new_var(node.name, node.expr.ty)
            yield relax.VarBinding(var, values[node])
            values[node] = var
    for var, root in zip(outputs, graph.roots, strict=True):
        if not values[root].same_as(var):
            yield relax.VarBinding(var, values[root])


def _bindings(body: relax.SeqExpr) -> Iterator[relax.Binding]:
    return (binding for block in body.blocks for binding in block.bindings)


def _count_reads(values: list[relax.Expr]) -> Counter:
    return Counter(var for value in values for var in relax.analysis.free_vars(value))


def _is_plain(binding: relax.Binding) -> bool:
    value = binding.value
    if not isinstance(binding, relax.VarBinding) or not _is_known(value.ty):
        return False
    if isinstance(value, relax.Call):
        return _is_pure(value.op) and all(map(_is_operand, value.args))
    if isinstance(value, relax.TupleGetItem):
        return _is_known(value.tuple_value.ty)
    return isinstance(value, relax.Var | relax.Tuple | relax.ShapeExpr | tvm.ir.GenericConst)


def _is_pure(callee: relax.Expr) -> bool:
    if not isinstance(callee, tvm.ir.Op):
        return isinstance(callee.ty, relax.FuncType) and callee.ty.purity
    names_memory = callee.name.startswith(_MEMORY_OPS) or "inplace" in callee.name
    return bool(callee.get_attr("FPurity")) and not names_memory


def _is_operand(expr: relax.Expr) -> bool:
    if isinstance(expr, relax.Tuple):
        return all(map(_is_operand, expr.fields))
    is_literal = isinstance(expr, relax.GlobalVar | relax.ExternFunc | tvm.ir.StringImm)
    return is_literal or tvm.ir.is_prim_expr(expr) or _is_known(expr.ty)


def _is_known(ty: relax.Type) -> bool:
    if isinstance(ty, relax.TensorType):
        is_shaped = isinstance(ty.shape, relax.ShapeExpr)
        return is_shaped and ty.dtype is not None and ty.vdevice is None
    if isinstance(ty, relax.ShapeType):
        return ty.values is not None
    return isinstance(ty, relax.TupleType) and all(map(_is_known, ty.fields))

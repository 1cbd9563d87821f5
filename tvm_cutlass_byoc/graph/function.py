"""A Relax function as graphs, and back.

A region is a run of bindings, within one block, that are pure and have known shapes and types. Each
region is one graph. Anything else (`match_cast`, `if`, a call with effects) stays where it is,
between two regions. A binding whose value is later written in place is a region of its own.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import tvm
from tvm import relax

from . import relax_ir
from .graph import Graph, post_order
from .node import Node
from .ops import under
from .walks import reachable

# TVM calls these pure, but they name or write memory.
_MEMORY_OPS = ("relax.memory.", "relax.vm.", "relax.builtin.", "relax.call_builtin_with_ctx")
# Gives bindings back, from what their graphs hold by then.
_Writer = Callable[[], Iterable[relax.Binding]]


def is_offloaded(function: relax.Function) -> bool:
    return "Codegen" in function.attrs or "Composite" in function.attrs


class Function:
    """Its graphs cover branches and inner functions too, except those that `skip` accepts.

    With `only`, each binding whose value it accepts is a region of its own, and no other is read.
    """

    def __init__(
        self,
        source: relax.Function,
        skip: Callable[[relax.Function], bool] = is_offloaded,
        only: Callable[[relax.Expr], bool] | None = None,
    ) -> None:
        self.source, self.parameters = source, list(source.params)
        self.graphs: list[Graph] = []
        self.opaque: list[relax.Expr] = []  # The values of the bindings that no graph holds.
        self._skip, self._only = skip, only
        self._written = set() if only else relax_ir.written(source)
        self._fixed: dict[relax.Expr, relax.Expr] = {}  # The values that depend on weights alone.
        self._outputs: dict[Graph, list[relax.Var]] = {}
        self._read_as_stored: set[relax.Expr] = set()  # By anything but a graph.
        self._write_body = self._read(source.body)
        for graph, outputs in self._outputs.items():
            outputs[:] = (x for x in outputs if x not in self._fixed or x in self._read_as_stored)
            graph.roots = list(map(graph.add, outputs))

    @classmethod
    def computing(cls, name: str, parameters: list[relax.Var], results: list[Node]) -> "Function":
        """A function that returns a tuple of nodes, which other graphs built."""
        placeholders = relax.Tuple([relax.Var("placeholder", node.expr.ty) for node in results])
        builder = relax.BlockBuilder()
        with builder.function(name, parameters):
            with builder.dataflow():
                output = builder.emit_output(placeholders)
            builder.emit_func_output(output)
        function = cls(builder.get()[name])
        for graph in function.graphs if results else ():  # TVM binds no empty tuple.
            graph.adopt(results)
            graph.roots = [graph.call(relax.Tuple, results)]
        return function

    def to_relax(self) -> relax.Function:
        old = self.source
        new = relax.Function(
            self.parameters, self._write_body(), old.ret_ty, old.is_pure, old.attrs
        )
        return relax.BlockBuilder().normalize(new)

    def _read(self, expr: relax.Expr) -> Callable[[], relax.Expr]:
        if isinstance(expr, relax.Function) and not self._skip(expr):
            body = self._read(expr.body)
            return lambda: relax.Function(
                expr.params, body(), expr.ret_ty, expr.is_pure, expr.attrs
            )
        if isinstance(expr, relax.If):
            self._read_as_stored.update(relax.analysis.free_vars(expr.cond))
            if_true, if_false = self._read(expr.true_branch), self._read(expr.false_branch)
            return lambda: relax.If(expr.cond, if_true(), if_false())
        if not isinstance(expr, relax.SeqExpr):
            return lambda: expr
        self._read_as_stored.update(relax.analysis.free_vars(expr.body))
        values = (binding.value for block in expr.blocks for binding in block.bindings)
        reads = _count_reads([expr.body, *values])
        blocks = [(type(block), list(self._read_block(block, reads))) for block in expr.blocks]
        return lambda: relax.SeqExpr(
            [kind([b for write in writers for b in write()]) for kind, writers in blocks], expr.body
        )

    def _read_block(self, block: relax.BindingBlock, reads: Counter) -> Iterator[_Writer]:
        # Each item of a long tuple would otherwise read the types of all the others.
        is_known = functools.cache(lambda value: relax_ir.is_known(value.ty))

        def is_open(binding: relax.Binding) -> bool:
            is_wanted = self._only is None or self._only(binding.value)
            return is_wanted and _is_plain(binding, is_known)

        new_var = relax.DataflowVar if isinstance(block, relax.DataflowBlock) else relax.Var
        kinds = itertools.groupby(block.bindings, lambda b: (is_open(b), b.var in self._written))
        for (is_region, is_written), group in kinds:
            if not is_region:
                yield from map(self._read_opaque, group)
                continue
            for region in [[b] for b in group] if self._only or is_written else [list(group)]:
                yield self._read_region(region, reads, new_var)

    def _read_opaque(self, binding: relax.Binding) -> _Writer:
        self.opaque.append(binding.value)
        is_nested = isinstance(binding.value, relax.Function | relax.If)
        if not isinstance(binding.value, relax.If) or not isinstance(binding, relax.VarBinding):
            self._read_as_stored.update(relax.analysis.free_vars(binding.value))
        if not (is_nested and isinstance(binding, relax.VarBinding)):
            return lambda: [binding]
        value = self._read(binding.value)
        return lambda: [relax.VarBinding(binding.var, value())]

    def _read_region(
        self, bindings: list[relax.VarBinding], reads: Counter, new_var: type[relax.Var]
    ) -> _Writer:
        is_mutable = bindings[0].var in self._written
        graph = Graph(None if self._only else self.source, is_mutable, self._written)
        inner_reads = _count_reads([binding.value for binding in bindings])
        if is_mutable:
            self._read_as_stored.update(inner_reads)
        else:
            self._compute_again(graph, inner_reads)
        for binding in bindings:
            graph.bind(binding.var, node := graph.add(binding.value, binding.var.name))
            if node.is_fixed and not self._only:
                self._fixed[binding.var] = binding.value
        outputs = self._outputs[graph] = [
            b.var for b in bindings if reads[b.var] > inner_reads[b.var]
        ]
        self.graphs.append(graph)
        views = {var for var in outputs if _is_view_of_leaf(graph.add(var))}

        def write() -> Iterator[relax.VarBinding]:
            # A rewrite may turn `x + 0` into `x`, which a later call may then write.
            roots = [
                graph.call(relax.op.maximum, root, root)
                if self._written and _is_view_of_leaf(root) and not (var in views or root.is_fixed)
                else root
                for root, var in zip(graph.roots, outputs, strict=True)
            ]
            return write_bindings(post_order(roots), roots, outputs, new_var)

        return write

    def _compute_again(self, graph: Graph, reads: Iterable[relax.Expr]) -> None:
        """Each graph has its own copy of the work on weights that it reads, and so sees weights."""
        fixed = functools.partial(filter, self._fixed.__contains__)
        needed = reachable(fixed(reads), lambda var: fixed(relax_ir.operands(self._fixed[var])))
        for var in filter(needed.__contains__, self._fixed if needed else ()):
            graph.bind(var, graph.add(self._fixed[var], var.name))


def _is_view_of_leaf(node: Node) -> bool:
    return node.is_tensor and under(node, *relax_ir.RESHAPES, "item").op == "leaf"


def write_bindings(
    nodes: Iterable[Node],
    roots: Sequence[Node],
    outputs: Sequence[relax.Var],
    new_var: type[relax.Var] = relax.Var,
) -> Iterator[relax.VarBinding]:
    """Each root gets its variable of `outputs`, so nothing that reads those has to change."""
    names = dict(zip(roots, outputs, strict=True))
    values: dict[Node, relax.Expr] = {}
    for node in nodes:
        if node.op in ("const", "leaf"):
            values[node] = node.expr
            continue
        operands = [values.get(arg, arg.handle) for arg in node.args]
        values[node] = node.with_operands(operands, same_type=True)
        if node.op != "tuple":
            var = names[node] if node in names else new_var(node.name, node.expr.ty)
            yield relax.VarBinding(var, values[node])
            values[node] = var
    for var, root in zip(outputs, roots, strict=True):
        if not values[root].same_as(var):
            yield relax.VarBinding(var, values[root])


def map_functions(
    mod: tvm.IRModule, change: Callable[[relax.Function], relax.Function]
) -> tvm.IRModule:
    """A new module, with `change` applied to each Relax function."""
    result = mod.clone()
    for name, function in relax_ir.functions(mod):
        result[name] = change(function)
    return result


def map_regions(
    source: relax.Function,
    change: Callable[[Graph], None],
    *,
    skip: Callable[[relax.Function], bool] = is_offloaded,
    only: Callable[[relax.Expr], bool] | None = None,
) -> relax.Function:
    """A new function, with `change` applied to each graph."""
    if skip(source):
        return source
    function = Function(source, skip, only)
    for graph in function.graphs:
        change(graph)
    return function.to_relax()


def _count_reads(values: list[relax.Expr]) -> Counter:
    return Counter(var for value in values for var in relax.analysis.free_vars(value))


def _is_plain(binding: relax.Binding, is_known: Callable[[relax.Expr], bool]) -> bool:
    value = binding.value
    if not isinstance(binding, relax.VarBinding) or not relax_ir.is_known(value.ty):
        return False
    if isinstance(value, relax.Call):
        return _is_pure(value.op) and all(map(_is_operand, value.args))
    if isinstance(value, relax.TupleGetItem):
        return is_known(value.tuple_value)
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
    return is_literal or tvm.ir.is_prim_expr(expr) or relax_ir.is_readable(expr.ty)

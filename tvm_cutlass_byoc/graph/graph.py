"""A run of pure Relax ops as a graph of shared nodes, rewritten by rules in linear time."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm_ffi import StructuralKey

from ..workloads import Declined
from . import relax_ir, sizes
from .node import Node

Rewriter = Callable[["Graph", Node], Node | None]
Users = Mapping[Node, Sequence[Node]]
# The user of every root: whatever reads the graph's results.
OUTPUT = Node("output", (), relax.Tuple([]))


@dataclass(frozen=True)
class Rule:
    """Gives a node of the same type and value as one of `ops`, or None."""

    ops: tuple[str, ...]
    rewrite: Rewriter


def rule(*ops: str) -> Callable[[Rewriter], Rule]:
    return lambda rewrite: Rule(ops, rewrite)


class Graph:
    """Builds nodes, and holds the ones that are needed: `roots` and all that they read.

    A rule never edits a node, so a value with a second user stays right whatever is fused round
    it. Each node that is built goes through the rules in force, so a rule may build a clumsy
    graph and leave the tidying to the others.
    """

    def __init__(
        self,
        function: relax.Function | None = None,
        is_mutable: bool = False,
        written: Set[relax.Expr] = frozenset(),
    ) -> None:
        """`function` says which variables are weights, and bounds the dynamic dimensions.

        If other code may write to the graph's tensors, two equal values must stay two tensors.
        """
        self.roots: list[Node] = []
        self.is_mutable = is_mutable
        self.lows, self.highs = relax_ir.bounds(function) if function is not None else ({}, {})
        # Why each fusion was not made, by its name and its node.
        self.declined: dict[tuple[str, Node], str] = {}
        weights = () if function is None else relax_ir.fixed_weights(function)
        self._weights = {var for var in weights if var not in written}
        # A CPU computes what is fixed in such a function, and may lack the functions that it calls.
        self._is_bound = function is not None and relax_ir.BOUND in function.attrs
        self._builder = relax.BlockBuilder()
        self._nodes: dict[Hashable, Node] = {}
        self._by_handle: dict[relax.Expr, Node] = {}
        self._rules: dict[str, list[Rewriter]] = {}
        self._rewritten: dict[Node, Node] = {}
        self._users: Counter[Node] = Counter()

    # Walking and rewriting

    def nodes(self) -> list[Node]:
        """Every needed node, after its operands."""
        return post_order(self.roots)

    def users(self) -> dict[Node, list[Node]]:
        """The nodes that read each node now."""
        users: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes():
            for arg in dict.fromkeys(node.args):
                users[arg].append(node)
        for root in dict.fromkeys(self.roots):
            users[root].append(OUTPUT)
        return users

    def is_shared(self, node: Node) -> bool:
        """Whether fusing `node` into one user would compute it twice. A matter of speed only."""
        return self._users[node] > 1

    def apply(
        self, rules: Iterable[Rule], rebuild: Callable[[Node, list[Node]], Node] | None = None
    ) -> None:
        """Build every node again, operands first, under `rules`."""
        old_users, self._users = self.users(), Counter()
        new: dict[Node, Node] = {}
        with self.under_rules(rules):
            for node in self.nodes():
                args = [new[arg] for arg in node.args]
                new[node] = (rebuild or self.rebuild)(node, args)
                # A node that gives way to its own operand is no longer a user of it.
                self._users[new[node]] += len(old_users[node]) - (new[node] in args)
        self.roots = [new[root] for root in self.roots]

    @contextmanager
    def under_rules(self, rules: Iterable[Rule]) -> Iterator[None]:
        """Each node that is built within this goes through `rules`."""
        self._rules, self._rewritten = defaultdict(list), {}
        for each in rules:
            for op in each.ops:
                self._rules[op].append(each.rewrite)
        yield
        self._rules = {}

    def substitute(self, replacements: Mapping[Node, Node]) -> None:
        """Put nodes in the place of others. A replacement may read nodes that are replaced too."""
        new: dict[Node, Node] = {}
        for node in post_order(self.roots, replacements):
            if node in replacements:
                new[node] = new[replacements[node]]
            else:
                new[node] = self.rebuild(node, [new[arg] for arg in node.args])
        self.roots = [new[root] for root in self.roots]

    def decline(self, fusion: str, node: Node, reason: str) -> None:
        """Record, for `explain`, why a fusion is not made."""
        self.declined[fusion, node] = f"{node.describe()}: {reason}"

    @contextmanager
    def attempt(self, fusion: str, node: Node) -> Iterator[None]:
        """Declined ends this block, and is recorded as the reason why the fusion is not made."""
        try:
            yield
        except Declined as declined:
            self.decline(fusion, node, str(declined))

    def upper_bound(self, extent: sizes.Extent) -> int | None:
        """The upper bound of a size that is static, or a product of dynamic dimensions."""
        bound, factors = sizes.parts(extent)
        for factor in factors:
            if (high := self.highs.get(getattr(factor.key, "name", ""))) is None:
                return None
            bound *= high
        return bound

    def lower_bound(self, extent: sizes.Extent) -> int:
        bound, factors = sizes.parts(extent)
        return bound * math.prod(self.lows.get(getattr(f.key, "name", ""), 0) for f in factors)

    # Building

    def add(self, expr: relax.Expr, name: str = "lv") -> Node:
        """The node of an expression whose operands are handles of nodes, or come from outside."""
        if expr in self._by_handle:
            return self._by_handle[expr]
        if isinstance(expr, relax.Tuple):
            return self._intern("tuple", tuple(map(self.add, expr.fields)), expr, name)
        if isinstance(expr, relax.TupleGetItem):
            return self._intern("item", (self.add(expr.tuple_value),), expr, name)
        if isinstance(expr, relax.Call) and not tvm.ir.is_prim_expr(expr):
            args = tuple(map(self.add, expr.args))
            if not isinstance(expr.op, tvm.ir.Op):
                return self._intern("call", (self.add(expr.op), *args), expr, name)
            op = expr.op.name.removeprefix("relax.")
            if op == "concat" and args[0].op != "tuple":
                # Passes read a concat's pieces as its tuple's operands, which a split's are not.
                args = (self.call(relax.Tuple, self.fields(args[0])),)
            return self._intern(op, args, expr, name)
        op = "const" if relax_ir.is_tensor_constant(expr) else "leaf"
        return self._intern(op, (), expr, name)

    def add_weight(self, var: relax.Var) -> Node:
        self._weights.add(var)
        return self.add(var)

    def bind(self, var: relax.Var, node: Node) -> None:
        """Let `var` stand for `node` in the expressions that are added from now on."""
        self._by_handle[var] = node

    def call(self, op: Callable[..., relax.Expr], *args: Any, **attrs: Any) -> Node:
        """The node of `op(*args, **attrs)`, where `op` is from `relax.op`."""
        return self.add(op(*map(_operand, args), **attrs))

    def own_op(self, op: str, args: Sequence[Node], attrs: Hashable, ty: relax.Type) -> Node:
        """The node of an op that Relax lacks. A rule must lower it before TVM sees it."""
        callee = relax.ExternFunc(f"cutlass.{getattr(attrs, 'label', op)}")
        expr = relax.Call(callee, [arg.handle for arg in args], ty_args=[ty], ret_ty=ty)
        return self._intern(op, tuple(args), expr, op, attrs)

    def item(self, node: Node, index: int) -> Node:
        return self.call(relax.TupleGetItem, node, index)

    def fields(self, node: Node) -> list[Node]:
        """The values that a tuple holds. A tensor holds itself."""
        if node.is_tensor:
            return [node]
        if node.op == "tuple":
            return list(node.args)
        return [self.item(node, index) for index in range(len(node.expr.ty.fields))]

    def adopt(self, nodes: Sequence[Node]) -> None:
        """Let this graph build on nodes of others."""
        self._by_handle |= {each.handle: each for each in post_order(nodes)}

    def inline(self, function: relax.Function, arguments: Sequence[Node]) -> Node:
        """The result of a function with no branch, through the inner functions that it calls."""
        function = relax_ir.in_callers_symbols(function, [each.expr for each in arguments])
        for parameter, argument in zip(function.params, arguments, strict=True):
            self.bind(parameter, argument)
        inner = {}
        for binding in (binding for block in function.body.blocks for binding in block.bindings):
            value = binding.value
            if isinstance(value, relax.Function):
                inner[binding.var] = value
            elif isinstance(value, relax.Call) and value.op in inner:
                self.bind(binding.var, self.inline(inner[value.op], [*map(self.add, value.args)]))
            else:
                self.bind(binding.var, self.add(value))
        return self.add(function.body.body)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        """`node`'s op on other operands."""
        if tuple(args) == node.args:
            return self._rewrite(node)
        same_type = all(map(_same_type, args, node.args))
        expr = node.with_operands([arg.handle for arg in args], same_type=same_type)
        return self._intern(node.op, tuple(args), expr, node.name, node.own_attrs)

    def const(self, value: Any, dtype: str) -> Node:
        return self.add(relax.const(np.asarray(value), dtype))

    def full(self, value: Any, shape: sizes.Extents, dtype: str) -> Node:
        return self.broadcast(self.const(value, dtype), shape)

    def arange(self, count: sizes.Extent, dtype: str) -> Node:
        return self.call(relax.op.arange, 0, sizes.to_expr(count), 1, dtype)

    def extent(self, extent: sizes.Extent, dtype: str) -> Node:
        """A size as a scalar tensor. Relax has none on the device, but arange(n, n + 1) is one."""
        if isinstance(extent, int):
            return self.const(extent, dtype)
        value = sizes.to_expr(extent)
        return self.reshape(self.call(relax.op.arange, value, value + 1, 1, dtype), ())

    def cast(self, x: Node, dtype: str) -> Node:
        return x if x.dtype == dtype else self.call(relax.op.astype, x, dtype)

    def times(self, x: Node, factor: float) -> Node:
        return self.call(relax.op.multiply, x, self.const(factor, x.dtype))

    def combine(self, op: Callable[..., relax.Expr], nodes: Iterable[Node]) -> Node:
        """`op(op(a, b), c)` and so on."""
        return functools.reduce(functools.partial(self.call, op), nodes)

    def reshape(self, x: Node, shape: sizes.Extents) -> Node:
        return x if x.shape == shape else self.call(relax.op.reshape, x, _shape_expr(shape))

    def broadcast(self, x: Node, shape: sizes.Extents) -> Node:
        return x if x.shape == shape else self.call(relax.op.broadcast_to, x, _shape_expr(shape))

    def permute(self, x: Node, axes: Sequence[int]) -> Node:
        if list(axes) == list(range(x.rank)):
            return x
        return self.call(relax.op.permute_dims, x, list(axes))

    def slice(self, x: Node, axis: int, begin: int, end: sizes.Extent) -> Node:
        """`x[begin:end]` along one axis, which must be within bounds."""
        if begin == 0 and end == x.shape[axis]:
            return x
        bounds = [axis], [begin], [sizes.to_expr(end)]
        return self.call(relax.op.strided_slice, x, *bounds, assume_inbound=True)

    def take_rows(self, x: Node, rows: Node) -> Node:
        return self.call(relax.op.take, x, rows, axis=0, mode="clip")

    def take_columns(self, x: Node, columns: np.ndarray) -> Node:
        return self.call(relax.op.take, x, self.const(columns, "int64"), x.rank - 1, mode="clip")

    def _intern(
        self, op: str, args: tuple[Node, ...], expr: relax.Expr, name: str, attrs: Hashable = None
    ) -> Node:
        is_distinct = self.is_mutable and op not in ("const", "leaf")
        key = (op, args, object() if is_distinct else _identity(op, expr), attrs)
        if (node := self._nodes.get(key)) is None:
            if expr.ty.is_missing():
                expr = self._builder.normalize(expr)
            node = Node(op, args, expr, name, self._is_fixed(op, args, expr), attrs)
            self._nodes[key] = self._by_handle[node.handle] = node
        return self._rewrite(node)

    def _is_fixed(self, op: str, args: tuple[Node, ...], expr: relax.Expr) -> bool:
        if self.is_mutable or op == "call" or (self._is_bound and op.startswith("call_")):
            return False
        if op != "leaf":
            return all(arg.is_fixed for arg in args)
        is_data = expr not in self._weights and bool(relax.analysis.all_vars(expr))
        return not is_data and not relax.analysis.free_symbolic_vars(expr)

    def _rewrite(self, node: Node) -> Node:
        if node.op not in self._rules:
            return node
        if node not in self._rewritten:
            self._rewritten[node] = node  # A rule may arrive back at the node that it was given.
            for rewrite in self._rules[node.op]:
                result = rewrite(self, node)
                if result is not None and result is not node:
                    assert _same_type(result, node), f"{rewrite.__name__}: {node} became {result}"
                    self._rewritten[node] = result
                    break
        return self._rewritten[node]


def post_order(roots: Sequence[Node], replacements: Mapping[Node, Node] = {}) -> list[Node]:
    """All that the roots read, each after its operands or its replacement. Graphs are deep."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            reads = [replacements[node]] if node in replacements else reversed(node.args)
            stack.extend((each, False) for each in reads)
    return order


def _identity(op: str, expr: relax.Expr) -> Hashable:
    """What tells two nodes apart besides their op and operands."""
    if op == "tuple":
        return None
    if op == "item":
        return expr.index
    if op == "const":
        # Weights go by address: reading them all would cost more than the rest of the work.
        is_scalar = expr.ty.ndim == 0
        return (str(expr.ty.dtype), expr.value.numpy().tobytes()) if is_scalar else hash(expr)
    if op == "leaf":
        is_named = isinstance(expr, relax.Var | relax.GlobalVar)
        return hash(expr) if is_named else StructuralKey(expr)
    return StructuralKey([expr.attrs, expr.ty_args])


def _same_type(a: Node, b: Node) -> bool:
    if a.is_tensor:
        return (a.dtype, a.shape) == (b.dtype, b.shape)
    if a.op == b.op == "tuple":
        return len(a.args) == len(b.args) and all(map(_same_type, a.args, b.args))
    return a is b or StructuralKey(a.expr.ty) == StructuralKey(b.expr.ty)


def _operand(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_operand, value))
    return value.handle if isinstance(value, Node) else value


def _shape_expr(shape: sizes.Extents) -> relax.ShapeExpr:
    return relax.ShapeExpr(list(map(sizes.to_expr, shape)))

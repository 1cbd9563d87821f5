"""A run of pure Relax ops as a graph of shared nodes, rewritten by rules in linear time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm_ffi import StructuralKey

from tvm_cutlass_byoc.rewrites.ir import sizes
from tvm_cutlass_byoc.rewrites.ir.node import Node

Rewriter = Callable[["Graph", Node], Node | None]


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

    def __init__(self) -> None:
        self.roots: list[Node] = []
        self._builder = relax.BlockBuilder()
        self._nodes: dict[Hashable, Node] = {}
        self._by_handle: dict[relax.Expr, Node] = {}
        self._rules: dict[str, list[Rewriter]] = {}
        self._rewritten: dict[Node, Node] = {}
        self._users: Counter[Node] = Counter()

    # Walking and rewriting

    def nodes(self) -> list[Node]:
        """Every needed node, after its operands."""
        order: list[Node] = []
        seen: set[Node] = set()
        stack = [(root, False) for root in reversed(self.roots)]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                order.append(node)
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                stack.extend((arg, False) for arg in reversed(node.args))
        return order

    def count_users(self) -> Counter[Node]:
        users = Counter(arg for node in self.nodes() for arg in set(node.args))
        users.update(set(self.roots))
        return users

    def is_shared(self, node: Node) -> bool:
        """Whether fusing `node` into one user would compute it twice. A matter of speed only."""
        return self._users[node] > 1

    def apply(
        self, rules: Iterable[Rule], rebuild: Callable[[Node, list[Node]], Node] | None = None
    ) -> None:
        """Build every node again, operands first, under `rules`."""
        self._rules = defaultdict(list)
        for each in rules:
            for op in each.ops:
                self._rules[op].append(each.rewrite)
        old_users, self._users, self._rewritten = self.count_users(), Counter(), {}
        new: dict[Node, Node] = {}
        for node in self.nodes():
            args = [new[arg] for arg in node.args]
            new[node] = (rebuild or self.rebuild)(node, args)
            # A node that gives way to its own operand is no longer a user of it.
            self._users[new[node]] += old_users[node] - (new[node] in args)
        self.roots = [new[root] for root in self.roots]
        self._rules = {}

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
            if isinstance(expr.op, tvm.ir.Op):
                return self._intern(expr.op.name.removeprefix("relax."), args, expr, name)
            return self._intern("call", (self.add(expr.op), *args), expr, name)
        is_const = isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType)
        return self._intern("const" if is_const else "leaf", (), expr, name)

    def bind(self, var: relax.Var, node: Node) -> None:
        """Let `var` stand for `node` in the expressions that are added from now on."""
        self._by_handle[var] = node

    def call(self, op: Callable[..., relax.Expr], *args: Any, **attrs: Any) -> Node:
        """The node of `op(*args, **attrs)`, where `op` is from `relax.op`."""
        return self.add(op(*map(_operand, args), **attrs))

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        """`node`'s op on other operands."""
        if tuple(args) == node.args:
            return self._rewrite(node)
        same_type = all(map(_same_type, args, node.args))
        expr = node.with_operands([arg.handle for arg in args], same_type=same_type)
        return self._intern(node.op, tuple(args), expr, node.name)

    def const(self, value: Any, dtype: str) -> Node:
        return self.add(relax.const(np.asarray(value), dtype))

    def full(self, value: Any, shape: sizes.Shape, dtype: str) -> Node:
        return self.broadcast(self.const(value, dtype), shape)

    def cast(self, x: Node, dtype: str) -> Node:
        return x if x.dtype == dtype else self.call(relax.op.astype, x, dtype)

    def reshape(self, x: Node, shape: sizes.Shape) -> Node:
        return x if x.shape == shape else self.call(relax.op.reshape, x, _shape_expr(shape))

    def broadcast(self, x: Node, shape: sizes.Shape) -> Node:
        return x if x.shape == shape else self.call(relax.op.broadcast_to, x, _shape_expr(shape))

    def permute(self, x: Node, axes: Sequence[int]) -> Node:
        if list(axes) == list(range(x.rank)):
            return x
        return self.call(relax.op.permute_dims, x, list(axes))

    def slice(self, x: Node, axis: int, begin: int, end: sizes.Size) -> Node:
        """`x[begin:end]` along one axis, which must be within bounds."""
        if begin == 0 and end == x.shape[axis]:
            return x
        bounds = [axis], [begin], [sizes.to_expr(end)]
        return self.call(relax.op.strided_slice, x, *bounds, assume_inbound=True)

    def _intern(self, op: str, args: tuple[Node, ...], expr: relax.Expr, name: str) -> Node:
        key = (op, args, _identity(op, expr))
        if key not in self._nodes:
            if expr.ty.is_missing():
                expr = self._builder.normalize(expr)
            node = self._nodes[key] = Node(op, args, expr, name)
            self._by_handle[node.handle] = node
        return self._rewrite(self._nodes[key])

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


def _shape_expr(shape: sizes.Shape) -> relax.ShapeExpr:
    return relax.ShapeExpr(list(map(sizes.to_expr, shape)))

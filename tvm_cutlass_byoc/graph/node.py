"""One value of a graph."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tvm import relax
from tvm.ir import prim

from ..workloads.dtypes import HALVES
from . import relax_ir, sizes

FLOATS = (*HALVES, "float32", "float64")


@dataclass(eq=False, repr=False)
class Node:
    """An op and its operands. Nodes never change, and equal ones are one object.

    `op` is a Relax op's name without `relax.`, or one of `const`, `leaf` (a value from outside,
    a shape or a number), `tuple`, `item` and `call` (of a function, which is its first operand).
    The stages add ops that Relax lacks, such as `moments` and `kernel`.
    """

    op: str
    args: tuple[Node, ...]
    expr: relax.Expr  # Gives the attributes and the type. Its own operands are not used.
    name: str = "lv"
    is_fixed: bool = False  # It depends on weights and constants alone.
    own_attrs: Hashable = None  # The attributes of an op that Relax lacks.

    @property
    def attrs(self) -> Any:
        return self.expr.attrs if self.own_attrs is None else self.own_attrs

    @cached_property
    def is_tensor(self) -> bool:
        return isinstance(self.expr.ty, relax.TensorType)

    @cached_property
    def shape(self) -> sizes.Extents:
        return tuple(map(sizes.from_expr, self.expr.ty.shape.values)) if self.is_tensor else ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def dtype(self) -> str:
        return str(self.expr.ty.dtype) if self.is_tensor else ""

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def is_scalar(self) -> bool:
        return self.op == "const" and all(size == 1 for size in self.shape)

    @property
    def array(self) -> np.ndarray:
        """A copy of a constant's value."""
        return self.expr.value.numpy()

    @cached_property
    def number(self) -> Any:
        """The one value that fills a constant, or None."""
        if self.op == "broadcast_to":
            return self.args[0].number
        if self.is_scalar:
            return float(self.array.ravel()[0]) if self.is_float else self.array.item()
        return self.expr.value if isinstance(self.expr, prim.IntImm | prim.FloatImm) else None

    @cached_property
    def handle(self) -> relax.Expr:
        """What stands for this node as the operand of a Relax call."""
        if self.op in ("const", "leaf"):
            return self.expr
        if self.op == "tuple":
            return relax.Tuple([arg.handle for arg in self.args])
        return relax.Var(self.name, self.expr.ty)

    def with_operands(self, operands: list[relax.Expr], *, same_type: bool) -> relax.Expr:
        """This node's expression on other operands."""
        if self.op == "tuple":
            return relax.Tuple(operands)
        if self.op == "item":
            return relax.TupleGetItem(operands[0], self.expr.index)
        callee, *operands = operands if self.op == "call" else (self.expr.op, *operands)
        known_type = self.expr.ty if same_type else None
        return relax.Call(callee, operands, self.expr.attrs, self.expr.ty_args, ret_ty=known_type)

    def describe(self) -> str:
        """For people."""
        if self.op == "kernel":
            return self.attrs.describe()
        return relax_ir.describe(self.op, (arg.expr for arg in self.args if arg.is_tensor))

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(arg.op for arg in self.args)}): {self.expr.ty}"

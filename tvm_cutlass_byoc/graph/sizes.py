"""Dimensions that compare, hash, multiply and divide like integers, whether static or symbolic."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Iterable

import tvm
from tvm.ir import prim
from tvm_ffi import StructuralKey

from ..workloads.sizes import Monomial


class Symbolic(Monomial[StructuralKey]):
    """An integer times some symbolic factors, in any order: `b * s * 2` equals `2 * s * b`."""

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Symbolic)
            and self.coefficient == other.coefficient
            and Counter(self.symbols) == Counter(other.symbols)
        )

    def __hash__(self) -> int:
        return hash((self.coefficient, frozenset(self.symbols)))

    def __mul__(self, other: Extent) -> Extent:
        return _plain(self.times(Symbolic(*parts(other))))

    __rmul__ = __mul__


Extent = int | Symbolic
Extents = tuple[Extent, ...]


def from_expr(expr: tvm.ir.Expr) -> Extent:
    if isinstance(expr, prim.IntImm):
        return expr.value
    if isinstance(expr, prim.Mul):
        return from_expr(expr.a) * from_expr(expr.b)
    if isinstance(expr, prim.FloorDiv):
        exact = quotient(from_expr(expr.a), from_expr(expr.b))
        if exact is not None:
            return exact
    return Symbolic(1, (StructuralKey(expr),))


def to_expr(size: Extent) -> tvm.ir.Expr:
    if not isinstance(size, Symbolic):
        return prim.IntImm("int64", size)
    return functools.reduce(operator.mul, (each.key for each in size.symbols)) * size.coefficient


def product(sizes: Iterable[Extent]) -> Extent:
    return functools.reduce(operator.mul, sizes, 1)


def quotient(size: Extent, divisor: Extent) -> Extent | None:
    """`size / divisor`, or None unless it is known to be whole."""
    exact = Symbolic(*parts(size)).divided_by(Symbolic(*parts(divisor)))
    return exact and _plain(exact)


def pad(shape: Extents, rank: int) -> Extents:
    """`shape` with leading ones, as broadcasting reads it."""
    return (1,) * (rank - len(shape)) + shape


def squeezed(shape: Extents) -> Extents:
    return tuple(size for size in shape if size != 1)


def broadcast(*shapes: Extents) -> Extents:
    """The shape of an elementwise op on operands of these shapes."""
    rank = max(map(len, shapes))
    columns = zip(*(pad(shape, rank) for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def parts(size: Extent) -> tuple[int, tuple[StructuralKey, ...]]:
    """The integer and the symbolic factors of a size."""
    return (size.coefficient, size.symbols) if isinstance(size, Symbolic) else (size, ())


def _plain(size: Symbolic) -> Extent:
    return size if size.symbols else size.coefficient

"""Sizes: integers, or SymPy expressions over the dynamic dimensions of the inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy

from .ranges import SizeSymbol, counterexamples, restrict, symbols_of, tabulate

Dim: TypeAlias = Any  # int | sympy.Expr
Shape: TypeAlias = tuple[Dim, ...]


class SameSize(Exception):
    """The graph shows that input dimensions are tied. Tracing starts again, knowing that."""

    def __init__(self, replacements: dict[SizeSymbol, Dim]) -> None:
        self.replacements = replacements


def plain(dim: Dim) -> Dim:
    """One spelling for a size, so that `==` compares sizes: an int, or an expanded expression."""
    if not isinstance(dim, sympy.Basic):
        return int(dim)
    if dim.is_Integer or dim in (sympy.true, sympy.false):
        return int(dim) if dim.is_Integer else int(bool(dim))
    if dim.has(sympy.Add) and (expanded := sympy.expand(dim)) != dim:
        return plain(expanded)
    return dim


def simplest(dim: Dim) -> Dim:
    """An int, if `dim` has one value at every size in range."""
    table = None if is_static(dim) else tabulate(dim)
    return int(table.values.flat[0]) if table and table.values.min() == table.values.max() else dim


def is_static(*dims: Dim) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def product(dims: Sequence[Dim]) -> Dim:
    return plain(math.prod(dims))


def at_most(low: Dim, high: Dim) -> bool:
    """Whether `low <= high` is certain."""
    gap = plain(high - low)
    if is_static(gap):
        return gap >= 0
    if gap.is_nonnegative:
        return True
    symbol, *others = gap.free_symbols
    if not others and gap.is_polynomial() and sympy.degree(gap, symbol) == 1:
        return bool(symbol.bounds and all(gap.subs(symbol, n) >= 0 for n in symbol.bounds))
    table = tabulate(gap >= 0)
    return table is not None and bool(table.values.all())


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else plain(sympy.Min(a, b))


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else plain(sympy.Max(a, b))


def require_equal(a: Dim, b: Dim) -> None:
    """Files often leave unsaid that two inputs share a dimension; an op that needs it says so.

    Sizes that are equal only for some inputs restrict the model to those inputs.
    """
    if a == b:
        return
    for symbol, other in ((b, a), (a, b)):
        if isinstance(symbol, SizeSymbol) and (isinstance(other, SizeSymbol) or is_static(other)):
            if is_static(other) and (symbol.bounds or other < 1):
                raise ValueError(f"the model fixes {symbol} at {other}, so it cannot have a range")
            raise SameSize({symbol: other})
    _tie_like_axes(sympy.Tuple(a, b), lambda pair: plain(pair[0]) == plain(pair[1]))
    top, bottom = (a, b) if 0 in (a, b) else sympy.cancel(sympy.sympify(a) / b).as_numer_denom()
    _require(sympy.Eq(top, bottom), f"the sizes {a} and {b} should be equal")


def exact_quotient(total: Dim, part: Dim) -> Dim:
    if part == 0:
        raise ValueError("a size cannot be inferred beside an empty dimension")
    quotient = sympy.sympify(total) / part
    if quotient.has(sympy.Add):
        quotient = sympy.cancel(quotient)
    if not quotient.is_integer:
        _tie_like_axes(quotient, lambda tied: tied.is_integer)
        top, bottom = quotient.as_numer_denom()
        _require(sympy.Eq(top % bottom, 0), f"{total} should be a multiple of {part}")
        return plain(top // bottom)
    return plain(quotient)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for dims in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        first, *others = [dim for dim in dims if dim != 1] or [1]
        for other in others:
            require_equal(first, other)
        result.append(first)
    return tuple(result)


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def describe(sizes: Mapping[SizeSymbol, Any]) -> str:
    return " and ".join(f"{symbol} is {size}" for symbol, size in sizes.items())


def _require(condition: sympy.Basic, problem: str) -> None:
    if restrict(condition):
        return
    if failures := counterexamples(condition):
        problem += f", which fails where {describe({s: x[-1] for s, x in failures.items()})}"
    elif failures is None:
        problem += ", which can be checked only over narrow enough ranges in `shapes`"
    raise ValueError(problem)


def _tie_like_axes(expression: sympy.Basic, holds: Callable[[Any], bool]) -> None:
    """Tie symbols that are the same axis of different inputs, if that makes `holds` true."""
    first_on_axis: dict[int, SizeSymbol] = {}
    replacements = {}
    for symbol in symbols_of(expression):
        first = first_on_axis.setdefault(symbol.axis, symbol)
        if first != symbol:
            replacements[symbol] = first
    if replacements and holds(expression.subs(replacements)):
        raise SameSize(replacements)

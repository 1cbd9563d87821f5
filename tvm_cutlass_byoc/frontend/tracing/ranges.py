"""Dynamic dimensions and the sizes that each may have.

Where SymPy proves nothing, a condition on sizes is decided by trying every one of them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import sympy

_MOST_TRIALS = 2**24

# By class name, since PyTorch has SymPy classes of its own for most of these.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Abs": np.abs,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "LessThan": np.less_equal,
    "StrictLessThan": np.less,
    "GreaterThan": np.greater_equal,
    "StrictGreaterThan": np.greater,
    "ToFloat": np.float64,
    "RoundToInt": np.rint,
    "CeilToInt": np.ceil,
    "FloorToInt": np.floor,
    "TruncToInt": np.trunc,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), np.power),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.true_divide),
}


class SizeSymbol(sympy.Dummy):
    """A dynamic dimension, at least 1."""

    axis: int
    bounds: tuple[int, int] | None
    allowed: np.ndarray | None  # In rising order, once `restrict` has left some sizes out.

    @classmethod
    def create(cls, name: str, axis: int, bounds: tuple[int, int] | None) -> SizeSymbol:
        symbol = cls(name, integer=True, positive=True)
        symbol.axis, symbol.bounds, symbol.allowed = axis, bounds, None
        return symbol

    def sizes(self) -> np.ndarray:
        assert self.bounds
        low, high = self.bounds
        if self.allowed is None:
            return np.arange(low, high + 1)
        return self.allowed[(low <= self.allowed) & (self.allowed <= high)]

    def nearest(self, size: int) -> int:
        assert self.bounds
        if self.allowed is None:
            return min(max(size, self.bounds[0]), self.bounds[1])
        return int(self.sizes()[np.abs(self.sizes() - size).argmin()])

    def _sympystr(self, printer: Any) -> str:
        return self.name


def symbols_of(expression: sympy.Basic) -> list[SizeSymbol]:
    return sorted(expression.free_symbols, key=lambda symbol: symbol.dummy_index)


def terms_of(expression: sympy.Basic) -> Iterator[sympy.Basic]:
    """What `expression` reads of its symbols: their quotients by a stride, or else themselves."""
    is_quotient = type(expression).__name__ in ("floor", "FloorDiv")
    if expression.is_Symbol or (is_quotient and len(expression.free_symbols) == 1):
        yield expression
    else:
        for each in expression.args:
            yield from terms_of(each)


class Table(NamedTuple):
    """An expression at every size. Sizes that a stride makes equal are one case."""

    values: np.ndarray  # It has an axis for each symbol, with a place for each of its cases.
    cases: dict[SizeSymbol, np.ndarray]  # The case of each of a symbol's sizes.
    largest: dict[SizeSymbol, np.ndarray]  # The largest size in each case.


def tabulate(expression: sympy.Basic) -> Table | None:
    """None if a symbol has no range, the cases are too many, or a function is unknown."""
    cases, largest = {}, {}
    try:
        with np.errstate(all="ignore"):
            for symbol in symbols_of(expression):
                if not symbol.bounds or symbol.bounds[1] - symbol.bounds[0] >= _MOST_TRIALS:
                    return None
                sizes = symbol.sizes()
                terms = {term for term in terms_of(expression) if term.has(symbol)}
                values = np.array([evaluate(term, {symbol: sizes}) for term in terms])
                is_last = np.append((values[:, 1:] != values[:, :-1]).any(0), True)
                cases[symbol], largest[symbol] = is_last.cumsum() - is_last, sizes[is_last]
            shape = [sizes.size for sizes in largest.values()]
            if math.prod(shape) > _MOST_TRIALS:
                return None
            grids = dict(zip(largest, np.ix_(*largest.values()), strict=True))
            return Table(np.broadcast_to(evaluate(expression, grids), shape), cases, largest)
    except (KeyError, ValueError):
        return None


def counterexamples(condition: sympy.Basic) -> dict[SizeSymbol, np.ndarray] | None:
    """The size of each symbol in each case where `condition` is false. None if it is not known."""
    if (table := tabulate(condition)) is None:
        return None
    columns = zip(table.largest.items(), np.argwhere(~table.values).T, strict=True)
    return {symbol: sizes[cases] for (symbol, sizes), cases in columns}


def restrict(condition: sympy.Basic) -> bool:
    """Leaves out the sizes at which `condition` is false, and says whether it now always holds.

    A feature pyramid, for one, runs only at heights near a multiple of its stride. A condition that
    ties two dimensions, or cuts the end off a range, changes nothing: the user must hear of it.
    """
    table = tabulate(condition)
    if table is None or not table.values.any():
        return False
    if table.values.all():
        return True
    kept = [np.unique(cases) for cases in np.nonzero(table.values)]
    if not table.values[np.ix_(*kept)].all():
        return False
    pairs = zip(table.cases.items(), kept, strict=True)
    allowed = {symbol: symbol.sizes()[np.isin(cases, good)] for (symbol, cases), good in pairs}
    for symbol, sizes in allowed.items():
        if sizes.size < 2 or symbol.sizes()[-1] - sizes[-1] >= np.diff(sizes).max():
            return False
    for symbol, sizes in allowed.items():
        symbol.bounds, symbol.allowed = (int(sizes[0]), int(sizes[-1])), sizes
    return True


def evaluate(expression: Any, sizes: Mapping[Any, np.ndarray]) -> Any:
    if expression.is_Symbol:
        return sizes[expression]
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
        return bool(expression)
    if isinstance(expression, sympy.floor):
        top, bottom = expression.args[0].as_numer_denom()
        return evaluate(top, sizes) // evaluate(bottom, sizes)
    function = _FUNCTIONS[type(expression).__name__]
    operands = [evaluate(arg, sizes) for arg in expression.args]
    return functools.reduce(function, operands) if operands[1:] else function(*operands)

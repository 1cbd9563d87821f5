"""Sizes and strides that may be dynamic."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    """A coefficient times symbols, which are numbered. Products cover every stride of a tensor."""

    coefficient: int
    symbols: tuple[int, ...] = ()

    def __mul__(self, other: "Size") -> "Size":
        coefficient = self.coefficient * other.coefficient
        return Size(coefficient, tuple(sorted(self.symbols + other.symbols)) if coefficient else ())

    def plus(self, other: "Size") -> "Size | None":
        """The sum, if it is a product."""
        if ZERO in (self, other):
            return other if self == ZERO else self
        if self.symbols != other.symbols:
            return None
        return Size(self.coefficient + other.coefficient, self.symbols)

    def divided_by(self, other: "Size") -> "Size | None":
        """The quotient, if it is exact whatever the symbols are."""
        mine, theirs = Counter(self.symbols), Counter(other.symbols)
        if other == ZERO or self.coefficient % other.coefficient or theirs - mine:
            return None
        return Size(self.coefficient // other.coefficient, tuple((mine - theirs).elements()))

    def at(self, values: Sequence[int]) -> int:
        return self.coefficient * math.prod(values[symbol] for symbol in self.symbols)

    def spell(self, names: Sequence[str]) -> str:
        factors = [names[symbol] for symbol in self.symbols]
        if self.coefficient != 1 or not factors:
            factors.append(str(self.coefficient))
        return "*".join(factors)


ZERO, ONE = Size(0), Size(1)
Shape = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes, start=ONE)  # type: ignore[call-overload]

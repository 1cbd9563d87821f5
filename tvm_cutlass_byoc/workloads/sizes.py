"""Sizes and strides that may be dynamic."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

S = TypeVar("S")


@dataclass(frozen=True)
class Monomial(Generic[S]):
    """A coefficient times symbols. A workload numbers its symbols, and a graph has TVM's."""

    coefficient: int
    symbols: tuple[S, ...] = ()

    def times(self, other: Self, order: Callable[..., list[S]] = list) -> Self:
        coefficient = self.coefficient * other.coefficient
        symbols = order(self.symbols + other.symbols) if coefficient else ()
        return type(self)(coefficient, tuple(symbols))

    def divided_by(self, other: Self) -> Self | None:
        """The quotient, if it is exact whatever the symbols are."""
        mine, theirs = Counter(self.symbols), Counter(other.symbols)
        if not other.coefficient or self.coefficient % other.coefficient or theirs - mine:
            return None
        return type(self)(self.coefficient // other.coefficient, tuple((mine - theirs).elements()))


class Size(Monomial[int]):
    """A size whose symbols are numbered and sorted. Products cover every stride of a tensor."""

    def __mul__(self, other: "Size") -> "Size":
        return self.times(other, sorted)

    def plus(self, other: "Size") -> "Size | None":
        """The sum, if it is a product."""
        if ZERO in (self, other):
            return other if self == ZERO else self
        if self.symbols != other.symbols:
            return None
        return Size(self.coefficient + other.coefficient, self.symbols)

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

"""Recursion over graphs, which are deeper than Python's stack and share their nodes."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Set
from typing import Any, TypeVar

R = TypeVar("R")
# A function that spells each call of itself as `result = yield (arguments)`.
Walk = Generator[tuple[Any, ...], R, R]


def reachable(starts: Iterable[R], neighbours: Callable[[R], Iterable[R]]) -> Set[R]:
    """The starts and all that they lead to, nearest first."""
    found, pending = dict[R, None](), deque(starts)
    while pending:
        if (each := pending.popleft()) not in found:
            found[each] = None
            pending += neighbours(each)
    return found.keys()


def recursive(step: Callable[..., Walk[R]]) -> Callable[..., R]:
    """The function that `step` describes. It runs once for each tuple of arguments."""
    results: dict[tuple[Hashable, ...], R] = {}

    def run(*arguments: Hashable) -> R:
        stack = [] if arguments in results else [(arguments, step(*arguments))]
        result: Any = None
        while stack:
            key, frame = stack[-1]
            try:
                inner = frame.send(result)
            except StopIteration as returned:
                result = results[key] = returned.value
                stack.pop()
                continue
            result = results.get(inner)
            if inner not in results:
                stack.append((inner, step(*inner)))
        return results[arguments]

    return run

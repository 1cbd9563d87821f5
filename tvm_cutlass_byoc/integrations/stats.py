"""Counts the calls that ran compiled, and says why PyTorch ran the others."""

import functools
import inspect
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..checking.comparison import CheckFailed
from ..errors import CutlassError

Place = tuple[str, str]  # The file and the number of a line.


class Declined(Exception):
    """Why PyTorch must run a call."""


@contextmanager
def declining() -> Iterator[None]:
    """An import or a build that fails leaves its call to PyTorch. TVM raises built-in errors."""
    try:
        yield
    except CheckFailed as error:
        raise Declined(str(error)) from error
    except (CutlassError, RuntimeError, ValueError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise Declined(f"it does not compile ({cause})") from error


@dataclass
class CallStats:
    """A model that runs in several pieces counts a call of each."""

    compiled: int = 0
    builds: int = 0  # A build that came from the cache counts too.
    in_pytorch: Counter[str] = field(default_factory=Counter)  # The other calls, by their reason.
    ops_in_pytorch: set[str] = field(default_factory=set)  # The ops between compiled pieces.

    def add(self, other: "CallStats") -> "CallStats":
        self.compiled += other.compiled
        self.builds += other.builds
        self.in_pytorch += other.in_pytorch
        self.ops_in_pytorch |= other.ops_in_pytorch
        return self


# A call's owner is its module, or a weight, since Dynamo gives all modules of a class one graph.
_BY_OWNER = WeakIdKeyDictionary()
_BY_PLACES: dict[frozenset[Place], CallStats] = defaultdict(CallStats)


def stats_for(owner: Any) -> CallStats:
    return _BY_OWNER.get(owner) or _BY_OWNER.setdefault(owner, CallStats())


class Tally:
    """Records the calls of one module or graph. `places` are the lines that it came from."""

    def __init__(self, subject: str, places: Iterable[Place] = ()) -> None:
        self._subject, self._own, self._told = subject, _BY_PLACES[frozenset(places)], set[str]()

    def compiled(self, owner: Any) -> None:
        for stats in self._stats(owner):
            stats.compiled += 1

    def built(self, owner: Any, left: Set[str] = frozenset()) -> None:
        for stats in self._stats(owner):
            stats.add(CallStats(builds=1, ops_in_pytorch=set(left)))
        if left:
            self._warn(f"{', '.join(sorted(left))} in {self._subject}")

    def declined(self, owner: Any, reason: str, warns: bool = True) -> None:
        for stats in self._stats(owner):
            stats.in_pytorch[reason] += 1
        if warns:
            self._warn(f"this call of {self._subject}, as {reason}")

    def _stats(self, owner: Any) -> list[CallStats]:
        return [self._own] if owner is None else [self._own, stats_for(owner)]

    def _warn(self, what: str) -> None:
        if what not in self._told:
            self._told.add(what)
            warnings.warn(f"PyTorch runs {what}.", stacklevel=4)


def stats_of(model: Any) -> CallStats:
    if isinstance(model, torch.nn.Module):
        found = [_BY_OWNER[x] for x in (*model.modules(), *model.parameters()) if x in _BY_OWNER]
    else:
        code = inspect.unwrap(model).__code__
        lines = {(code.co_filename, str(line)) for *_, line in code.co_lines()}
        found = [stats for places, stats in _BY_PLACES.items() if places & lines]
    return functools.reduce(CallStats.add, found, CallStats())

"""How a tree reaches a tensor's elements through the views and lookups that lie between them.

Those commute with elementwise ops, so `take(a * b, i)` is read as `take(a, i) * take(b, i)`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..workloads import Declined, Index, Size, Source, View
from ..workloads.sizes import ONE, ZERO
from ..workloads.views import COLUMN, INNER, OUTER, ROW


class Move(NamedTuple):
    """One op that moves elements: `Access.take`, or a function of a view."""

    change: Callable[..., Any]
    arguments: tuple[Any, ...]


Moves = tuple[Move, ...]  # The first is the nearest to the tensor.


@dataclass(frozen=True)
class Lookup:
    indices: View
    size: Size  # The table's, along the axis that is indexed, as is the stride.
    stride: Size
    wraps: bool


@dataclass(frozen=True)
class Access:
    """An element lies at its place in `view`, plus each lookup's index times its stride."""

    view: View
    lookups: tuple[Lookup, ...] = ()

    @property
    def views(self) -> list[View]:
        """They all have one shape."""
        return [self.view, *(lookup.indices for lookup in self.lookups)]

    def with_views(self, views: Iterable[View]) -> "Access":
        view, *others = views
        pairs = zip(self.lookups, others, strict=True)
        return Access(view, tuple(replace(lookup, indices=new) for lookup, new in pairs))

    def moved(self, moves: Iterable[Move]) -> "Access":
        access = self
        for change, arguments in moves:
            if change is Access.take:
                access = access.take(*arguments)
            else:
                access = access.with_views(change(view, *arguments) for view in access.views)
        return access

    def take(self, axis: int, indices: View, wraps: bool) -> "Access":
        size, stride = self.view.shape[axis], self.view.strides[axis]
        if size == ZERO or any(view.strides[axis] != ZERO for view in self.views[1:]):
            raise Declined("a table is empty, or is indexed twice along one axis")
        before, after = self.view.shape[:axis], self.view.shape[axis + 1 :]
        shape, still = (*before, *indices.shape, *after), (ZERO,) * len(indices.shape)
        taken = self.with_views(
            replace(v, shape=shape, strides=(*v.strides[:axis], *still, *v.strides[axis + 1 :]))
            for v in self.views
        )
        strides = (ZERO,) * len(before) + indices.strides + (ZERO,) * len(after)
        lookup = Lookup(replace(indices, shape=shape, strides=strides), size, stride, wraps)
        return taken if stride == ZERO else Access(taken.view, (*taken.lookups, lookup))

    def as_source(self) -> Source:
        """Each lookup takes over one of the four axes along which the view stands still."""
        if not self.lookups:
            return Source(self.view)
        shape, strides, indices = list(self.view.shape), list(self.view.strides), []
        free = [axis for axis in (ROW, INNER, OUTER) if strides[axis] == ZERO]
        for axis in free:
            shape[axis] = ONE
        for lookup in self.lookups:
            by_column = lookup.indices.strides[COLUMN] != ZERO and strides[COLUMN] == ZERO
            if not (by_column or free):
                raise Declined("a table has too many axes")
            axis = COLUMN if by_column else free.pop(0)
            shape[axis], strides[axis] = lookup.size, lookup.stride
            indices.append(Index(lookup.indices, axis, lookup.wraps))
        table = replace(self.view, shape=tuple(shape), strides=tuple(strides))
        return Source(table, tuple(indices))

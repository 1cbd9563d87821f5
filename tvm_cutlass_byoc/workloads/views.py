"""Strided views, which let a kernel read a reshaped, permuted or sliced tensor in place."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .sizes import ONE, ZERO, Shape, Size, product

# The axes of a kernel's operand, as in kernels/common/call.h.
OUTER, INNER, ROW, COLUMN = range(4)


class Declined(Exception):
    """No kernel can do this. The message says why, and TVM keeps the work."""


@dataclass(frozen=True)
class View:
    """Elements of argument number `buffer`. An axis that broadcasts has stride zero."""

    buffer: int
    dtype: str
    shape: Shape
    strides: Shape
    offset: Size = ZERO

    @classmethod
    def whole(cls, buffer: int, dtype: str, shape: Shape) -> "View":
        strides = (ZERO if n == ONE else product(shape[axis + 1 :]) for axis, n in enumerate(shape))
        return cls(buffer, dtype, shape, tuple(strides))

    @property
    def is_whole(self) -> bool:
        return self == View.whole(self.buffer, self.dtype, self.shape)

    def permute(self, axes: Sequence[int]) -> "View":
        shape, strides = (tuple(of[axis] for axis in axes) for of in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def select(self, axes: Sequence[int | None]) -> "View":
        """A view of the given axes, with a unit axis for each None."""
        last = len(self.shape)
        return self.with_unit_axis(last).permute([last if a is None else a for a in axes])

    def with_unit_axis(self, axis: int) -> "View":
        shape = (*self.shape[:axis], ONE, *self.shape[axis:])
        strides = (*self.strides[:axis], ZERO, *self.strides[axis:])
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> "View":
        added = len(shape) - len(self.shape)
        own_shape = (ONE,) * added + self.shape
        if added < 0 or any(
            own not in (ONE, new) for own, new in zip(own_shape, shape, strict=True)
        ):
            raise Declined("its shapes are not known to broadcast")
        return replace(self, shape=shape, strides=(ZERO,) * added + self.strides)

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> "View":
        offset = self.offset.plus(start * self.strides[axis])
        if offset is None:
            raise Declined("a slice starts at a sum of dynamic sizes")
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, ZERO if length == ONE else strides[axis] * Size(step)
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def reshape(self, shape: Shape) -> "View":
        """Each new axis must lie within one evenly spaced run of the old ones."""
        runs = [(size, strides[0]) for size, strides in _merge_axes([self], len(self.shape))]
        strides = []
        left, stride = ONE, ONE
        for size in reversed(shape):
            if size != ONE and left == ONE and runs:
                left, stride = runs.pop()
            rest = left.divided_by(size)
            if rest is None:
                raise Declined("a reshape of an operand needs a copy")
            strides.append(ZERO if size == ONE else stride)
            left, stride = rest, stride * size
        if runs or left != ONE:
            raise Declined("a reshape of an operand needs a copy")
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def as_rows(self) -> "View":
        """The view as one matrix, with all its leading axes as the rows."""
        return self.reshape((ONE, ONE, product(self.shape[:-1]), self.shape[-1]))

    def is_aligned(self, axis: int, elements: int) -> bool:
        """Whether runs along `axis` are contiguous and start on multiples of `elements`, always."""
        others = [stride for other, stride in enumerate(self.strides) if other != axis]
        contiguous = self.strides[axis] == ONE or self.shape[axis] == ONE
        return contiguous and all(s.coefficient % elements == 0 for s in (self.offset, *others))

    def of(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> np.ndarray:
        """This view of contiguous arrays, given the symbols' values."""
        flat = arrays[self.buffer].reshape(-1)[self.offset.at(values) :]
        shape = [size.at(values) for size in self.shape]
        strides = [stride.at(values) * flat.itemsize for stride in self.strides]
        # By way of raw bytes, because NumPy's array interface drops ml_dtypes' types.
        raw = flat.view(f"V{flat.itemsize}")
        return np.lib.stride_tricks.as_strided(raw, shape, strides).view(flat.dtype)


def to_four_axes(views: Sequence[View], shared_by_rows: int | None = None) -> list[View]:
    """Merge the views' common leading axes into (outer, inner, row), keeping each one's last axis.

    View number `shared_by_rows`, a GEMM's B, must be the same for every row.
    """
    axes = _merge_axes(views, len(views[0].shape) - 1)
    unit = (ONE, (ZERO,) * len(views))
    if shared_by_rows is not None and axes and axes[-1][1][shared_by_rows] != ZERO:
        axes.append(unit)
    if len(axes) > 3:
        raise Declined("its batch axes do not merge into two")
    axes = [unit] * (3 - len(axes)) + axes
    return [
        replace(
            view,
            shape=(*(size for size, _ in axes), view.shape[-1]),
            strides=(*(strides[index] for _, strides in axes), view.strides[-1]),
        )
        for index, view in enumerate(views)
    ]


def to_common_axes(views: Sequence[View]) -> list[View]:
    """Views with equally many elements, in the shape of fewest axes that all can take."""
    if len({view.shape for view in views}) > 1:
        runs = ([size for size, _ in _merge_axes([view], len(view.shape))] for view in views)
        cuts = {product(sizes[axis:]) for sizes in runs for axis in range(len(sizes) + 1)}
        ordered = sorted(cuts, key=lambda cut: (len(cut.symbols), cut.coefficient), reverse=True)
        pairs = list(itertools.pairwise(ordered))
        shape = tuple(filter(None, (large.divided_by(small) for large, small in pairs)))
        if len(shape) < len(pairs):
            raise Declined("its operands cut their axes in different places")
        views = [view.reshape(shape) for view in views]
    axes = _merge_axes(views, len(views[0].shape))
    shape = tuple(size for size, _ in axes)
    return [
        replace(view, shape=shape, strides=tuple(strides[index] for _, strides in axes))
        for index, view in enumerate(views)
    ]


def _merge_axes(views: Sequence[View], count: int) -> list[tuple[Size, Shape]]:
    """The first `count` axes as (size, each view's stride), joined wherever all views allow."""
    axes: list[tuple[Size, Shape]] = []
    for axis, size in enumerate(views[0].shape[:count]):
        strides = tuple(view.strides[axis] for view in views)
        if size == ONE:
            continue
        if axes and axes[-1][1] == tuple(stride * size for stride in strides):
            size *= axes.pop()[0]
        axes.append((size, strides))
    return axes

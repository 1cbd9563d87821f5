"""Integer tensors that are a linear function of their own indices, such as `arange`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph import Extent, Extents, Node, ops, sizes


@dataclass(frozen=True)
class Ramp:
    """The tensor whose element at `index` is `start + sum(steps * index)`.

    An axis of size one has the step zero.
    """

    start: int
    steps: Extents

    def padded(self, rank: int) -> Ramp:
        return Ramp(self.start, (0,) * (rank - len(self.steps)) + self.steps)

    def reshaped(self, old: Extents, new: Extents) -> Ramp | None:
        """Only a reshape that adds or drops axes of size 1 is followed."""
        if sizes.squeezed(old) != sizes.squeezed(new):
            return None
        steps = (step for step, size in zip(self.steps, old, strict=True) if size != 1)
        return Ramp(self.start, tuple(0 if size == 1 else next(steps) for size in new))

    def times(self, factor: Extent) -> Ramp | None:
        start = self.start * factor
        steps = tuple(step * factor for step in self.steps)
        return Ramp(start, steps) if isinstance(start, int) else None

    def plus(self, other: Ramp | None) -> Ramp | None:
        if other is None:
            return None
        rank = max(len(self.steps), len(other.steps))
        steps: list[Extent] = []
        for a, b in zip(self.padded(rank).steps, other.padded(rank).steps, strict=True):
            if isinstance(a, int) and isinstance(b, int):
                steps.append(a + b)
            elif 0 in (a, b):
                steps.append(a or b)
            else:
                return None
        return Ramp(self.start + other.start, tuple(steps))


def ramp_of(node: Node, depth: int = 8) -> Ramp | None:
    if node.dtype not in ("int32", "int64") or depth == 0:
        return None
    if node.op == "const":
        return fit(node.array)
    if node.op == "arange":
        start, _, step = (arg.number for arg in node.args)
        return None if None in (start, step) else Ramp(start, (step,))
    if node.op in ("add", "subtract"):
        return combine(node, 1 if node.op == "add" else -1, depth - 1)
    if node.op == "multiply":
        for x, other in ops.either_order(node):
            factor = size_of(other)
            if factor is not None and (ramp := ramp_of(x, depth - 1)):
                return ramp.padded(node.rank).times(factor)
    if node.op in ("astype", "broadcast_to", *ops.VIEWS):
        x = node.args[0]
        ramp = ramp_of(x, depth - 1)
        if ramp is None or node.op in ("astype", "broadcast_to"):
            return ramp and ramp.padded(node.rank)
        if node.op == "permute_dims":
            return Ramp(ramp.start, tuple(ramp.steps[axis] for axis in ops.axes_of(node)))
        return ramp.reshaped(x.shape, node.shape)
    return None


def combine(node: Node, sign: int, depth: int = 8) -> Ramp | None:
    """The ramp of `a + sign * b`, which are the operands of `node`."""
    a, b = node.args
    first = ramp_of(a, depth)
    second = first and ramp_of(b, depth)
    return first.plus(second.times(sign)) if first and second else None


def size_of(node: Node) -> Extent | None:
    """The value of a one-element integer tensor that holds a number or a dimension."""
    node = ops.under(node, "reshape", "broadcast_to")
    if node.op == "shape_to_tensor" and node.shape == (1,):
        return sizes.from_expr(node.args[0].expr.ty.values[0])
    if node.op == "arange" and node.shape == (1,):
        return sizes.from_expr(node.args[0].expr)
    return node.number


def row_major(shape: Extents) -> Extents:
    """The steps of the ramp that counts the elements of `shape`."""
    return tuple(0 if size == 1 else sizes.product(shape[i + 1 :]) for i, size in enumerate(shape))


def fit(array: np.ndarray, as_size: Callable[[Any], Any] = int) -> Ramp | None:
    """The ramp that `array` holds. `as_size` lets the tracer's arrays hold symbolic sizes."""
    if array.size == 0:
        return None
    array = array if array.dtype == object else array.astype("int64", copy=False)
    start = array.flat[0]
    steps = [
        array.take([1], axis).flat[0] - start if size > 1 else 0
        for axis, size in enumerate(array.shape)
    ]
    indices: tuple[np.ndarray, ...] = np.indices(array.shape, sparse=True)
    expected = start + sum(index * step for index, step in zip(indices, steps, strict=True))
    return Ramp(as_size(start), tuple(map(as_size, steps))) if np.all(expected == array) else None

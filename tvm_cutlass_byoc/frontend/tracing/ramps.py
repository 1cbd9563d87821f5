"""Recognise index tensors that are built from `arange`.

Exporters spell `mask[:, None, None, :]` as a gather with such indices. Seeing that it is only a
reshape keeps the index arithmetic off the GPU.
"""

from typing import NamedTuple

import numpy as np

from .dimensions import Dim, Shape, at_most, plain, product
from .values import FOLD_LIMIT, Constant, Value

_DEPTH = 8


class Progression(NamedTuple):
    """Element `[i, j, ...]` is `offset + i * steps[0] + j * steps[1] + ...`."""

    offset: Dim
    steps: Shape


class Run(NamedTuple):
    """Consecutive numbers from `first`, laid out in `shape` and then broadcast."""

    first: Dim
    shape: Shape


def ramp_of(x: Value, depth: int = _DEPTH) -> Progression | None:
    if x.dtype not in ("int32", "int64") or depth == 0:
        return None
    if isinstance(x, Constant):
        return _fit(x.array)
    if x.op == "arange":
        return Progression(x.attrs["start"], (x.attrs["step"],))
    if x.op not in ("reshape", "broadcast_to", "astype", "add", "multiply"):
        return None
    ramps = [ramp for operand in x.operands if (ramp := ramp_of(operand, depth - 1))]
    if len(ramps) < len(x.operands):
        return None
    if x.op == "reshape":
        return _reshaped(ramps[0], x.operands[0].shape, x.shape)
    ramps = [Progression(r.offset, (0,) * (len(x.shape) - len(r.steps)) + r.steps) for r in ramps]
    if len(ramps) == 1:
        return ramps[0]
    a, b = ramps
    pairs = list(zip(a.steps, b.steps, strict=True))
    if x.op == "add":
        return Progression(plain(a.offset + b.offset), tuple(plain(s + t) for s, t in pairs))
    if any(step != 0 for step in a.steps) and any(step != 0 for step in b.steps):
        return None
    steps = tuple(plain(s * b.offset + t * a.offset) for s, t in pairs)
    return Progression(plain(a.offset * b.offset), steps)


def run_of(x: Value) -> Run | None:
    ramp = ramp_of(x)
    if ramp is None:
        return None
    shape = tuple(1 if step == 0 else dim for step, dim in zip(ramp.steps, x.shape, strict=True))
    in_order = (ramp.steps[i] == product(shape[i + 1 :]) for i, dim in enumerate(shape) if dim != 1)
    return Run(ramp.offset, shape) if all(in_order) else None


def is_natural(x: Value) -> bool:
    """Whether no element can be negative."""
    ramp = ramp_of(x)
    return ramp is not None and all(at_most(0, term) for term in (ramp.offset, *ramp.steps))


def _fit(array: np.ndarray) -> Progression | None:
    if not 0 < array.size <= FOLD_LIMIT:
        return None
    array = array if array.dtype == object else array.astype("int64")
    offset = array.flat[0]
    steps = [
        np.take(array, [1], axis).flat[0] - offset if dim > 1 else 0
        for axis, dim in enumerate(array.shape)
    ]
    grids: tuple[np.ndarray, ...] = np.indices(array.shape, sparse=True)
    fitted = offset + sum(grid * step for grid, step in zip(grids, steps, strict=True))
    return Progression(plain(offset), tuple(map(plain, steps))) if np.all(fitted == array) else None


def _reshaped(ramp: Progression, old: Shape, new: Shape) -> Progression | None:
    """Only a reshape that adds or drops axes of size 1 is followed."""
    if [dim for dim in old if dim != 1] != [dim for dim in new if dim != 1]:
        return None
    steps = (step for step, dim in zip(ramp.steps, old, strict=True) if dim != 1)
    return Progression(ramp.offset, tuple(0 if dim == 1 else next(steps) for dim in new))

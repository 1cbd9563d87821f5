"""Recognise index tensors that are built from `arange`.

Exporters spell `mask[:, None, None, :]` as a gather with such indices. Seeing that it is only a
reshape keeps the index arithmetic off the GPU.
"""

from typing import NamedTuple

from ...passes.simplify.ramps import Ramp, fit
from .dimensions import Dim, Shape, at_most, plain, product
from .values import FOLD_LIMIT, Constant, Value, made_by

_DEPTH = 8


class Run(NamedTuple):
    """Consecutive numbers from `first`, laid out in `shape` and then broadcast."""

    first: Dim
    shape: Shape


def ramp_of(x: Value, depth: int = _DEPTH) -> Ramp | None:
    if x.dtype not in ("int32", "int64") or depth == 0:
        return None
    if isinstance(x, Constant):
        return fit(x.array, plain) if x.array.size <= FOLD_LIMIT else None
    if x.op == "arange":
        return Ramp(x.attrs["start"], (x.attrs["step"],))
    if x.op not in ("reshape", "broadcast_to", "astype", "add", "multiply"):
        return None
    ramps = [ramp for operand in x.operands if (ramp := ramp_of(operand, depth - 1))]
    if len(ramps) < len(x.operands):
        return None
    if x.op == "reshape":
        return ramps[0].reshaped(x.operands[0].shape, x.shape)
    ramps = [ramp.padded(len(x.shape)) for ramp in ramps]
    if len(ramps) == 1:
        return ramps[0]
    a, b = ramps
    pairs: list[tuple[Dim, Dim]] = list(zip(a.steps, b.steps, strict=True))
    if x.op == "add":
        return Ramp(plain(a.start + b.start), tuple(plain(s + t) for s, t in pairs))
    if any(step != 0 for step in a.steps) and any(step != 0 for step in b.steps):
        return None
    steps = tuple(plain(s * b.start + t * a.start) for s, t in pairs)
    return Ramp(plain(a.start * b.start), steps)


def run_of(x: Value) -> Run | None:
    ramp = ramp_of(x)
    if ramp is None:
        return None
    shape = tuple(1 if step == 0 else dim for step, dim in zip(ramp.steps, x.shape, strict=True))
    in_order = (ramp.steps[i] == product(shape[i + 1 :]) for i, dim in enumerate(shape) if dim != 1)
    return Run(ramp.start, shape) if all(in_order) else None


def is_natural(x: Value) -> bool:
    """Whether no element can be negative."""
    if made_by(x, "argsort"):
        return True
    ramp = ramp_of(x)
    return ramp is not None and all(at_most(0, term) for term in (ramp.start, *ramp.steps))

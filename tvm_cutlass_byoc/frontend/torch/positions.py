"""Branches on positions, such as `if position_ids.max() + 1 > limit`.

Export takes every tensor for data, and refuses to branch on one. Positions from `arange` depend on
sizes alone, so such a branch becomes one on a size, which `guards` checks over the range.
"""

import contextlib
import copy
import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_KEEPS_VALUES = {"unsqueeze", "squeeze", "view", "reshape", "flatten", "expand", "expand_as"}
_KEEPS_VALUES |= {"repeat", "contiguous", "clone", "to", "long", "type_as"}
_SHIFTS = {"add": operator.add, "sub": operator.sub}
_TESTS = {name: getattr(operator, name) for name in ("gt", "ge", "lt", "le", "eq", "ne")}
_INTEGERS = (torch.int32, torch.int64)


class _Span(NamedTuple):
    """The least and the greatest element of a tensor, as sizes."""

    low: Any
    high: Any
    version: int  # A write to the tensor, or to a view of it, ends what is known.


class KnownPositions(torch.overrides.TorchFunctionMode):
    """Follows `arange` through views, shifts and extremes, to where Python reads a number."""

    def __init__(self) -> None:
        super().__init__()
        self._spans = WeakIdKeyDictionary()

    def __torch_function__(
        self, function: Any, _: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        name, keywords = getattr(function, "__name__", "").strip("_"), keywords or {}
        span = self._span_of(args[0]) if args else None
        if span and args[0].ndim == 0 and name in ("bool", "int", "item"):
            return {"bool": bool, "int": int}.get(name, lambda size: size)(span.high)
        if span and name in ("max", "min") and len(args) == 1 and not keywords:
            extreme = span.high if name == "max" else span.low
            # The import then knows this tensor for a size, and reduces nothing.
            return self._known(args[0].new_full((), extreme), extreme, extreme)
        result = function(*args, **keywords)
        if not isinstance(result, Tensor) or result.dtype not in (*_INTEGERS, torch.bool):
            return result
        if name == "arange" and len(args) in (1, 2) and keywords.keys() <= {"dtype", "device"}:
            start, end = (0, *args)[-2:]
            if _is_size(start) and _is_size(end):
                return self._known(result, start, end - 1)
        if span and (ends := _ends_after(name, span, args, keywords, result)):
            return self._known(result, *ends)
        return result

    def _span_of(self, x: Any) -> _Span | None:
        span = self._spans.get(x) if isinstance(x, Tensor) else None
        return span if span and span.version == x._version else None

    def _known(self, x: Tensor, low: Any, high: Any) -> Tensor:
        if not x.is_inference():  # An inference tensor counts no writes.
            self._spans[x] = _Span(low, high, x._version)
        return x


def _ends_after(
    name: str, span: _Span, args: Any, keywords: Any, result: Tensor
) -> tuple[Any, Any] | None:
    """The least and the greatest element of an op's result, if its first operand's give them."""
    x, *others = args
    if x.dtype not in _INTEGERS:
        return None
    if name == "getitem":
        parts = others[0] if isinstance(others[0], tuple) else others
        is_whole = all(part is None or part is ... or _is_whole_axis(part) for part in parts)
        return span[:2] if is_whole else None
    if name in _KEEPS_VALUES:
        is_kept = result.dtype == x.dtype or (name != "view" and result.dtype in _INTEGERS)
        return span[:2] if is_kept else None
    if keywords or len(others) != 1 or not _is_size(others[0]):
        return None
    step = _SHIFTS.get(name) or (_TESTS.get(name) if x.ndim == 0 else None)
    return (step(span.low, *others), step(span.high, *others)) if step else None


def _is_size(x: Any) -> bool:
    return isinstance(x, int | torch.SymInt)


def _is_whole_axis(part: Any) -> bool:
    return isinstance(part, slice) and all(x is None for x in (part.start, part.stop, part.step))


@contextlib.contextmanager
def stateless_rope(model: torch.nn.Module) -> Iterator[None]:
    """Within this, transformers' rotary modules take no branch only to update their buffers.

    LongRoPE selects between its two tables, so one trace serves both sides of its switch.
    """
    with contextlib.ExitStack() as patches:
        for part in model.modules():
            kind = getattr(part, "rope_type", None) if hasattr(part, "original_inv_freq") else None
            if kind == "dynamic" and part.max_seq_len_cached == part.original_max_seq_len:
                # The frequencies have not grown, so the test for resetting them decides nothing.
                patches.enter_context(mock.patch.object(part, "original_max_seq_len", 0))
            if kind == "longrope":
                limit = part.config.rope_parameters["original_max_position_embeddings"]
                short, long = _frozen_at(part, 0), _frozen_at(part, limit)
                forward = functools.partial(_selected_tables, short, long, limit)
                patches.enter_context(mock.patch.object(part, "forward", forward))
        yield


def _frozen_at(rotary: torch.nn.Module, position: int) -> torch.nn.Module:
    """A copy that keeps the frequencies which this position gives it."""
    frozen: Any = copy.deepcopy(rotary)
    frozen(torch.zeros(()), torch.tensor([[position]]))
    frozen.rope_type = "default"
    return frozen


def _selected_tables(
    short: torch.nn.Module, long: torch.nn.Module, limit: int, x: Tensor, position_ids: Tensor
) -> tuple[Tensor, ...]:
    is_long = position_ids.max() >= limit
    tables = zip(long.forward(x, position_ids), short.forward(x, position_ids), strict=True)
    return tuple(torch.where(is_long, *pair) for pair in tables)

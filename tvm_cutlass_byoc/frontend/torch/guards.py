"""Finds one trace that stands for the module at every size in range.

Tracing records a guard for each answer that a size gave to the code. The trace is right wherever
all of them hold, so each is tried at every size. Where one fails, the module itself is run:

- If it raises, as a feature pyramid does at an odd height, the model is restricted to other sizes.
- If it only takes a shortcut, as for a size of 1, the trace must give its result.

Export leaves one gap: it takes any dynamic size to be at least 2, and records nothing. Where one
is 1, the trace is run beside the module too.
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from pathlib import Path

import numpy as np
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ...errors import CutlassError
from ..tracing import ranges
from ..tracing.dimensions import SizeSymbol, describe
from ..tracing.inputs import tie
from ..tracing.values import Tensor
from .calls import ModuleCall
from .exporting import Trace, Unsupported, export

_MOST_RUNS = 32  # For one guard.
_NOT_ONE = (("!=", 1), (">=", 2))  # How export says that a size, such as `seq - 1`, is not 1.

Sizes = dict[SizeSymbol, int]


class _SpecialExample(CutlassError):
    """The trace holds only at sizes like the example's, and `sizes` are unlike those."""

    def __init__(self, message: str, sizes: Sizes) -> None:
        super().__init__(message)
        self.sizes = sizes


def trace_over_ranges(
    call: ModuleCall, trusts_size_one: bool
) -> tuple[Trace, Mapping[str, Tensor]]:
    """Also returns the inputs, with the dimensions tied that the module needs to be equal.

    The example may be the special case, such as an image that shrinks to one pixel. The module is
    then traced again at other sizes.
    """
    trace, bounds = export(call), {dim: dim.bounds for dim in call.symbols}
    try:
        return trace, _check(trace, call, trusts_size_one) if bounds else call.inputs
    except _SpecialExample as refusal:
        for dim, each in bounds.items():
            dim.bounds, dim.allowed = each, None
        call = replace(call, examples=call.samples(refusal.sizes))
        with contextlib.suppress(CutlassError, Unsupported):
            trace = export(call)
            return trace, _check(trace, call, trusts_size_one)
        raise CutlassError(str(refusal)) from None


def _check(trace: Trace, call: ModuleCall, trusts_size_one: bool) -> Mapping[str, Tensor]:
    symbols: dict[sympy.Symbol, SizeSymbol] = {}
    ties = {}
    for declared, node in zip(call.inputs.values(), trace.inputs, strict=True):
        for dim, size in zip(declared.shape, node.meta["val"].shape, strict=True):
            if not isinstance(dim, SizeSymbol):
                continue
            if not (isinstance(size, torch.SymInt) and size.node.expr.is_Symbol):
                value = size if str(size).isdigit() else "a function of another size"
                raise CutlassError(
                    f"The model fixes {dim} at {value}. Give it a size, not a range."
                )
            environment = size.node.shape_env
            if (first := symbols.setdefault(size.node.expr, dim)) != dim:
                ties[dim] = first
    call = replace(call, inputs=tie(call.inputs, ties))

    guards = _guards(environment, symbols)
    # Equalities go first, so that no other guard is blamed for a size at which shapes do not fit.
    for guard in sorted(guards, key=lambda guard: not isinstance(guard, sympy.Eq)):
        if (failures := _failures(guard)) and _raises(call, failures):
            ranges.restrict(guard)
    pins = (guard for guard in guards if isinstance(guard, sympy.Eq) and guard.rhs != 0)
    if pinned := {guard: failures for guard in pins if (failures := _failures(guard))}:
        guard, failures = next(iter(pinned.items()))
        message = _other_code(_case(failures, 0), f"the trace needs {guard}")
        raise _SpecialExample(message, _large_and_unequal(set().union(*pinned.values())))
    doubts = [each for guard in guards.items() for each in _doubts(*guard)]
    if not trusts_size_one:
        ones = (dim for dim in symbols.values() if dim.bounds and dim.bounds[0] == 1)
        doubts += [({dim: 1}, "it treats a size of 1 apart") for dim in ones]
    for sizes, cause in {frozenset(each[0].items()): each for each in doubts}.values():
        if not _agrees(trace, call, call.samples(sizes)):
            raise CutlassError(_other_code(sizes, cause))
    return call.inputs


def _guards(
    environment: ShapeEnv, symbols: Mapping[sympy.Symbol, SizeSymbol]
) -> dict[sympy.Basic, set[str]]:
    """Each guard on our symbols, and the packages whose code asked it.

    Guards on other symbols are the model's assertions about its data.
    """
    assertions = (each for group in environment.deferred_runtime_asserts.values() for each in group)
    found = defaultdict(set)
    for guard in (*environment.guards, *assertions):
        condition = environment.replace(guard.expr)
        if condition.free_symbols <= symbols.keys():
            frame = guard.sloc.framework_loc if hasattr(guard, "sloc") else None
            found[condition.xreplace(symbols)].add(_package(getattr(frame, "filename", "")))
    return found


def _package(file: str) -> str:
    """ "torch", "transformers", or "" for the model's own code."""
    modules = filter(None, map(sys.modules.get, ("torch", "transformers")))
    return next((m.__name__ for m in modules if Path(file).is_relative_to(m.__path__[0])), "")


def _failures(guard: sympy.Basic) -> Mapping[SizeSymbol, np.ndarray]:
    """The sizes above 1 at which `guard` is false, as a column for each dimension."""
    failures = ranges.counterexamples(guard)
    if failures is None:
        raise CutlassError(
            f"The model was traced on the condition {guard}, which cannot be checked over the "
            "whole range. Pass narrower ranges, or static sizes."
        )
    are_plain = np.all([sizes > 1 for sizes in failures.values()], axis=0)
    return {dim: sizes[are_plain] for dim, sizes in failures.items() if are_plain.any()}


def _case(failures: Mapping[SizeSymbol, np.ndarray], row: int) -> Sizes:
    return {dim: int(sizes[row]) for dim, sizes in failures.items()}


def _doubts(guard: sympy.Basic, packages: Set[str]) -> list[tuple[Sizes, str]]:
    """The sizes to run at, if `guard` fails only where a shortcut opens.

    PyTorch has shortcuts wherever a stride leaves a size of 1. transformers has some for one size,
    such as that of a table of positions, which it would otherwise interpolate.
    """
    if not (failures := _failures(guard)):
        return []
    cause = f"the trace needs {guard}"
    are_ones = np.array([ranges.evaluate(term, failures) == 1 for term in ranges.terms_of(guard)])
    is_about_one = isinstance(guard, sympy.Rel) and (guard.rel_op, guard.rhs) in _NOT_ONE
    rows = np.arange(are_ones.shape[1])
    if "" not in packages and are_ones.any(0).all():
        rows = np.unique(are_ones, axis=1, return_index=True)[1]
    elif not (is_about_one or (packages == {"transformers"} and isinstance(guard, sympy.Ne))):
        rows = rows[:0]
    if not 0 < len(rows) <= _MOST_RUNS:
        raise CutlassError(_other_code(_case(failures, 0), cause))
    return [(_case(failures, row), cause) for row in rows.tolist()]


def _other_code(sizes: Sizes, cause: str) -> str:
    return (
        f"The model runs other code where {describe(sizes)}: {cause}. "
        "Pass a range that leaves such sizes out, or static sizes."
    )


def _large_and_unequal(dims: Iterable[SizeSymbol]) -> Sizes:
    """Each lies lower in its range than the one before, so that no stride makes two equal."""
    ordered = sorted(dims, key=lambda dim: dim.dummy_index)
    return {
        dim: int(np.quantile(dim.sizes(), 0.75**n, method="higher"))
        for n, dim in enumerate(ordered)
    }


def _raises(call: ModuleCall, failures: Mapping[SizeSymbol, np.ndarray]) -> bool:
    """Whether the module itself refuses these sizes, judged by the smallest."""
    try:
        with torch.no_grad():
            call.run(call.samples(_case(failures, 0)))
    except Exception:  # Whatever the model's own code raises.
        return True
    return False


def _agrees(trace: Trace, call: ModuleCall, tensors: tuple[torch.Tensor, ...]) -> bool:
    values = {node: each.tensor for node, each in trace.stored.items()}
    values |= {node: tensor.clone() for node, tensor in zip(trace.inputs, tensors, strict=True)}
    try:
        with torch.no_grad():
            for node in trace.calls:
                args, keywords = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **keywords)
                # Here `squeeze` would drop an axis that the import keeps.
                if getattr(values[node], "ndim", 0) != getattr(node.meta["val"], "ndim", 0):
                    return False
            expected = call.run(tensors).values()
        for node, wanted in zip(trace.outputs, expected, strict=True):
            # The module may take a fused path of PyTorch's, which rounds differently.
            slack = torch.finfo(wanted.dtype).eps ** 0.5 if wanted.is_floating_point() else 0
            scale = float(wanted.double().nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num())
            torch.testing.assert_close(
                values[node], wanted, rtol=slack, atol=slack * scale, equal_nan=True
            )
    except Exception:  # A difference, or whatever the model's own code raises at this size.
        return False
    return True

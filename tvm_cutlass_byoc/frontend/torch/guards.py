"""Checks that one trace stands for the module at every size in range.

Tracing records a guard for each answer that a size gave to the code. The trace is right wherever
all of them hold, so each is tried at every size. Export leaves one gap: it takes any dynamic size
to be at least 2, and records nothing. Where one is 1, the trace is run beside the module.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch

from ...errors import CutlassError
from ..builder.dimensions import SizeSymbol
from ..builder.inputs import tie
from ..builder.ranges import counterexamples
from ..builder.values import Tensor
from .calls import ModuleCall
from .exporting import Trace

_MOST_RUNS = 8  # For one guard.
_NOT_ONE = (("!=", 1), (">=", 2))  # How export says that a size, such as `seq - 1`, is not 1.

Sizes = dict[SizeSymbol, int]


def check(trace: Trace, call: ModuleCall, trusts_size_one: bool) -> Mapping[str, Tensor]:
    """Returns the inputs, with the dimensions tied that the module needs to be equal."""
    if not call.symbols:
        return call.inputs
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
    inputs = tie(call.inputs, ties)

    doubts = [sizes for guard in _guards(environment, symbols) for sizes in _doubts(guard)]
    if not trusts_size_one:
        doubts += [{dim: 1} for dim in symbols.values() if _bounds(dim)[0] == 1]
    for sizes in {frozenset(sizes.items()): sizes for sizes in doubts}.values():
        tied = {dim: sizes[first] for dim, first in ties.items() if first in sizes}
        if not _agrees(trace, call, call.samples({**sizes, **tied})):
            raise _refusal(sizes, "it treats a size of 1 apart")
    return inputs


def _guards(environment: Any, symbols: Mapping[sympy.Symbol, SizeSymbol]) -> Iterator[sympy.Basic]:
    """Over our symbols. Those over others are the model's assertions about its data."""
    assertions = (each for group in environment.deferred_runtime_asserts.values() for each in group)
    for guard in dict.fromkeys(
        environment.replace(g.expr) for g in (*environment.guards, *assertions)
    ):
        if guard.free_symbols <= symbols.keys():
            yield guard.xreplace(symbols)


def _doubts(guard: sympy.Basic) -> list[Sizes]:
    """The sizes at which `guard` fails only because something has a size of 1 there."""
    dims = sorted(guard.free_symbols, key=str)
    ranges = {dim: (max(_bounds(dim)[0], 2), _bounds(dim)[1]) for dim in dims}
    rows = counterexamples(guard, ranges)
    if rows is None:
        raise CutlassError(
            f"The model was traced on the condition {guard}, which cannot be checked over the "
            "whole range. Pass narrower ranges, or static sizes."
        )
    failures = [dict(zip(dims, row.tolist(), strict=True)) for row in rows[: _MOST_RUNS + 1]]
    is_about_one = isinstance(guard, sympy.Rel) and (guard.rel_op, guard.rhs) in _NOT_ONE
    if failures and not (is_about_one and len(failures) <= _MOST_RUNS):
        raise _refusal(failures[0], f"the trace needs {guard}")
    return failures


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


def _bounds(dim: SizeSymbol) -> tuple[int, int]:
    assert dim.bounds
    return dim.bounds


def _refusal(sizes: Sizes, cause: str) -> CutlassError:
    place = " and ".join(f"{dim} is {size}" for dim, size in sizes.items())
    return CutlassError(
        f"The model runs other code where {place}: {cause}. "
        "Pass a range that leaves such sizes out, or static sizes."
    )

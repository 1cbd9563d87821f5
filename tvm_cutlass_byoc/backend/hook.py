"""`relax.ext.cutlass`: what TVM's `RunCodegen` calls to compile the partitions of a module."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax

from ..errors import CutlassError
from ..kernels import Plan
from ..options import Options
from ..profiler.search import plan_all
from ..workloads import Reduction, Workload
from .kernels import compile_kernels, has_kernels
from .lowering import without_gemv
from .partitions import CONFIG, is_stale, workload_of
from .patches import guard_default_pipeline

# TVM's options that replace a norm's own epsilon, as TVM spells them.
_EPSILONS = {"rms_eps": "rms_norm", "layer_nrom_eps": "layer_norm"}


def generate(
    functions: Sequence[relax.Function], options: Mapping[str, Any] | None, _constant_names: Any
) -> list[tvm.runtime.Module]:
    guard_default_pipeline(without_gemv, applies=has_kernels)
    given = dict(options or {})
    epsilons = {
        kind: _epsilon(name, given.pop(name)) for name, kind in _EPSILONS.items() if name in given
    }
    asks_to_profile = any(given.get(name) for name in ("profile_all", "profile_all_alignments"))
    parsed = Options.without_quantize({"tune": asks_to_profile, **given})
    found = {
        _symbol(each): (_workload(each, epsilons), _stored_plan(each, parsed)) for each in functions
    }
    fresh = plan_all([workload for workload, plan in found.values() if not plan], parsed)
    calls = {symbol: (each, plan or fresh[each]) for symbol, (each, plan) in found.items()}
    return [compile_kernels(calls, parsed)]


def _symbol(function: relax.Function) -> str:
    symbol = str(function.attrs["global_symbol"])
    if not re.fullmatch(r"\w+", symbol, re.ASCII):
        raise CutlassError(f"The partition {symbol!r} needs a name of letters, digits and _.")
    return symbol


def _epsilon(name: str, value: Any) -> float:
    number = getattr(value, "value", value)
    if not (isinstance(number, int | float) and 0 <= number < math.inf):
        raise CutlassError(f"Option {name} is {value!r}; it must be a number, and not negative.")
    return float(number)


def _workload(function: relax.Function, epsilons: Mapping[str, float]) -> Workload:
    workload = workload_of(_symbol(function), function)
    if isinstance(workload, Reduction):
        return replace(workload, epsilon=epsilons.get(workload.op, workload.epsilon))
    return workload


def _stored_plan(function: relax.Function, options: Options) -> Plan | None:
    """The profiler's plan, unless this build asks for what that plan was not made for."""
    if CONFIG not in function.attrs or is_stale(function):
        return None
    plan = Plan.from_text(str(function.attrs[CONFIG]))
    asked = replace(plan.options, **replace(options.numerics(), multiprocessors=None).to_dict())
    return plan if asked == plan.options else None

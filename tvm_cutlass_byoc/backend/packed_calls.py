"""Serves calls of TVM's packed functions: linked into a module, or compiled on first use."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from ..graph import relax_ir
from ..options import Options
from ..profiler.search import plan_all
from ..runtime.device import require_gpu
from ..workloads import Workload
from . import reference
from .kernels import compile_kernels, load_kernels
from .packed_functions import DYNAMIC_AXES, FUNCTIONS, Tensor, read_call
from .patches import called_function


def call(name: str, *arguments: Any) -> None:
    """One build serves every number of rows. Tensors on a CPU get the NumPy reference."""
    is_tensor = [isinstance(each, tvm_ffi.Tensor) for each in arguments]
    types = tuple(
        Tensor(tuple(x.shape), str(x.dtype)) if is_one else x if type(x) is int else repr(x)
        for x, is_one in zip(arguments, is_tensor, strict=True)
    )
    devices = (x.device for x, is_one in zip(arguments, is_tensor, strict=True) if is_one)
    gpu = next((each.index for each in devices if each.type == "cuda"), None)
    function, places = _function_for(name, types, gpu)
    function(*map(arguments.__getitem__, places))


@functools.lru_cache(maxsize=1024)
def _function_for(name: str, types: tuple[object, ...], gpu: int | None) -> tuple[Any, list[int]]:
    workload, places = read_call(name, types, DYNAMIC_AXES)
    if gpu is None:
        return functools.partial(reference.serve, workload), places
    return _compiled(workload, require_gpu(gpu).sm), places


@functools.cache
def _compiled(workload: Workload, sm: int) -> Callable[..., None]:
    options = Options.parse({"sm": sm, "tune": False})
    plan = plan_all([workload], options)[workload]
    return load_kernels({"call": (workload, plan)}, options)["call"]


def link(mod: tvm.IRModule, sm: int) -> tvm.IRModule:
    """The module with its own kernels in place of each `call_dps_packed` of these functions."""
    linker, result = _Linker(mod), mod.clone()
    for name, function in relax_ir.functions(mod):
        result[name] = linker.visit_expr(function)
    options = Options.parse({"sm": sm, "tune": False})
    plans = plan_all([*linker.workloads.values()], options)
    calls = {symbol: (each, plans[each]) for symbol, each in linker.workloads.items()}
    libraries = [*(mod.get_attr("external_mods") or ()), compile_kernels(calls, options)]
    return result.with_attr("external_mods", libraries)


@relax.expr_functor.mutator
class _Linker(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule) -> None:
        super().__init__(mod)
        self.workloads: dict[str, Workload] = {}

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if (name := called_function(call)) not in FUNCTIONS:
            return call
        given: Sequence[relax.Expr] = call.args[1].fields
        workload, places = read_call(name, [*map(_type_of, (*given, call))])
        symbol = f"cutlass_packed_{hashlib.sha256(repr(workload).encode()).hexdigest()[:12]}"
        self.workloads[symbol] = workload
        return relax.call_dps_packed(symbol, [given[place] for place in places[:-1]], call.ty)


def _type_of(value: relax.Expr) -> object:
    if isinstance(value, tvm.tirx.IntImm):
        return int(value)
    if not isinstance(value.ty, relax.TensorType):
        return str(value.ty)
    sizes = relax_ir.dimensions(value) or [None] * value.ty.ndim
    static = (int(size) if isinstance(size, tvm.tirx.IntImm) else None for size in sizes)
    return Tensor(tuple(static), str(value.ty.dtype))

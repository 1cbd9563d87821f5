"""Runs a module or a program with no GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from ..graph import relax_ir
from ..program import Program
from ..program.lifting import PREPARE
from ..rewrites import widen
from ..workloads.dtypes import FLOAT8, rounded
from .lowering import keeping_types
from .reference import serve_with_numpy, shared_array

Runner = Callable[..., list[np.ndarray]]  # From inputs by name to outputs in order.
_MATMUL, _CAST = "tvm_cutlass.numpy_matmul", "tvm_cutlass.numpy_cast"


def on_cpu(program: Program, params: Mapping[str, np.ndarray]) -> Runner:
    """Each kernel's NumPy reference stands in its place."""
    machine, main = _machine(serve_with_numpy(program)), program.source["main"]
    inputs, weights = main.params[: main.attrs["num_input"]], relax_ir.weights(main)
    prepared = machine[PREPARE](*_tensors(weights, params)) or ()
    return lambda **arrays: _arrays(machine["main"](*_tensors(inputs, arrays), *prepared))


def interpret(mod: tvm.IRModule, params: Mapping[str, np.ndarray]) -> Runner:
    """The graph op by op, with no rewrite and no partition."""
    machine = _machine(widen(mod))
    variables = mod["main"].params
    return lambda **arrays: _arrays(machine["main"](*_tensors(variables, {**params, **arrays})))


def _call_numpy(_: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's loops for a CPU are not scheduled, and would take minutes over a real model."""
    return relax.call_dps_packed(_MATMUL, relax.Tuple(call.args), call.ty)


def _matmul(*tensors: tvm_ffi.Tensor) -> None:
    a, b, result = (shared_array(x, str(x.dtype)).reshape(x.shape) for x in tensors)
    result[...] = a.astype(result.dtype, copy=False) @ b.astype(result.dtype, copy=False)


def _lower_cast(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's stand-in for fp8 on a CPU knows neither zero nor saturation."""
    if any(str(each.ty.dtype) in FLOAT8 for each in (call, *call.args)):
        return relax.call_dps_packed(_CAST, relax.Tuple(call.args), call.ty)
    return call.op.get_attr("FLegalize")(builder, call)


def _cast(*tensors: tvm_ffi.Tensor) -> None:
    source, result = (shared_array(x, str(x.dtype)) for x in tensors)
    result[:] = rounded(source.astype("float32"), str(tensors[1].dtype))


def _machine(mod: tvm.IRModule) -> relax.VirtualMachine:
    tvm_ffi.register_global_func(_MATMUL, _matmul, override=True)
    tvm_ffi.register_global_func(_CAST, _cast, override=True)
    by_numpy = {"relax.matmul": _call_numpy, "relax.astype": _lower_cast}
    with tvm.target.Target("llvm"):
        mod = keeping_types(relax.transform.LegalizeOps(by_numpy))(mod)
    # TVM's pool would hold on to every temporary of `prepare_weights`.
    return relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu(), memory_cfg="naive")


def _tensors(variables: Sequence[relax.Var], arrays: Mapping[str, Any]) -> list[tvm_ffi.Tensor]:
    dense = (np.asarray(arrays[var.name], str(var.ty.dtype), order="C") for var in variables)
    return list(map(tvm.runtime.tensor, dense))


def _arrays(result: Any) -> list[np.ndarray]:
    return [each.numpy() for each in ([result] if isinstance(result, tvm_ffi.Tensor) else result)]

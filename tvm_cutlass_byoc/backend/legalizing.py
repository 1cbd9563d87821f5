"""TVM's `LegalizeOps`, which here lowers equal ops once and may change no dtype."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from ..errors import CutlassError
from ..graph import relax_ir

Lowering = Callable[[relax.BlockBuilder, relax.Call], relax.Expr]


def legalize(lowerings: Mapping[str, Lowering] = {}) -> tvm.transform.Pass:
    """`lowerings` take the place of TVM's own, for the ops that they name."""

    def run(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        functions = list(relax_ir.functions(mod))
        used = {relax_ir.op_name(b.value) for _, f in functions for b in relax_ir.bindings(f.body)}
        usual = (op for op in used if op and tvm.ir.Op.get(f"relax.{op}").get_attr("FLegalize"))
        chosen = {**dict.fromkeys(usual, lower_as_usual), **lowerings}
        each_once = {f"relax.{op}": _once(lower) for op, lower in chosen.items()}
        lowered = relax.transform.LegalizeOps(each_once)(mod)
        for name, function in functions:
            _require_same_dtypes(function, lowered[name])
        return lowered

    return tvm.transform.module_pass(run, opt_level=0, name="LegalizeKeepingTypes")


def lower_as_usual(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    return call.op.get_attr("FLegalize")(builder, call)


def _once(lower: Lowering) -> Lowering:
    """Equal layers share the TIR function of each op, which TVM would build anew for each."""
    known: dict[tvm_ffi.StructuralKey, relax.GlobalVar] = {}

    def lower_once(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        tensors = list(relax_ir.operands(call))
        variables = [x for x in tensors if isinstance(x, relax.Var)]
        # A constant is compiled in only if it is a scalar, and hashing a large one is slow.
        is_small = all(isinstance(x, relax.Var) or getattr(x.ty, "ndim", 0) == 0 for x in tensors)
        if not is_small or len(set(variables)) < len(variables):
            return lower(builder, call)
        key = tvm_ffi.StructuralKey([call.attrs, call.ty, *map(_without_names, call.args)])
        if key in known:
            results = list(call.ty.fields) if isinstance(call.ty, tvm.ir.TupleType) else call.ty
            return relax.call_tir(known[key], variables, results)
        lowered = lower(builder, call)
        is_plain = relax_ir.op_name(lowered) == "call_tir" and len(lowered.args) == 2
        if is_plain and tvm_ffi.structural_equal(
            [list(lowered.args[1].fields), lowered.ty_args[0]], [variables, call.ty]
        ):
            known[key] = lowered.args[0]
        return lowered

    return lower_once


def _without_names(operand: relax.Expr) -> Any:
    if isinstance(operand, relax.Tuple):
        return list(map(_without_names, operand.fields))
    is_tensor = isinstance(operand, relax.Var) and isinstance(operand.ty, relax.TensorType)
    return operand.ty if is_tensor else operand


def _require_same_dtypes(function: relax.Function, lowered: relax.Function) -> None:
    """TVM lowers some ops to another dtype than it declares, which a kernel would then misread."""
    before = _passed_on(function)
    for reader, found in _passed_on(lowered).items():
        if found != (declared := before.get(reader, found)):
            raise CutlassError(
                f"TVM lowers the tensors for {reader} to {found}, where the model has "
                f'{declared}. Import the model with dtype="float32".'
            )


def _passed_on(function: relax.Function) -> dict[str, str]:
    """The dtypes of the tensors that leave TVM's own kernels, by their reader."""
    values = (binding.value for binding in relax_ir.bindings(function.body))
    calls = (value for value in values if relax_ir.op_name(value) == "call_dps_packed")
    readers = [(str(getattr(call.args[0], "global_symbol", "")), call.args[1]) for call in calls]
    dtypes: dict[str, dict[str, None]] = defaultdict(dict)
    for reader, value in (*readers, ("the outputs", function.body.body)):
        types = getattr(value.ty, "fields", [value.ty])
        spelled = ", ".join(str(ty.dtype) for ty in types if hasattr(ty, "dtype"))
        dtypes[reader][f"({spelled})"] = None
    return {reader: " and ".join(each) for reader, each in dtypes.items()}

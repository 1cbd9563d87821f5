"""Finds the parameter that each tensor of `params` is for."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.analysis import BaseCheckResult

from ...errors import CutlassError
from ...graph import is_offloaded, relax_ir
from ..tracing.inputs import unique
from ..tracing.values import stored
from .functions import in_dataflow

Weights = dict[str, np.ndarray]  # By the name of a parameter.


def match(
    mod: tvm.IRModule, params: Mapping[str, Any] | None
) -> tuple[tvm.IRModule, dict[str, Weights]]:
    """Each function's weights. A tuple of parameters that `params` fills is taken apart.

    A key is a parameter's name, with dots or underscores, and serves every function that has one
    of that name. Or it names a function or a tuple, and has a list for the last parameters.
    """
    if not isinstance(params := {} if params is None else params, Mapping):
        raise CutlassError(
            f"params is a {type(params).__name__}. Pass a dict of tensors by name, or of lists by "
            "function, as detach_params gives."
        )
    mod, found, used = mod.clone(), {}, set[str]()
    keys = {str(key).replace(".", "_"): key for key in params} | {key: key for key in params}
    field_names = functools.partial(_field_names, mod.clone(), keys)
    recursive = {name for group in relax.analysis.detect_recursion(mod) for name in group}
    for global_name, function in relax_ir.functions(mod):
        if is_offloaded(function) or global_name in recursive:
            continue
        name = str(global_name.name_hint)
        listed = params[name] if isinstance(params.get(name), list | tuple) else None
        function, given = _unpacked(function, field_names, keys, params, listed is not None)
        given |= {var: params[keys[var.name]] for var in function.params if var.name in keys}
        if listed is not None:
            given |= _last(function.params, listed, name)
        used.update(keys[x.name] for x in (*mod[name].params, *function.params) if x.name in keys)
        used.update([] if listed is None else [name])
        mod[name] = function
        found[name] = {str(var.name): _array(var, value, name) for var, value in given.items()}
        if len(found[name]) < len(given):
            raise CutlassError(f"Several parameters of {name} have one name. Rename them.")
    if unused := [key for key in params if key not in used]:
        raise CutlassError(
            f"{' or '.join(found) or 'The module'} has no parameter {', '.join(map(str, unused))}. "
            "Pass the params of this module."
        )
    return mod, found


def with_constants_as_weights(
    function: relax.Function, weights: Mapping[str, np.ndarray]
) -> tuple[relax.Function, Weights]:
    """TVM's importers embed weights as constants, which a conversion keeps as exact as masks."""
    found, taken = dict(weights), {str(var.name) for var in function.params}
    variables: dict[relax.Expr, relax.Var] = {}

    def detach(value: relax.Expr) -> relax.Expr:
        if value not in variables and relax_ir.is_tensor_constant(value):
            name = unique(f"constant_{len(variables)}", taken)
            if (weight := stored(name, value.value.numpy())).name and not weight.keeps_type:
                found[name], variables[value] = weight.array, relax.Var(name, value.ty)
        return variables.get(value, value)

    function = tvm_ffi.structural_map(function, (tvm.ir.GenericConst, detach))
    return relax_ir.with_parameters(function, [*function.params, *variables.values()]), found


def _unpacked(
    function: relax.Function,
    field_names: Callable[[relax.Var], Mapping[int, str]],
    keys: Mapping[str, str],
    params: Mapping[str, Any],
    is_listed: bool,
) -> tuple[relax.Function, dict[relax.Var, Any]]:
    """Also returns the fields for which `params` has a list under their tuple's name."""
    given: dict[relax.Var, Any] = {}
    for packed in [var for var in function.params if isinstance(var.ty, relax.TupleType)]:
        names = field_names(packed)
        fields = [
            relax.Var(names.get(number, f"{packed.name}_{number}"), ty)
            for number, ty in enumerate(packed.ty.fields)
        ]
        if packed.name in keys:
            given |= _last(fields, params[keys[packed.name]], packed.name)
        elif not is_listed and not any(field.name in keys for field in fields):
            continue
        elif not is_listed and (missing := [x.name for x in fields if x.name not in keys]):
            raise CutlassError(f"params fills a part of {packed.name}. Add {', '.join(missing)}.")
        new = [x for var in function.params for x in (fields if var == packed else [var])]
        whole = relax.BindingBlock([relax.VarBinding(packed, relax.Tuple(fields))])
        body = relax.SeqExpr([whole, *function.body.blocks], function.body.body)
        function = relax.Function(new, body, function.ret_ty, function.is_pure, function.attrs)
        function = in_dataflow(relax.BlockBuilder().normalize(function))
    return function, given


def _field_names(mod: tvm.IRModule, keys: Container[str], packed: relax.Var) -> dict[int, str]:
    """The names of the variables that hold its items. TVM numbers them in all functions but one."""

    def names_in(function: relax.Function) -> dict[int, str]:
        alike = [var for var in function.params if var.name == packed.name and var.ty == packed.ty]
        return {
            int(binding.value.index): str(binding.var.name)
            for binding in relax_ir.bindings(function.body)
            if isinstance(binding.value, relax.TupleGetItem)
            and any(map(binding.value.tuple_value.same_as, alike))
        }

    found = (names_in(function) for _, function in relax_ir.functions(mod))
    names = max(found, key=lambda each: sum(name in keys for name in each.values()))
    return names if len(set(names.values())) == len(names) else {}


def _last(variables: Sequence[relax.Var], values: Sequence[Any], name: str) -> dict[relax.Var, Any]:
    if len(values) > len(variables):
        raise CutlassError(
            f"params has {len(values)} tensors for {name}, which takes {len(variables)}. "
            "Pass the params of this module."
        )
    return dict(zip(list(variables)[len(variables) - len(values) :], values, strict=True))


def _array(var: relax.Var, value: Any, function: str) -> np.ndarray:
    array = value.numpy() if isinstance(value, tvm.runtime.Tensor) else np.asarray(value)
    given = relax.TensorType(array.shape, array.dtype.name)
    if relax.analysis.type_base_check(var.ty, given) == BaseCheckResult.FAIL_L0:
        raise CutlassError(
            f"params gives {var.name} as {given}, but {function} takes {var.ty}. "
            "Pass the params of this module."
        )
    return array

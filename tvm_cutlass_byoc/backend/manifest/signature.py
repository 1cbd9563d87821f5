"""Reads from `main` what the manifest says: inputs, outputs, weights and their ranges."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ...errors import CutlassError, printable
from ...graph import relax_ir
from ...runtime.manifest import Lookup, Manifest, Remainders, TensorSpec
from ...runtime.weights import check_weights
from .indexing import lookups

MAX_RANK = 8
MAX_INPUT_ELEMENTS = 1 << 40
COMPILED_IN = "compiled_in"  # The attribute of a module that gives the manifest's field.
_RESERVED = "__metadata__"


def main_of(mod: tvm.IRModule) -> relax.Function:
    if not (isinstance(mod, tvm.IRModule) and "main" in mod):
        raise CutlassError("Pass an IRModule with a Relax function `main`, as a frontend returns.")
    return mod["main"]


def inputs_first(main: relax.Function, params: Mapping[str, np.ndarray]) -> relax.Function:
    """`main` with its inputs before its weights, and `num_input` saying how many they are."""
    count = main.attrs.get("num_input", len(main.params))
    inputs = [var for var in main.params[:count] if var.name not in params]
    weights = [var for var in main.params if var not in set(inputs)]
    return relax_ir.with_parameters(main, [*inputs, *weights]).with_attr("num_input", len(inputs))


def inputs_read_as_weights(main: relax.Function) -> list[str]:
    """The inputs of static size that are a dense layer's matrix or a convolution's filters."""
    sources = {var: var for var in main.params[: main.attrs.get("num_input")]}
    found: dict[str, None] = {}
    for binding in relax_ir.bindings(main.body):
        op, args = relax_ir.op_name(binding.value), getattr(binding.value, "args", [])
        if op in ("astype", "permute_dims", "reshape") and args[0] in sources:
            sources[binding.var] = sources[args[0]]
        is_layer = op.startswith("nn.conv") or (op == "matmul" and args[1].ty.ndim == 2)
        if is_layer and args[1] in sources and not relax.analysis.free_symbolic_vars(args[1]):
            found[str(sources[args[1]].name)] = None
    return list(found)


def describe(main: relax.Function, params: Mapping[str, np.ndarray], sm: int) -> Manifest:
    """The manifest of a model, but for the hash of its library."""
    _require_distinct("parameters", [var.name for var in main.params])
    _require_distinct("outputs", main.attrs.get("output_names", ()))
    if _RESERVED in params:
        raise CutlassError(
            f"safetensors keeps the name {_RESERVED} for itself. Rename that weight."
        )
    count = main.attrs["num_input"]
    inputs = tuple(_spec(var.name, var.ty) for var in main.params[:count])
    weights = tuple(_spec(var.name, var.ty) for var in main.params[count:])
    check_weights(weights, params, "`params`")
    dimensions, tables = _dimensions(main), lookups(main)
    pairs = zip(inputs, main.params[:count], strict=True)
    inputs = tuple(_indexing(spec, tables.get(var, []), dimensions) for spec, var in pairs)
    manifest = Manifest(sm, "", dimensions, inputs, _outputs(main), weights)
    manifest = replace(
        manifest,
        grows=relax_ir.GROWS in main.attrs,
        refuses_token_types=bool(main.attrs.get("refuses_token_types")),
        remainders={name: Remainders(*each) for name, each in relax_ir.remainders(main).items()},
    )
    for spec, shape in zip(inputs, manifest.largest_shapes(), strict=True):
        if len(shape) > MAX_RANK or math.prod(shape) > MAX_INPUT_ELEMENTS:
            raise CutlassError(
                f"Input {spec.name} can reach the shape {shape}. An input may have {MAX_RANK} "
                "dimensions and 2^40 elements. Reshape it, or narrow its ranges."
            )
    return manifest


def _require_distinct(kind: str, names: Iterable[str]) -> None:
    if repeated := [printable(str(name)) for name, count in Counter(names).items() if count > 1]:
        raise CutlassError(f"Several {kind} are named {', '.join(repeated)}. Rename them.")


def _indexing(
    spec: TensorSpec, tables: Sequence[Lookup], dimensions: Mapping[str, tuple[int, int]]
) -> TensorSpec:
    """The input with the range that stays inside all of its tables."""
    highest = {name: high for name, (_, high) in dimensions.items()}
    dynamic = tuple(dict.fromkeys(table for table in tables if table.rows in highest))
    static = [table for table in tables if isinstance(table.rows, int)]
    if not (ranges := [table.range(highest) for table in (*static, *dynamic)]):
        return spec
    index_range = max(low for low, _ in ranges), min(high for _, high in ranges)
    return replace(spec, index_range=index_range, index_dimensions=dynamic)


def _dimensions(main: relax.Function) -> dict[str, tuple[int, int]]:
    symbols = {}
    for var in main.params[: main.attrs["num_input"]]:
        for size in var.ty.shape.values:
            if isinstance(size, relax.Var):
                symbols[size.name] = size
            elif not isinstance(size, tvm.tirx.IntImm):
                raise CutlassError(
                    f"Input {var.name} has the dimension {size}. Make it a number or one symbol."
                )
    lows, highs = relax_ir.bounds(main)
    if unbounded := [name for name in symbols if name not in highs]:
        raise CutlassError(
            f"These dynamic dimensions need a range: {', '.join(unbounded)}. Give the frontend a "
            "(low, high) pair for each, as in shapes={input: [(1, 8), 128]}, "
            "or set main's attribute tir_var_upper_bound."
        )
    return {name: (lows.get(name, 1), highs[name]) for name in symbols}


def _outputs(main: relax.Function) -> tuple[TensorSpec, ...]:
    result = main.body.body.ty
    types = result.fields if isinstance(result, relax.TupleType) else [result]
    if not types or not all(isinstance(ty, relax.TensorType) for ty in types):
        raise CutlassError(f"main returns {result}. Make it a tensor or a flat tuple of tensors.")
    names = main.attrs.get("output_names") or [f"output_{i}" for i in range(len(types))]
    return tuple(_spec(str(name), ty) for name, ty in zip(names, types, strict=True))


def _spec(name: str, ty: Any) -> TensorSpec:
    if not (
        isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr) and ty.dtype
    ):
        raise CutlassError(f"{name} is {ty}. Make it a tensor with a known shape and dtype.")
    shape = tuple(
        int(size) if isinstance(size, tvm.tirx.IntImm) else getattr(size, "name", None) or str(size)
        for size in ty.shape.values
    )
    return TensorSpec(str(name), str(ty.dtype), shape)

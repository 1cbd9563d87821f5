"""Says which values of a model's inputs and outputs show that a 16-bit float overflowed."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from tvm import relax

from ...graph import FLOATS, ops, relax_ir
from ...runtime.manifest import SPECIAL_VALUES, Manifest
from ...workloads.mask import MASKED

# A mask ends at these ops, so a special value that comes out of one was not meant.
_MIXING = ("matmul", "nn.conv1d", "nn.conv2d", "nn.softmax", *ops.ATTENTIONS, *ops.NORMS)
_LOGARITHMS = ("log", "nn.log_softmax")


def watched(
    manifest: Manifest, main: relax.Function, has_half_products: bool, limits: Mapping[str, float]
) -> Manifest:
    """The manifest with its watches. `limits` are those of the inputs of a build in fp8."""
    tensors = (*main.params, *(binding.var for binding in relax_ir.bindings(main.body)))
    has_halves = has_half_products or any(_dtype_of(var) == "float16" for var in tensors)
    if not (has_halves or limits):
        return manifest
    inputs = tuple(
        replace(
            spec, limit=min(float(ml_dtypes.finfo(spec.dtype).max), limits.get(spec.name, np.inf))
        )
        if spec.dtype in FLOATS
        else spec
        for spec in manifest.inputs
    )
    outputs = tuple(
        replace(spec, overflow_shows_as=tuple(x for x in SPECIAL_VALUES if x not in meant))
        if has_halves and spec.dtype in FLOATS
        else spec
        for spec, meant in zip(manifest.outputs, _meant_in_outputs(main), strict=True)
    )
    return replace(manifest, inputs=inputs, outputs=outputs)


def _meant_in_outputs(main: relax.Function) -> list[set[str]]:
    """The special values that each output may hold by design, as masked scores hold -inf."""
    meant: dict[relax.Var, set[str]] = defaultdict(set)
    values: dict[relax.Var, Any] = {}

    def of(operand: relax.Expr) -> set[str]:
        return meant[operand] if isinstance(operand, relax.Var) else _in_constant(operand)

    for binding in relax_ir.bindings(main.body):
        op, var = relax_ir.op_name(binding.value), binding.var
        values[var] = values.get(binding.value, binding.value)
        if op not in _MIXING:
            meant[var] = set().union(*map(of, relax_ir.operands(binding.value)))
        if op in _LOGARITHMS:
            meant[var].add("-inf")
        if op in ("negative", "subtract", "multiply") and meant[var] & {"+inf", "-inf"}:
            meant[var] |= {"+inf", "-inf"}
    result = main.body.body
    count = len(getattr(result.ty, "fields", [result]))
    return list(map(of, getattr(values.get(result, result), "fields", [result] * count)))


def _in_constant(constant: relax.Expr) -> set[str]:
    if _dtype_of(constant) not in FLOATS:
        return set()
    array = constant.value.numpy().astype("float32")
    found = np.isnan(array), np.isposinf(array), array <= MASKED  # Two finite masks sum to -inf.
    return {name for name, places in zip(SPECIAL_VALUES, found, strict=True) if places.any()}


def _dtype_of(value: relax.Expr) -> str:
    return str(getattr(value.ty, "dtype", ""))

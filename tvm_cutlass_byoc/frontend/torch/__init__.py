"""PyTorch modules, unmodified, through `torch.export`.

`calls` describes how the module is called, `exporting` traces that call, `guards` checks that the
trace holds at every size in range, and `translating` runs its ATen ops on the builder.
"""

from collections.abc import Sequence, Set
from typing import Any

import numpy as np
import torch
from tvm import IRModule

from ...errors import CutlassError
from ...graph import relax_ir
from .. import precision, sample
from ..constants import recorded
from ..tracing.inputs import Shapes
from ..tracing.to_relax import to_relax
from . import guards
from .calls import ModuleCall, choose_outputs, describe_call
from .exporting import Unsupported, export, own_copy
from .sampling import sample_of
from .translating import constant_of, translate

Imported = tuple[IRModule, dict[str, np.ndarray]]


def from_torch(
    module: torch.nn.Module,
    example_inputs: Any,
    shapes: Shapes | None,
    dtype: str | None,
    outputs: Sequence[str] | None,
) -> Imported:
    dtype = dtype and precision.check_dtype(dtype)
    if not isinstance(module, torch.nn.Module):
        raise CutlassError(f"Cannot import a {type(module).__name__}. Pass a torch.nn.Module.")
    module = own_copy(module)
    if outputs is not None:
        choose_outputs(module, outputs)
    mod, params = import_call(call := describe_call(module, example_inputs, shapes), dtype)
    if sample.fits_a_cpu(mod):
        names = {relax_ir.op_name(each.value) for each in relax_ir.bindings(mod["main"].body)}
        mod = sample.attach(mod, params, sample_of(call, dtype, sorts="argsort" in names))
    return mod, params


def import_call(
    call: ModuleCall,
    dtype: str | None,
    *,
    wide_weights: Set[str] = frozenset(),
    always_tuple: bool = False,
    trusts_size_one: bool = False,
) -> Imported:
    """With `trusts_size_one`, the module is known to treat a size of 1 like any other."""
    try:
        trace, inputs = guards.trace_over_ranges(call, trusts_size_one)
        outputs, weights = translate(trace, inputs)
    except Unsupported as error:
        raise CutlassError(f"{error}\n{_remedy(call)}") from error
    mod, views = to_relax(
        inputs, outputs, trace.output_names, weights=weights, always_tuple=always_tuple
    )
    mod, params = precision.convert(mod, views, dtype, wide_weights, _cast)
    # What conversion did not copy is still the caller's memory.
    params = {name: x.copy() if x is views[name] else x for name, x in params.items()}
    constants = {x.name: constant_of(x).array for x in trace.stored.values() if not x.is_weight}
    return recorded(mod, params, constants)


def _cast(array: np.ndarray, dtype: str) -> np.ndarray:
    """PyTorch rounds to float16 with the CPU's own instruction, and NumPy in software."""
    if (array.dtype, dtype) == (np.float32, "float16") and array.flags.carray:
        return torch.from_numpy(array).half().numpy()
    return array.astype(dtype)


def _remedy(call: ModuleCall) -> str:
    """Static sizes are advised only once they are seen to help."""
    if call.symbols:
        try:
            static = call.with_static_sizes()
            translate(export(static), static.inputs)
        except Unsupported:
            pass
        else:
            return "The model imports with static sizes. Pass a size in place of each range."
    return "Change that part of the model, or export it to ONNX and use from_onnx."

"""Finds the inputs that index a table, so that the runtime can refuse a value outside it.

TVM's kernels read wild memory there, or in `take`'s other modes a wrong row in silence.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from ...graph import relax_ir
from ...runtime.manifest import Lookup

# Every value of the first argument reaches the result.
_KEEPS_VALUES = {
    *relax_ir.RESHAPES,
    "astype",
    "broadcast_to",
    "concat",
    "flip",
    "permute_dims",
    "repeat",
    "stack",
    "tile",
}
_SHIFTS = {"add": 1, "subtract": -1}


def lookups(main: relax.Function) -> dict[relax.Var, list[Lookup]]:
    """The tables that each integer input indexes."""
    values = {binding.var: binding.value for binding in relax_ir.bindings(main.body)}
    inputs = set(main.params[: main.attrs["num_input"]])
    found = defaultdict(list)
    for call in values.values():
        for indices, axis, mode in _indexings(call, values):
            size = sizes[axis] if (sizes := relax_ir.dimensions(call.args[0])) else None
            if isinstance(size, tvm.tirx.IntImm):
                rows: int | str = int(size)
            # A model may rely on the other modes to pad a dynamic axis.
            elif isinstance(size, relax.Var) and mode in ("fast", "wrap"):
                rows = str(size.name)
            else:
                continue
            for source, shift, wraps in _sources(indices, values, mode == "wrap"):
                if source in inputs and "int" in relax_ir.dtype(source):
                    found[source].append(Lookup(rows, wraps, shift))
    return found


def _indexings(call: Any, values: Mapping[relax.Var, Any]) -> Iterator[tuple[Any, int, str]]:
    """Each tensor of indices into a call's first argument, with its axis and its `take` mode."""
    match relax_ir.op_name(call):
        case "take":
            if call.attrs.axis is not None or call.args[0].ty.ndim == 1:
                yield call.args[1], int(call.attrs.axis or 0), call.attrs.mode
        case "gather_elements":
            yield call.args[1], int(call.attrs.axis), "fast"
        case "scatter_elements":
            yield call.args[1], int(call.attrs.axis), "wrap"
        case "index_tensor" | "index_put":
            fields = getattr(values.get(call.args[1], call.args[1]), "fields", ())
            yield from ((indices, axis, "fast") for axis, indices in enumerate(fields))
        # With more coordinates than one, the values of one tensor have several ranges.
        case "gather_nd" | "scatter_nd" if (relax_ir.dimensions(call.args[1]) or [0])[-1] == 1:
            yield call.args[1], int(getattr(call.attrs, "batch_dims", 0)), "fast"


def _sources(
    indices: Any, values: Mapping[relax.Var, Any], wraps: bool
) -> Iterator[tuple[Any, int, bool]]:
    """The tensors whose values the indices are, what was added, and whether a sign survives."""
    pending, seen = [(indices, 0, wraps)], set()
    while pending:
        if (step := pending.pop()) in seen:
            continue
        seen.add(step)
        indices, shift, wraps = step
        value = values.get(indices, indices)
        op = relax_ir.op_name(value)
        if isinstance(value, relax.Tuple):
            pending += ((field, shift, wraps) for field in reversed(value.fields))
        elif isinstance(value, relax.Var) and indices in values:
            pending.append((value, shift, wraps))
        elif op in _KEEPS_VALUES or (op == "strided_slice" and _takes_all(value)):
            if relax_ir.dtype(value) != "bool":
                is_signed = not relax_ir.dtype(value).startswith("uint")
                pending.append((value.args[0], shift, wraps and is_signed))
        elif op in _SHIFTS and (amount := relax_ir.scalar(value.args[1])) is not None:
            pending.append((value.args[0], shift + _SHIFTS[op] * int(amount), wraps))
        else:
            yield step


def _takes_all(call: relax.Call) -> bool:
    return tvm_ffi.structural_equal(call.ty.shape, call.args[0].ty.shape)

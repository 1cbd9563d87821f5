"""Finds the inputs that index a table, so that the runtime can refuse a value outside it.

`take` itself reads wild memory there, or in its other modes a wrong row in silence.
"""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax

from ..patterns import ir

# Every value of the first argument reaches the result.
_KEEPS_VALUES = {
    "astype",
    "broadcast_to",
    "expand_dims",
    "flatten",
    "permute_dims",
    "reshape",
    "squeeze",
}
_SHIFTS = {"add": 1, "subtract": -1}


def index_ranges(main: relax.Function) -> dict[relax.Var, tuple[int, int]]:
    """The lowest and highest value of each integer input that stays inside all of its tables."""
    values = {binding.var: binding.value for binding in ir.bindings(main.body)}
    inputs = set(main.params[: main.attrs["num_input"]])
    ranges: dict[relax.Var, tuple[int, int]] = {}
    for call in values.values():
        if ir.op_name(call) != "take":
            continue
        table, indices = call.args
        source, shift = _trace(indices, values)
        sizes = ir.dimensions(table)
        rows = sizes[call.attrs.axis or 0] if sizes else None
        if source in inputs and "int" in ir.dtype(source) and isinstance(rows, tvm.tirx.IntImm):
            own = -shift, int(rows) - 1 - shift
            low, high = ranges.get(source, own)
            ranges[source] = max(low, own[0]), min(high, own[1])
    return ranges


def _trace(indices: Any, values: Mapping[relax.Var, Any]) -> tuple[Any, int]:
    """The tensor whose values the indices are, and the constant that was added to them."""
    shift = 0
    while (value := values.get(indices)) is not None:
        op = ir.op_name(value)
        if isinstance(value, relax.Var):
            indices = value
        elif op in _KEEPS_VALUES or (op == "strided_slice" and _takes_all(value)):
            indices = value.args[0]
        elif op in _SHIFTS and (amount := ir.scalar(value.args[1])) is not None:
            indices, shift = value.args[0], shift + _SHIFTS[op] * int(amount)
        else:
            break
    return indices, shift


def _takes_all(call: relax.Call) -> bool:
    return ir.same_shape(call.ty.shape, call.args[0].ty.shape)

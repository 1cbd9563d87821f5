"""Relax modules as TVM makes them: its importers', `nn.Module`'s and TVMScript's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ...errors import CutlassError
from ...graph import is_offloaded, relax_ir
from .. import precision
from ..tracing.inputs import Shapes
from .functions import flattened
from .parameters import Weights, match, with_constants_as_weights
from .shapes import with_shapes

Params = Mapping[str, Any]


def read_module(
    mod: tvm.IRModule, params: Params | None, dtype: str | None
) -> tuple[tvm.IRModule, dict[str, Weights]]:
    """The module in the form that the stages read, and each function's weights from `params`."""
    mod, weights = match(flattened(relax_ir.require_module(mod)), params)
    for name in weights if dtype else ():
        mod[name], weights[name] = _converted(mod[name], weights[name], dtype)
    return mod, weights


def from_relax(
    mod: tvm.IRModule,
    params: Params | None,
    entry: str | None = None,
    shapes: Shapes | None = None,
    dtype: str | None = None,
) -> tuple[tvm.IRModule, Weights]:
    """One function of a module as `main`, with its weights by name, as any frontend returns."""
    name = _entry(relax_ir.require_module(mod), entry)
    mod, weights = match(flattened(mod), params)
    main, arrays = with_shapes(mod[name], weights[name], shapes), weights[name]
    if dtype:
        main, arrays = _converted(main, arrays, dtype)
    for other in weights:
        del mod[other]
    mod["main"] = main.with_attr("global_symbol", "main")
    return relax.transform.DeadCodeElimination(["main"])(mod) if len(weights) > 1 else mod, arrays


def _entry(mod: tvm.IRModule, entry: str | None) -> str:
    functions = (item for item in relax_ir.functions(mod) if not is_offloaded(item[1]))
    names = [str(name.name_hint) for name, each in functions if "global_symbol" in each.attrs]
    usual = names if len(names) == 1 else [name for name in ("main", "forward") if name in names]
    if (chosen := entry or next(iter(usual), None)) not in mod or chosen is None:
        raise CutlassError(
            f"The module has no Relax function {entry or 'main'}. "
            f"Pass one of {names} as `entry`, or --entry."
        )
    return chosen


def _converted(
    function: relax.Function, weights: Mapping[str, np.ndarray], dtype: str | None
) -> tuple[relax.Function, Weights]:
    """The conversion knows the values of all weights, so it sees any other as an input."""
    function, weights = with_constants_as_weights(function, weights)
    order, attributes = [var.name for var in function.params], dict(function.attrs)
    given = sorted(function.params, key=lambda var: var.name in weights)
    main = relax_ir.with_parameters(function, given)
    main = main.with_attrs({"num_input": len(given) - len(weights), "global_symbol": "main"})
    mod, arrays = precision.convert(tvm.IRModule({"main": main}), dict(weights), dtype)
    main = mod["main"].without_attr("num_input").without_attr("global_symbol")
    restored = sorted(main.params, key=lambda var: order.index(var.name))
    return relax_ir.with_parameters(main, restored).with_attrs(attributes), arrays

"""Gives a function's symbolic dimensions the sizes and ranges that the user names."""

from collections.abc import Mapping

import numpy as np
from tvm import relax

from ...errors import CutlassError
from ...graph import relax_ir
from ..tracing.inputs import Shapes, checked


def with_shapes(
    function: relax.Function, weights: Mapping[str, np.ndarray], shapes: Shapes | None = None
) -> relax.Function:
    """A weight's own shape counts too, where its parameter has a symbolic one."""
    names = [str(var.name) for var in function.params if var.name not in weights]
    given = {**checked(shapes, names), **{name: list(x.shape) for name, x in weights.items()}}
    sizes: dict[relax.Var, int | tuple[int, int]] = {}
    for var in (var for var in function.params if var.name in given):
        if (declared := relax_ir.dimensions(var)) is None:
            continue
        if len(declared) != len(given[var.name]):
            raise CutlassError(f"`shapes` must give {var.name!r} {len(declared)} dimensions.")
        for axis, (dimension, size) in enumerate(zip(declared, given[var.name], strict=True)):
            is_symbol = isinstance(dimension, relax.Var)
            if size is None or (var.name in weights and not is_symbol):
                continue
            known = (
                sizes.setdefault(dimension, size)
                if is_symbol
                else getattr(dimension, "value", None)
            )
            if known != size:
                raise CutlassError(
                    f"Axis {axis} of {var.name!r} is {dimension if known is None else known}, but "
                    f"is given as {size}. Give each dimension one size or range."
                )
    if not sizes:
        return function
    lows, highs = relax_ir.bounds(function)
    for symbol, size in sizes.items():
        low, high = size if isinstance(size, tuple) else (size, size)
        own = lows.pop(symbol.name, low), highs.pop(symbol.name, high)
        if low < own[0] or high > own[1]:
            raise CutlassError(
                f"The module holds for {symbol.name} from {own[0]} to {own[1]}, but it is given as "
                f"{size}. Export it again for that range."
            )
        if low < high:
            lows[symbol.name], highs[symbol.name] = low, high
    static = {symbol: size for symbol, size in sizes.items() if isinstance(size, int)}
    function = function.bind_symbolic_vars(static) if static else function
    return function.with_attrs({relax_ir.LOWER_BOUNDS: lows, relax_ir.UPPER_BOUNDS: highs})

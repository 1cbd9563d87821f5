"""Python's own operators, which a trace applies to dynamic sizes and to tuples."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..tracing import dimensions
from ..tracing.elementwise import apply
from ..tracing.values import Value
from .sites import Converter, Site


def _arithmetic(op: str, on_sizes: Callable[..., Any], site: Site, *operands: Any) -> Any:
    """A float that depends on a size is a tensor with no axes, in Python's own precision."""
    if isinstance(site.node.meta["val"], float | torch.SymFloat):
        return apply(op, *(site.tensor(x, "float64") for x in operands))
    if any(isinstance(x, Value) for x in operands):
        return apply(op, *(site.tensor(x, "int64") for x in operands))
    return dimensions.plain(on_sizes(*operands))


def _item(site: Site, results: Any, index: int) -> Any:
    if index >= len(results):
        raise ValueError(f"only the first {len(results)} results of its op are supported")
    return results[index]


_OPERATORS: dict[Callable[..., Any], str] = {
    operator.add: "add",
    operator.sub: "subtract",
    operator.mul: "multiply",
    operator.truediv: "divide",
    operator.floordiv: "floor_divide",
    operator.mod: "floor_mod",
    operator.pow: "power",
    operator.neg: "negative",
    torch._sym_sqrt: "sqrt",
}

CONVERTERS: dict[Any, Converter] = {
    **{f: functools.partial(_arithmetic, op, f) for f, op in _OPERATORS.items()},
    math.pow: functools.partial(_arithmetic, "power", operator.pow),
    torch.sym_max: functools.partial(_arithmetic, "maximum", dimensions.maximum),
    torch.sym_min: functools.partial(_arithmetic, "minimum", dimensions.minimum),
    torch.sym_float: lambda site, size: site.tensor(size, "float64"),
    torch.sym_sum: lambda site, terms: dimensions.plain(sum(terms)),
    operator.getitem: _item,
}

"""The rows of the ATen table for reductions, scans and sorts."""

import functools
from typing import Any

from ..tracing import indexing, layers, layout
from ..tracing.elementwise import apply, cast, widened
from ..tracing.values import Tensor, Value
from .sites import Converter, Site, axes_of, each


def _reduce(op: str, site: Site, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return layers.reduce(op, site.tensor(x), axes_of(x, dim), keepdim)


def _test(op: str, site: Site, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    """Unlike the other reductions, `any` and `all` take no axes to mean none."""
    return layers.reduce(op, cast(x, "bool"), [] if dim == [] else axes_of(x, dim), keepdim)


def _position(
    op: str, site: Site, x: Value, dim: int | None = None, keepdim: bool = False
) -> Value:
    x = cast(x, "int32") if x.dtype == "bool" else x
    if dim is not None and x.shape:
        return layers.arg_reduce(op, x, dim, keepdim, False)
    position = layers.arg_reduce(op, layout.reshape(x, [-1]), 0, False, False)
    return layout.reshape(position, [1] * len(x.shape) * keepdim)


def _extreme(op: str, site: Site, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [_reduce(op, site, x, dim, keepdim), _position(f"arg{op}", site, x, dim, keepdim)]


def _moments(
    site: Site, x: Value, dim: Any, correction: float | None, keepdim: bool
) -> list[Value]:
    """The variance and the mean, not yet rounded."""
    x, axes, correction = widened(x), axes_of(x, dim), 1 if correction is None else correction
    mean = layers.reduce("mean", x, axes, True)
    variance = layers.variance(x, mean, axes, keepdim, correction)
    return [variance, layout.reshape(mean, variance.shape)]


def _variance(site: Site, x: Value, dim: Any, correction: float | None, keepdim: bool) -> Value:
    return _moments(site, x, dim, correction, keepdim)[0]


def _deviation(site: Site, x: Value, dim: Any, correction: float | None, keepdim: bool) -> Value:
    return apply("sqrt", _variance(site, x, dim, correction, keepdim))


def _cumulative_product(site: Site, x: Value, dim: int) -> Value:
    return Tensor("cumprod", (site.tensor(x),), x.shape, site.dtype, {"axis": dim})


def _sort(site: Site, x: Value, dim: int, descending: bool) -> list[Value]:
    order = layers.argsort(x, dim, descending)
    return [indexing.gather_elements(x, order, dim), order]


def _top(site: Site, x: Value, count: Any, dim: int, largest: bool) -> list[Value]:
    order = layout.slice_axis(layers.argsort(x, dim, largest), dim, 0, count)
    return [indexing.gather_elements(x, order, dim), order]


CONVERTERS: dict[str, Converter] = {
    **{op: functools.partial(_reduce, op) for op in ("sum", "mean", "prod")},
    **each("amax max.default", functools.partial(_reduce, "max")),
    **each("amin min.default", functools.partial(_reduce, "min")),
    "any": functools.partial(_test, "max"),
    "all": functools.partial(_test, "min"),
    **{op: functools.partial(_position, op) for op in ("argmax", "argmin")},
    **{f"{op}.dim": functools.partial(_extreme, op) for op in ("max", "min")},
    "var.correction": _variance,
    "std.correction": _deviation,
    "var_mean.correction": _moments,
    "cumsum": lambda site, x, dim: layers.cumsum(site.tensor(x), dim, False),
    "cumprod": _cumulative_product,
    "sort": _sort,
    "topk": _top,
}

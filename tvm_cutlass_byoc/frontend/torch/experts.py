"""Mixtures of experts: each row is multiplied by the matrix that an index picks for it."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from ..tracing import indexing, layers, layout
from ..tracing.elementwise import apply, where
from ..tracing.values import Value, constant
from .sites import Converter, Site, each


@contextlib.contextmanager
def experts_by_index(model: torch.nn.Module) -> Iterator[None]:
    """Within this, transformers' experts index their weights, and neither loop nor sort.

    Run as it is, that would copy a matrix for each row. `route_experts` makes it a grouped GEMM.
    """
    configs = (getattr(part, "config", None) for part in model.modules())
    with contextlib.ExitStack() as patches:
        for config in {id(one): one for one in configs}.values():
            if hasattr(config, setting := "_experts_implementation_internal"):
                patches.enter_context(mock.patch.object(config, setting, "batched_mm"))
        yield


def _grouped_matmul(site: Site, x: Value, weights: Value, offs: Value | None = None) -> Value:
    """PyTorch leaves the rows past the last end undefined. Here they are zeros."""
    if offs is None:
        return layers.matmul(x, weights)
    if (len(x.shape), len(weights.shape)) != (2, 3):
        raise ValueError("its offsets must cut the rows of a matrix, with a weight for each group")
    count, groups = x.shape[0], weights.shape[0]
    is_before = apply("less", indexing.along(0, 2, count), site.tensor(offs, "int64"))
    later = where(is_before, indexing.along(1, 2, groups), constant(groups - 1, "int64"))
    chosen = indexing.take(weights, layers.reduce("min", later, [1], False), 0, "clip")
    product = layout.squeeze(layers.matmul(layout.expand_dims(x, [1]), chosen), [1])
    return where(layout.slice_axis(is_before, 1, groups - 1, groups), product, site.tensor(0))


def _histogram(site: Site, x: Value, bins: int, min: float, max: float) -> Value:
    if min >= max:
        raise ValueError("its range depends on the data; pass min and max")
    x = site.tensor(layout.reshape(x, [-1, 1]), "float64" if x.dtype == "float64" else "float32")
    scaled = apply("divide", apply("multiply", apply("subtract", x, min), bins), max - min)
    own_bin = site.tensor(apply("minimum", apply("floor", scaled), bins - 1), "int64")
    is_inside = apply("logical_and", apply("greater_equal", x, min), apply("less_equal", x, max))
    hits = apply("logical_and", is_inside, apply("equal", own_bin, indexing.along(1, 2, bins)))
    return layers.reduce("sum", site.tensor(hits, "int64"), [0], False)


CONVERTERS: dict[str, Converter] = {
    # transformers has an op of its own for the types that PyTorch's does not take.
    **each("_grouped_mm transformers_grouped_mm_fallback", _grouped_matmul),
    "histc": _histogram,
}

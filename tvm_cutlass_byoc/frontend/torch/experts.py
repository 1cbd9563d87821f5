"""Mixtures of experts: each row is multiplied by the matrix that an index picks for it."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ..tracing import indexing, layers, layout
from ..tracing.elementwise import apply, where
from ..tracing.values import Value, constant
from .sites import Converter, Site, each

_COPIES = ("_to_copy", "convert_element_type", "clone", "view", "_unsafe_view", "reshape")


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

    def product(ids: Value) -> Value:
        matrices = indexing.take(weights, ids, 0, "clip")
        return layout.squeeze(layers.matmul(layout.expand_dims(x, [1]), matrices), [1])

    if (ids := _counted_ids(site, groups)) and ids.shape == (count,):
        return product(ids)
    is_before = apply("less", indexing.along(0, 2, count), site.tensor(offs, "int64"))
    later = where(is_before, indexing.along(1, 2, groups), constant(groups - 1, "int64"))
    is_grouped = layout.slice_axis(is_before, 1, groups - 1, groups)
    return where(is_grouped, product(layers.reduce("min", later, [1], False)), site.tensor(0))


def _counted_ids(site: Site, groups: Any) -> Value | None:
    """Each row's group, where the offsets are `cumsum(histc(sort(ids of a topk)))`."""
    totals = _made_by(site.node.all_input_nodes[-1], "cumsum")
    counts = totals and _made_by(totals.args[0], "histc")
    ordered = counts and _made_by(counts.args[0], "sort", field=0)
    top = ordered and _made_by(ordered.args[0], "topk", field=1)
    if not top or counts.args[1:] != (groups, 0, groups - 1):
        return None
    ids, order = site.values[ordered]
    widths = site.values[top.args[0]].shape
    is_within = len(top.args) < 3 or top.args[2] in (-1, len(widths) - 1)
    return ids if is_within and widths[-1] == groups and not order.attrs["descending"] else None


def _made_by(node: Any, name: str, field: int | None = None) -> Any:
    """The op of that name which gives `node`, or gives it as that field. Copies are passed over."""
    while _op_name(node) in _COPIES and node.meta["val"].element_size() >= 4:
        node = node.args[0]
    if field is not None:
        if node.target is not operator.getitem or node.args[1] != field:
            return None
        node = node.args[0]
    return node if _op_name(node) == name else None


def _op_name(node: torch.fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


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

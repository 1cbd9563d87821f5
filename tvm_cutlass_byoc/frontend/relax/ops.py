"""Relax ops that no frontend of ours emits, spelt as the frontends spell them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax

from ...errors import CutlassError
from ...graph import Graph, Node, map_regions, relax_ir
from ..tracing import layers, layout, windows
from ..tracing.dimensions import SameSize, SizeSymbol
from ..tracing.einsum import einsum
from ..tracing.elementwise import cast
from ..tracing.source import MALFORMED
from ..tracing.to_relax import to_relax
from ..tracing.values import Tensor, Value
from . import images


def with_known_ops(function: relax.Function) -> relax.Function:
    def is_foreign(value: relax.Expr) -> bool:
        return relax_ir.op_name(value) in CONVERTERS

    if not any(is_foreign(binding.value) for binding in relax_ir.bindings(function.body)):
        return function
    return map_regions(function, _respell, only=is_foreign)


def _respell(graph: Graph) -> None:
    graph.roots = [_traced(graph, node) or node for node in graph.roots]


def _traced(graph: Graph, node: Node) -> Node | None:
    operands = [x for arg in node.args for x in (arg.args if arg.op == "tuple" else [arg])]
    shapes = [operands.pop().expr.values] if isinstance(operands[-1].expr, relax.ShapeExpr) else []
    if not all(x.is_tensor for x in operands):
        return None
    symbol = functools.cache(lambda size: SizeSymbol.create("size", 0, None))
    inputs = {
        f"x{number}": Tensor(
            "input", (), tuple(n if isinstance(n, int) else symbol(n) for n in x.shape), x.dtype
        )
        for number, x in enumerate(operands)
    }
    try:
        counts = ([*map(int, shape)] for shape in shapes)
        results = CONVERTERS[node.op](node.attrs, *inputs.values(), *counts)
        traced, _ = to_relax(inputs, results, [], always_tuple=True)
    except (*MALFORMED, SameSize, CutlassError):
        return None  # TVM keeps the op, and `explain` says so.
    olds = [node] if node.is_tensor else [graph.item(node, n) for n in range(len(results))]
    fields = graph.inline(traced["main"], operands).args
    news = [graph.reshape(new, old.shape) for new, old in zip(fields, olds, strict=True)]
    return news[0] if node.is_tensor else graph.call(relax.Tuple, news)


def _conv1d(attrs: Any, x: Value, filters: Value) -> Sequence[Value]:
    x = layout.rearranged(x, attrs.data_layout, "NCW")
    filters = layout.rearranged(filters, attrs.kernel_layout, "OIW")
    fields = (*attrs.strides, *attrs.padding, *attrs.dilation)
    window = windows.Window(filters.shape[2], *map(int, fields))
    out_dtype = str(attrs.out_dtype or "") or None
    y = windows.convolution(x, filters, None, [window], int(attrs.groups), out_dtype)
    return [layout.rearranged(y, "NCW", attrs.out_layout)]


def _transposed_convolution(attrs: Any, x: Value, filters: Value) -> Sequence[Value]:
    rank, dtype = len(attrs.strides), str(attrs.out_dtype or "") or x.dtype
    sides = "DHW"[-rank:]
    x = layout.rearranged(cast(x, dtype), attrs.data_layout, f"NC{sides}")
    filters = layout.rearranged(cast(filters, dtype), attrs.kernel_layout, f"IO{sides}")
    fields = attrs.strides, attrs.padding[:rank], attrs.padding[rank:], attrs.dilation
    kernel = windows.sliding(filters.shape[2:], *([*map(int, each)] for each in fields))
    kernel = windows.transposed_windows(kernel, [*map(int, attrs.output_padding)])
    y = windows.transposed_convolution(x, filters, None, kernel, int(attrs.groups))
    return [layout.rearranged(y, f"NC{sides}", attrs.out_layout)]


def _batch_norm(
    attrs: Any, x: Value, gain: Value, shift: Value, *moments: Value
) -> Sequence[Value]:
    if attrs.training:
        raise ValueError("it finds its own statistics")
    statistics = gain if attrs.scale else None, shift if attrs.center else None, *moments
    return [layers.batch_norm(x, statistics, int(attrs.axis), attrs.epsilon), *moments]


CONVERTERS: dict[str, Callable[..., Sequence[Value]]] = {
    "einsum": lambda attrs, *operands: [einsum(str(attrs.subscripts), operands)],
    "nn.batch_norm": _batch_norm,
    "nn.conv1d": _conv1d,
    **{f"nn.conv{rank}d_transpose": _transposed_convolution for rank in (1, 2, 3)},
}
CONVERTERS |= images.CONVERTERS

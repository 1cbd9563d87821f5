"""Reads a matmul, with its epilogue and any moments of its rows, as a workload."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..graph import Node
from ..workloads import (
    Declined,
    Gemm,
    GroupedGemm,
    Index,
    Moments,
    QuantizedGemm,
    Signature,
    Size,
    Source,
    Step,
    View,
)
from ..workloads.dtypes import DTYPES
from ..workloads.gemm import ACCUMULATORS, contiguous_axis
from ..workloads.sizes import ONE, ZERO, Shape
from ..workloads.views import COLUMN, ROW, to_four_axes
from .operands import Operands, TreeBuilder, is_row_lookup, outputs_of


def read_matmul(operands: Operands, node: Node, results: Sequence[Node]) -> Gemm:
    a, b = map(operands.view, node.args)
    return _read_product(operands, node, results, a, b)


def read_quantized_matmul(operands: Operands, node: Node, results: Sequence[Node]) -> Gemm:
    a, packed, *scales = map(operands.view, node.args)
    if packed.dtype != "int8" or not packed.is_whole:
        raise Declined("its weights are not one contiguous tensor")
    has_rows = all(view.is_aligned(len(view.shape) - 1, 1) for view in (a, *scales))
    if a.dtype != node.args[0].dtype or not has_rows:
        raise Declined("its activations or its scales are not contiguous rows of their own type")
    if any(each.dtype != a.dtype for each in scales):
        raise Declined("its scales have another type than its activations")
    decoded = View.whole(packed.buffer, a.dtype, (a.shape[-1], operands.shape(node)[-1]))
    gemm = _read_product(operands, node, results, a, decoded)
    fields: dict[str, Any] = vars(gemm) | {"b": replace(gemm.b, dtype=packed.dtype)}
    by_group = scales[0].with_unit_axis(0).with_unit_axis(0) if scales else None
    return QuantizedGemm(**fields, bits=node.attrs, scales=by_group)


def read_grouped_matmul(operands: Operands, node: Node, results: Sequence[Node]) -> Gemm:
    weights, ends = map(operands.view, node.args[1:])
    a, picked = _rows_of(operands, node.args[0])
    if not ends.is_aligned(0, 1) or ends.dtype not in ("int32", "int64"):
        raise Declined("its offsets are not a contiguous vector of int32 or int64")
    tables = [each for each in operands.nodes_behind(results) if each.op == "by_group"]
    if any(each.args[1] is not node.args[2] for each in tables):
        raise Declined("its epilogue reads a table by other groups")
    vectors = {each: operands.view(each.args[0]).with_unit_axis(1) for each in tables}
    b = weights.permute((0, 2, 1))
    gemm = _read_product(operands, node, results, a, b, ends.shape, vectors)
    if (gemm.batch, gemm.m) != (ends.shape[0], a.shape[0]):
        raise Declined("its groups share one matrix and one row")
    return GroupedGemm(**vars(gemm), ends=ends.as_rows(), picked=picked)


def _rows_of(operands: Operands, x: Node) -> tuple[View, Source | None]:
    """A grouped matmul's rows, and the table that they are looked up in, if its region has that."""
    if operands.is_argument(x) or not is_row_lookup(x):
        return operands.view(x), None
    table, numbers = map(operands.view, x.args)
    if numbers.dtype != "int32" or x.attrs.mode == "wrap" or not table.is_aligned(1, 1):
        raise Declined("its rows are not looked up by clamped int32 in a table of whole rows")
    shape = operands.shape(x)
    index = Index(numbers.select([None, None, 0, None]).broadcast((ONE, ONE, *shape)), ROW)
    # A table of one row has no stride there, and A must have one.
    pitch = shape[1] if table.strides[0] == ZERO else table.strides[0]
    rows = replace(table, shape=shape, strides=(ZERO if shape[0] == ONE else pitch, ONE))
    return rows, Source(table.select([None, None, 0, 1]), (index,))


def _read_product(
    operands: Operands,
    node: Node,
    results: Sequence[Node],
    a: View,
    b: View,
    groups: Shape = (),
    by_group: Mapping[Node, View] = {},
) -> Gemm:
    """`groups` is a leading axis that the result lacks, along which B and `by_group` move."""
    # A pair's products are the items that the results read.
    items = (n for n in operands.nodes_behind(results) if n.op == "item" and n.args[0] is node)
    products = {node: 0} if node.is_tensor else {item: item.expr.index for item in items}
    first = next(iter(products))
    accumulator = accumulator_of(a, b, operands.dtype(first))

    shape = operands.shape(first)
    tree = TreeBuilder(operands, (*groups, *shape))
    anchors = [tree.add(Step("anchor", accumulator, value=n)) for n in range(2 - node.is_tensor)]
    for each, number in products.items():
        add_product(tree, each, accumulator, anchors[number])
    # The last results may be the scale of A's rows, and then their mean.
    moments = {
        result: View.whole(buffer, "float32", operands.shape(result))
        for buffer, result in enumerate(results, start=operands.count)
        if result.op == "item" and result.args[0].op == "moments"
    }
    tree.stored, results = {**moments, **by_group}, results[: len(results) - len(moments)]
    steps = [tree.read(result) for result in results]
    moment_views = [view.broadcast(shape) for view in moments.values()]
    written = (view.broadcast((*groups, *shape)) for view in outputs_of(operands, results, shape))
    others = [*moment_views, *tree.views, *written]

    # A vector is a matrix with one row or one column, which the result lacks.
    if len(b.shape) == 1:
        b, others = b.with_unit_axis(1), [v.with_unit_axis(len(v.shape)) for v in others]
    if len(a.shape) == 1:
        a, others = a.with_unit_axis(0), [v.with_unit_axis(len(v.shape) - 1) for v in others]
    *batch, m, n = others[-1].shape
    k, n = a.shape[-1], n * Size(len(anchors))
    a, b = a.broadcast((*batch, m, k)), b.broadcast((*batch, k, n))
    # Seen from the result's axes, B is one column that all rows share.
    column = replace(b, shape=a.shape, strides=(*b.strides[:-2], ZERO, b.strides[-2]))
    a, column, *others = to_four_axes([a, column, *others], shared_by_rows=1)
    b = replace(
        b,
        shape=(*column.shape[:ROW], n, k),
        strides=(*column.strides[:ROW], b.strides[-1], b.strides[-2]),
    )
    if not all(map(_is_matrix, (a, b))):
        raise Declined("an operand is contiguous along neither axis")
    sources, outputs = others[len(moments) : -len(results)], others[-len(results) :]
    found = None
    if moments:
        epsilon, subtracts_mean = next(iter(moments)).args[0].attrs
        mean = others[1] if len(moments) > 1 else None
        found = Moments(others[0], mean, epsilon, subtracts_mean)
    epilogue = tree.build(steps, sources)
    return Gemm(Signature(()), tuple(outputs), a, b, epilogue, found, len(anchors) > 1)


def accumulator_of(a: View, b: View, result: str) -> str:
    accumulator = ACCUMULATORS.get((a.dtype, b.dtype))
    if accumulator is None:
        raise Declined(f"no kernel multiplies {a.dtype} by {b.dtype}")
    wanted, summed = DTYPES[result], DTYPES[accumulator]
    if wanted.is_float != summed.is_float or wanted.bytes > summed.bytes:
        raise Declined(f"kernels sum {a.dtype} in {accumulator}, not in {result}")
    return accumulator


def add_product(tree: TreeBuilder, node: Node, accumulator: str, anchor: int | None = None) -> None:
    """Makes `node` stand for the sums: a new anchor of the tree, or the one at a given step."""
    step = tree.add(Step("anchor", accumulator)) if anchor is None else anchor
    wraps = not DTYPES[node.dtype].is_float and node.dtype != accumulator
    tree.steps_of[node] = tree.add(Step("astype", node.dtype, (step,))) if wraps else step


def _is_matrix(operand: View) -> bool:
    along = contiguous_axis(operand)
    across = ROW + COLUMN - along
    return ZERO in operand.shape or (
        operand.is_aligned(along, 1)
        and (operand.shape[across] == ONE or operand.strides[across] != ZERO)
    )

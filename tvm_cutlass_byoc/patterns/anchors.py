"""The pattern table: the ops that a kernel is built round, and how each becomes a Workload."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..graph import Node
from ..rewrites import quantized
from ..rewrites.ops import ATTENTIONS, VAR_LEN_ATTENTION, is_last_axis, under
from ..workloads import (
    Attention,
    Declined,
    Gemm,
    Moments,
    Norm,
    QuantizedGemm,
    Rotary,
    Signature,
    Size,
    Step,
    View,
    Workload,
)
from ..workloads.gemm import contiguous_axis
from ..workloads.norm import MAX_WIDTH
from ..workloads.sizes import ONE, ZERO, product
from ..workloads.views import COLUMN, ROW, to_four_axes
from .attention import read_attention
from .convolution import POOLS, read_convolution, read_pool
from .operands import RESHAPES, Operands, TreeBuilder, is_float8_cast, outputs_of
from .products import accumulator_of, add_product

# A reader takes the anchor and the region's results. The caller fills the signature in.
Reader = Callable[[Operands, Node, Sequence[Node]], Workload]
_UNSIGNED = Signature(())


@dataclass(frozen=True)
class Anchor:
    read: Reader
    has_prologue: bool = False
    has_epilogue: bool = True
    writes_float8: bool = False  # With no epilogue, it can still round its one result to fp8.


def read_region(
    anchor: Node,
    arguments: Sequence[Node],
    results: Sequence[Node],
    lows: Mapping[str, int],
    highs: Mapping[str, int],
) -> Workload:
    """What takes `arguments` to `results`. Raises Declined if no kernel can."""
    operands = Operands(arguments, results)
    buffers = tuple(map(operands.buffer, (*arguments, *results)))
    signature = Signature(buffers, operands.symbols(lows, highs))
    for symbol in range(len(signature.symbols)):
        signature.locate(symbol)
    # Outputs are contiguous, so a reshape of one changes nothing that a kernel sees.
    computed = [under(result, *RESHAPES) for result in results]
    return replace(ANCHORS[anchor.op].read(operands, anchor, computed), signature=signature)


def _read_matmul(operands: Operands, node: Node, results: Sequence[Node]) -> Gemm:
    return _read_product(operands, node, results, *map(operands.view, node.args))


def _read_quantized_matmul(operands: Operands, node: Node, results: Sequence[Node]) -> Gemm:
    a, packed, *scales = map(operands.view, node.args)
    if packed != View.whole(packed.buffer, "int8", packed.shape):
        raise Declined("its weights are not one contiguous tensor")
    if a.dtype != node.args[0].dtype or not all(
        v.is_aligned(len(v.shape) - 1, 1) for v in (a, *scales)
    ):
        raise Declined("its activations or its scales are not contiguous rows of their own type")
    if any(each.dtype != a.dtype for each in scales):
        raise Declined("its scales have another type than its activations")
    decoded = View.whole(packed.buffer, a.dtype, (a.shape[-1], operands.shape(node)[-1]))
    gemm = _read_product(operands, node, results, a, decoded)
    fields: dict[str, Any] = vars(gemm) | {"b": replace(gemm.b, dtype=packed.dtype)}
    by_group = scales[0].with_unit_axis(0).with_unit_axis(0) if scales else None
    return QuantizedGemm(**fields, bits=node.attrs, scales=by_group)


def _read_product(
    operands: Operands, node: Node, results: Sequence[Node], a: View, b: View
) -> Gemm:
    # A pair's products are the items that the results read.
    items = (n for n in operands.nodes_behind(results) if n.op == "item" and n.args[0] is node)
    products = {node: 0} if node.is_tensor else {item: item.expr.index for item in items}
    first = next(iter(products))
    accumulator = accumulator_of(a, b, operands.dtype(first))

    shape = operands.shape(first)
    tree = TreeBuilder(operands, shape)
    anchors = [tree.add(Step("anchor", accumulator, value=n)) for n in range(2 - node.is_tensor)]
    for each, number in products.items():
        add_product(tree, each, accumulator, anchors[number])
    # The last results may be the scale of A's rows, and then their mean.
    moments = {
        result: View.whole(buffer, "float32", operands.shape(result))
        for buffer, result in enumerate(results, start=operands.count)
        if result.op == "item" and result.args[0].op == "moments"
    }
    tree.stored, results = moments, results[: len(results) - len(moments)]
    steps = [tree.read(result) for result in results]
    moment_views = [view.broadcast(shape) for view in moments.values()]
    others = [*moment_views, *tree.views, *outputs_of(operands, results, shape)]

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
    rows = operands.view(next(iter(moments)).args[0].args[0]).broadcast(a.shape) if moments else a
    a, column, rows, *others = to_four_axes([a, column, rows, *others], shared_by_rows=1)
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
        found = Moments(others[0], mean, epsilon, subtracts_mean, None if rows == a else rows)
    return Gemm(
        _UNSIGNED, tuple(outputs), a, b, tree.build(steps, sources), found, len(anchors) > 1
    )


def _is_matrix(operand: View) -> bool:
    along = contiguous_axis(operand)
    across = ROW + COLUMN - along
    return ZERO in operand.shape or (
        operand.is_aligned(along, 1)
        and (operand.shape[across] == ONE or operand.strides[across] != ZERO)
    )


def _read_attention(operands: Operands, node: Node, results: Sequence[Node]) -> Attention:
    if len(results) != 1 or not (results[0] is node or is_float8_cast(results[0], node)):
        raise Declined("attention takes no epilogue")
    (output,) = outputs_of(operands, results, operands.shape(node))
    return read_attention(operands, node, output)


def _read_norm(operands: Operands, node: Node, results: Sequence[Node]) -> Norm:
    shape, dtype = operands.shape(node), operands.dtype(node)
    if not is_last_axis(node.attrs.axes, node.rank):
        raise Declined("only the last axis can be normalized")
    if shape[-1].symbols or not 0 < shape[-1].coefficient <= MAX_WIDTH:
        raise Declined(f"the width must be static, and at most {MAX_WIDTH}")
    if dtype not in ("float16", "bfloat16", "float32"):
        raise Declined(f"no norm kernel takes {dtype}")

    before, after = TreeBuilder(operands, shape), TreeBuilder(operands, shape)
    rows = before.read(node.args[0])
    step = after.add(Step("anchor", dtype))
    is_layer_norm = node.op == "nn.layer_norm"
    if is_layer_norm and not (node.attrs.scale and node.attrs.center):
        # TVM's own lowering ignores these flags, so their meaning is not settled.
        raise Declined("the norm has center or scale switched off")
    for op, argument in zip(("multiply", "add"), node.args[1:], strict=False):
        step = after.add(Step(op, dtype, (step, after.read(argument))))
    after.steps_of[node] = step
    steps = [after.read(result) for result in results]

    views = to_four_axes([*before.views, *after.views, *outputs_of(operands, results, shape)])
    first, last = len(before.views), len(views) - len(results)
    trees = before.build([rows], views[:first]), after.build(steps, views[first:last])
    return Norm(_UNSIGNED, tuple(views[last:]), *trees, node.attrs.epsilon, is_layer_norm)


def _read_rotary(operands: Operands, node: Node, results: Sequence[Node]) -> Rotary:
    (output,) = outputs_of(operands, results, operands.shape(node))
    rows, table, *gain = map(operands.view, node.args)
    if any(
        view != View.whole(view.buffer, view.dtype, view.shape) for view in (rows, table, *gain)
    ):
        raise Declined("an operand is not contiguous")

    def by_token(view: View) -> View:
        return view.reshape((ONE, ONE, product(view.shape[:-1]), view.shape[-1]))

    views = by_token(rows), by_token(table), by_token(gain[0]) if gain else None
    return Rotary(_UNSIGNED, (by_token(output),), *views, node.attrs)


MATMULS = ("matmul", "paired_matmul")
ANCHORS = {
    **dict.fromkeys(MATMULS, Anchor(_read_matmul)),
    quantized.OP: Anchor(_read_quantized_matmul),
    "nn.conv2d": Anchor(read_convolution),
    **dict.fromkeys(POOLS, Anchor(read_pool)),
    "rotary": Anchor(_read_rotary, has_epilogue=False),
    **dict.fromkeys(
        (*ATTENTIONS, VAR_LEN_ATTENTION, "masked_attention"),
        Anchor(_read_attention, has_epilogue=False, writes_float8=True),
    ),
    "nn.layer_norm": Anchor(_read_norm, has_prologue=True),
    "nn.rms_norm": Anchor(_read_norm, has_prologue=True),
}

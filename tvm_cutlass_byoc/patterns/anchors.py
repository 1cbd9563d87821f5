"""The pattern table: the ops that a kernel is built round, and how each becomes a Workload."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import relax

from ..workloads import Attention, Declined, Gemm, Moments, Norm, Signature, Step, View, Workload
from ..workloads.attention import MAX_HEAD_SIZE
from ..workloads.dtypes import DTYPES
from ..workloads.gemm import ACCUMULATORS, contiguous_axis
from ..workloads.norm import MAX_WIDTH
from ..workloads.sizes import ONE, ZERO, Shape
from ..workloads.views import COLUMN, INNER, OUTER, ROW, to_four_axes
from . import ir
from .body import Body, TreeBuilder
from .moments import read_moment

# A reader takes the anchor and the partition's results. The caller fills the signature in.
Reader = Callable[[Body, relax.Call, Sequence[relax.Expr]], Workload]
_UNSIGNED = Signature(())


@dataclass(frozen=True)
class Anchor:
    read: Reader
    has_prologue: bool = False
    has_epilogue: bool = True


def _read_matmul(body: Body, call: relax.Call, results: Sequence[relax.Expr]) -> Gemm:
    a, b = map(body.view, call.args)
    accumulator = ACCUMULATORS.get((a.dtype, b.dtype))
    if accumulator is None:
        raise Declined(f"no kernel multiplies {a.dtype} by {b.dtype}")
    wanted, summed = DTYPES[body.dtype(call)], DTYPES[accumulator]
    if wanted.is_float != summed.is_float or wanted.bytes > summed.bytes:
        raise Declined(f"kernels sum {a.dtype} in {accumulator}, not in {ir.dtype(call)}")

    shape = body.shape(call)
    tree = TreeBuilder(body, shape)
    step = tree.add(Step("anchor", accumulator))
    if not wanted.is_float and wanted != summed:
        step = tree.add(Step("astype", ir.dtype(call), (step,)))
    tree.define(call, step)
    moments, epsilon = _moments(body, call, results)
    results = results[: len(results) - len(moments)]
    for moment, view in moments.items():
        tree.define_source(moment, view)
    steps = [tree.read(result) for result in results]
    moment_views = [view.broadcast(shape) for view in moments.values()]
    others = [*moment_views, *tree.views, *_outputs(body, results, shape)]

    # A vector is a matrix with one row or one column, which the result lacks.
    if len(b.shape) == 1:
        b, others = b.with_unit_axis(1), [v.with_unit_axis(len(v.shape)) for v in others]
    if len(a.shape) == 1:
        a, others = a.with_unit_axis(0), [v.with_unit_axis(len(v.shape) - 1) for v in others]
    *batch, m, n = others[-1].shape
    k = a.shape[-1]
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
    found = (
        Moments(others[0], others[1] if len(moments) > 1 else None, epsilon) if moments else None
    )
    return Gemm(_UNSIGNED, tuple(outputs), a, b, tree.build(steps, sources), found)


def _moments(
    body: Body, matmul: relax.Call, results: Sequence[relax.Expr]
) -> tuple[dict[relax.Expr, View], float]:
    """The last results, if they are the scale of A's rows and perhaps their mean; and epsilon."""
    views, epsilons = {}, []
    for buffer, result in enumerate(results, start=len(body.parameters)):
        if moment := read_moment(result, body.resolve):
            if not moment.matrix.same_as(body.resolve(matmul.args[0])):
                raise Declined("it finds the moments of another matrix than its left operand")
            views[result] = View.whole(buffer, "float32", body.shape(result))
            epsilons.append(moment.epsilon)
    is_last = all(result in views for result in results[len(results) - len(views) :])
    kinds = [epsilon is None for epsilon in epsilons]
    if not is_last or len(views) == len(results) or kinds not in ([], [False], [False, True]):
        raise Declined("its results do not end with the scale of the rows, and then their mean")
    return views, next(iter(epsilons), None) or 0.0


def _is_matrix(operand: View) -> bool:
    along = contiguous_axis(operand)
    across = ROW + COLUMN - along
    return ZERO in operand.shape or (
        operand.is_aligned(along, 1)
        and (operand.shape[across] == ONE or operand.strides[across] != ZERO)
    )


def _read_attention(body: Body, call: relax.Call, results: Sequence[relax.Expr]) -> Attention:
    if len(results) != 1 or not body.resolve(results[0]).same_as(call):
        raise Declined("attention takes no epilogue")
    (output,) = _outputs(body, results, body.shape(call))
    views = [*map(body.view, call.args[:3]), output]
    query, key, value, output = (view.permute((OUTER, ROW, INNER, COLUMN)) for view in views)
    limit = MAX_HEAD_SIZE.get(output.dtype)
    if limit is None or any(view.dtype != output.dtype for view in views):
        raise Declined(f"attention kernels take one of {', '.join(MAX_HEAD_SIZE)} throughout")
    heads = query.shape[COLUMN], value.shape[COLUMN]
    if any(head.symbols or not 0 < head.coefficient <= limit for head in heads):
        raise Declined(f"the head size must be static, and at most {limit} in {output.dtype}")
    if not all(view.is_aligned(COLUMN, 1) for view in views):
        raise Declined("a head's features are not contiguous")
    if call.attrs.window_size is not None:
        raise Declined("no kernel has a sliding window")
    if call.attrs.causal_mask not in (None, "TopLeft", "BottomRight"):
        raise Declined(f"the causal mask {call.attrs.causal_mask!r} is unknown")
    bias = None
    if len(call.args) > 3 and call.args[3].ty.ndim == 4:
        bias = body.view(call.args[3]).broadcast((*query.shape[:COLUMN], key.shape[ROW]))
    elif ir.op_name(call) == "nn.attention_bias":
        raise Declined("the bias must have four axes")
    default_scale = 1 / math.sqrt(heads[0].coefficient)
    scale = default_scale if call.attrs.scale is None else call.attrs.scale.value
    causal = call.attrs.causal_mask and str(call.attrs.causal_mask)
    return Attention(_UNSIGNED, (output,), query, key, value, bias, scale, causal)


def _read_norm(body: Body, call: relax.Call, results: Sequence[relax.Expr]) -> Norm:
    shape, dtype = body.shape(call), body.dtype(call)
    if [int(axis) % len(shape) for axis in call.attrs.axes] != [len(shape) - 1]:
        raise Declined("only the last axis can be normalized")
    if shape[-1].symbols or not 0 < shape[-1].coefficient <= MAX_WIDTH:
        raise Declined(f"the width must be static, and at most {MAX_WIDTH}")
    if dtype not in ("float16", "bfloat16", "float32"):
        raise Declined(f"no norm kernel takes {dtype}")

    before, after = TreeBuilder(body, shape), TreeBuilder(body, shape)
    rows = before.read(call.args[0])
    step = after.add(Step("anchor", dtype))
    is_layer_norm = ir.op_name(call) == "nn.layer_norm"
    if is_layer_norm and not (call.attrs.scale and call.attrs.center):
        # TVM's own lowering ignores these flags, so their meaning is not settled.
        raise Declined("the norm has center or scale switched off")
    for op, argument in zip(("multiply", "add"), call.args[1:], strict=False):
        step = after.add(Step(op, dtype, (step, after.read(argument))))
    after.define(call, step)
    steps = [after.read(result) for result in results]

    views = to_four_axes([*before.views, *after.views, *_outputs(body, results, shape)])
    first, last = len(before.views), len(views) - len(results)
    trees = before.build([rows], views[:first]), after.build(steps, views[first:last])
    return Norm(_UNSIGNED, tuple(views[last:]), *trees, call.attrs.epsilon, is_layer_norm)


def _outputs(body: Body, results: Sequence[relax.Expr], shape: Shape) -> list[View]:
    if any(body.shape(result) != shape for result in results):
        raise Declined("its epilogue broadcasts the result")
    buffers = enumerate(results, start=len(body.parameters))
    return [View.whole(buffer, body.dtype(result), shape) for buffer, result in buffers]


ANCHORS = {
    "matmul": Anchor(_read_matmul),
    "nn.attention": Anchor(_read_attention, has_epilogue=False),
    "nn.attention_bias": Anchor(_read_attention, has_epilogue=False),
    "nn.layer_norm": Anchor(_read_norm, has_prologue=True),
    "nn.rms_norm": Anchor(_read_norm, has_prologue=True),
}

"""Reads a reduction with its trees, or a tree alone, as a workload."""

import math
from collections.abc import Sequence

from ..graph import HALVES, Node
from ..graph.ops import NORMS, is_last_axis
from ..workloads import Declined, Norm, Reduction, Signature, Size, Step, Tree, View
from ..workloads.reduction import MAP, MAX_GROUP, MAX_WIDTH, STATISTICS
from ..workloads.sizes import ONE, ZERO, Shape, product
from ..workloads.views import COLUMN, ROW, to_common_axes
from .access import Access, Move, Moves
from .operands import Operands, TreeBuilder, outputs_of

_LONGEST_ROW = 1 << 30  # Kernels count columns in an int.
_NO_TREE = Tree((), (), ())


def is_reduction(node: Node) -> bool:
    return node.op.removeprefix("nn.") in STATISTICS


def is_short_norm(node: Node) -> bool:
    """Whether it is a norm whose rows fit in registers. Those are anchors of their own."""
    if node.op not in NORMS or not is_last_axis(node.attrs.axes, node.rank):
        return False
    return isinstance(node.shape[-1], int) and 0 < node.shape[-1] <= MAX_WIDTH


def read_map(operands: Operands, results: Sequence[Node], slot: Moves = ()) -> Reduction:
    """`slot` picks the part of the results that is computed."""
    tree, steps, outputs = _epilogue(operands, results, slot)
    views = _with_short_rows(to_common_axes([*tree.loose_views, *outputs]), outputs[0].shape)
    axes: list[int | None] = [*range(len(views[0].shape))]
    if views[-1].strides[-1:] != (ONE,):
        axes.append(None)
    # A source that is contiguous along another axis is read down that one.
    across = (a for view in views for a, stride in enumerate(view.strides) if stride == ONE)
    turned = next((a for a in across if a != axes[-1] and not _is_small(views, a)), None)
    if turned is not None:
        axes.remove(turned)
        axes.insert(-1, turned)
    views = _in_four_axes(views, axes)
    count, (rows, width) = len(views) - len(outputs), views[-1].shape[ROW:]
    epilogue = tree.build(steps, views[:count])
    # A thread that stays in one row loads that row's indices once, and a resizing has eight.
    indices = [index.view for source in epilogue.sources for index in source.indices]
    is_resampled = len(indices) > 3 and all(view.strides[COLUMN] == ZERO for view in indices)
    stays = rows == ONE or (turned is None and (width.symbols or is_resampled))
    axis = COLUMN if stays else ROW
    return Reduction(Signature(()), tuple(views[count:]), _NO_TREE, epilogue, 0.0, MAP, axis)


def read_reduction(
    operands: Operands, node: Node, results: Sequence[Node], slot: Moves = ()
) -> Reduction:
    if node.dtype not in (*HALVES, "float32"):
        name = "norm" if node.op in NORMS else "reduction"
        raise Declined(f"no {name} kernel takes {node.dtype}")
    shape, reduced = operands.shape(node.args[0]), _reduced_axes(node)
    totals = tuple(ONE if axis in reduced else size for axis, size in enumerate(shape))
    before = TreeBuilder(operands, shape)
    value = before.read(node.args[0])
    after, steps, outputs = _epilogue(operands, results, slot, node)
    if not before.loose_views:
        raise Declined("it reduces a constant")

    # Two views of no buffer say where the statistic should be, and where the epilogue reads it.
    statistic = View.whole(-1, node.dtype, totals).broadcast(shape)
    is_normalized = node.op.startswith("nn.")
    anchor = View.whole(-1, node.dtype, shape) if is_normalized else statistic
    reads = [
        after.reach(Access(View.whole(-1, node.dtype, operands.shape(node))), moves)
        for moves in after.anchor_moves
    ]
    later = [*(read.view for read in reads), *after.loose_views, *outputs]
    keeps_shape = product(outputs[0].shape) == product(shape)
    if not keeps_shape:
        if is_normalized or product(outputs[0].shape) != product(totals):
            raise Declined("its epilogue broadcasts the result")
        later = [view.reshape(totals).broadcast(shape) for view in later]
    statistic, anchor, *views = to_common_axes([statistic, anchor, *before.loose_views, *later])
    first = len(before.loose_views)
    placed = views[first : first + len(reads)]
    if any(read.lookups for read in reads) or any(view != anchor for view in placed):
        raise Declined("its epilogue moves its values")
    del views[first : first + len(reads)]

    views, axis, group = _oriented(views, statistic, keeps_shape)
    if not keeps_shape:
        views[first:] = (view.slice(axis, ZERO, ONE) for view in views[first:])
    last, width = len(views) - len(outputs), views[-1].shape[COLUMN]
    trees = before.build([value], views[:first]), after.build(steps, views[first:last])
    is_short = axis == COLUMN and not width.symbols and 0 < width.coefficient <= MAX_WIDTH
    kind = Norm if keeps_shape and is_short else Reduction
    epsilon, op = getattr(node.attrs, "epsilon", 0.0), node.op.removeprefix("nn.")
    return kind(Signature(()), tuple(views[last:]), *trees, epsilon, op, axis, keeps_shape, group)


def _epilogue(
    operands: Operands, results: Sequence[Node], slot: Moves, anchor: Node | None = None
) -> tuple[TreeBuilder, list[int], list[View]]:
    """The tree, the steps that are its results, and the views that those are written to."""
    whole = outputs_of(operands, results, operands.shape(results[0]))
    outputs = [Access(view).moved(slot).view for view in whole]
    tree = TreeBuilder(operands, outputs[0].shape)
    if anchor:
        step = tree.add(Step("anchor", anchor.dtype))
        tree.steps_of[anchor] = _with_affine(operands, tree, anchor, step)
    return tree, [tree.read(result, slot) for result in results], outputs


def _with_affine(operands: Operands, tree: TreeBuilder, node: Node, step: int) -> int:
    """The step after a norm's gain and shift."""
    if node.op == "nn.layer_norm" and not (node.attrs.scale and node.attrs.center):
        # TVM's own lowering ignores these flags, so their meaning is in doubt.
        raise Declined("the norm has center or scale switched off")
    shape, axes = operands.shape(node), _reduced_axes(node)
    if node.op in NORMS and axes != sorted(axes):
        raise Declined("the norm's axes are out of order")
    aligned = tuple(size if axis in axes else ONE for axis, size in enumerate(shape))
    moves = Move(View.reshape, (aligned,)), Move(View.broadcast, (shape,))
    for (op, neutral), argument in zip((("multiply", 1), ("add", 0)), node.args[1:], strict=False):
        if argument.number != neutral:
            step = tree.add(Step(op, node.dtype, (step, tree.read(argument, moves))))
    return step


def _reduced_axes(node: Node) -> list[int]:
    rank = node.args[0].rank
    axes = node.attrs.axes if node.op in NORMS else node.attrs.axis
    axes = range(rank) if axes is None else [axes] if isinstance(axes, int) else axes
    if not len(axes):
        raise Declined("it has no axis to reduce")
    return [int(axis) % rank for axis in axes]


def _oriented(views: list[View], statistic: View, keeps_shape: bool) -> tuple[list[View], int, int]:
    """The views in four axes, the axis that is then reduced, and the columns of a group."""
    shape, lead, output = statistic.shape, views[0], views[-1]
    reduced: list[int | None] = [a for a, step in enumerate(statistic.strides) if step == ZERO]
    kept: list[int | None] = [axis for axis in range(len(shape)) if axis not in reduced]
    last = len(shape) - 1
    if keeps_shape and output.strides[-1:] not in ((), (ONE,)):
        raise Declined("its result is not contiguous along its last axis")
    if len(reduced) == 2 and keeps_shape and reduced[1] == last:
        # The columns of a group and the groups are one axis, as a group norm's channels are.
        group, has_groups = shape[last], last - 1 in kept
        if group.symbols or not 0 < group.coefficient <= MAX_GROUP:
            raise Declined(f"a group must have a static width of at most {MAX_GROUP}")
        if has_groups:
            merged = (*shape[: last - 1], shape[last - 1] * group)
            views, kept = [view.reshape(merged) for view in views], kept[:-1]
        return _in_four_axes(views, [*kept, reduced[0], last - has_groups]), ROW, group.coefficient
    if len(reduced) > 1:
        raise Declined("the axes that it reduces do not merge into one")
    if reduced and kept and (along := reduced[0]) is not None and (across := kept[-1]) is not None:
        is_down = across == last
        if not keeps_shape and ONE in (lead.strides[along], lead.strides[across]):
            is_down = lead.strides[across] == ONE
        if is_down and output.strides[across] == ONE:
            return _in_four_axes(views, [*kept[:-1], along, across]), ROW, 1
    return _in_four_axes(views, kept + (reduced or [None])), COLUMN, 1


def _in_four_axes(views: Sequence[View], axes: Sequence[int | None]) -> list[View]:
    if len(axes) > 4:
        raise Declined("its batch axes do not merge into two")
    return [view.select([*[None] * (4 - len(axes)), *axes]) for view in views]


def _is_small(views: Sequence[View], axis: int) -> bool:
    """Whether all that is contiguous along this axis repeats along the last, as scales do."""
    return all(view.strides[-1] == ZERO for view in views if view.strides[axis] == ONE)


def _with_short_rows(views: list[View], result: Shape) -> list[View]:
    """Cuts a last axis that could outgrow an int, at the result's own axes or at a power of two."""
    *others, width = views[0].shape or (ONE,)
    if not width.symbols and width.coefficient <= _LONGEST_ROW:
        return views
    ends = [product(result[axis:]) for axis in range(len(result))]
    cuts = [end for end in ends if not end.symbols and 1 < end.coefficient <= _LONGEST_ROW]
    cuts += [result[-1] if width.symbols else Size(math.gcd(width.coefficient, 1 << 20))]
    rows = width.divided_by(cuts[0])
    if len(others) >= 3 or rows in (None, ONE) or cuts[0] == ONE:
        return views
    return [view.reshape((*others, rows, cuts[0])) for view in views]

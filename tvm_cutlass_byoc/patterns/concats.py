"""Reads a concat as one part for each piece, which writes straight into its slice of the result."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..graph import Node
from ..workloads import (
    Concatenation,
    Declined,
    Depthwise,
    Gemm,
    GroupedGemm,
    Reduction,
    Signature,
    Size,
    Source,
    View,
    Workload,
)
from ..workloads.base import mapped
from ..workloads.dtypes import DTYPES
from ..workloads.sizes import ZERO, product
from ..workloads.views import COLUMN
from .access import Access, Move
from .operands import Operands, outputs_of
from .reductions import is_reduction, read_map, read_reduction

_MOST_OPERANDS = 320  # A launch has 32 KiB for its parameters.


def kernel_of(piece: Node) -> Node | None:
    """The kernel that gives this tensor and no other, if its results may be strided."""
    kernel = piece.args[0] if piece.op == "item" else piece
    if kernel.op != "kernel" or not isinstance(kernel.attrs, Gemm | Depthwise | Reduction):
        return None
    signature, is_grouped = kernel.attrs.signature, isinstance(kernel.attrs, GroupedGemm)
    count = len(signature.buffers) - len(kernel.args) - signature.has_workspace
    return kernel if count == 1 and signature.packing is None and not is_grouped else None


def read_swept(operands: Operands, results: Sequence[Node]) -> Workload:
    """A region with no anchor: a tree, which may hold one reduction or one concat."""
    concats = [node for node in operands.nodes_behind(results) if node.op == "concat"]
    if not concats:
        return _read_piece(operands, results, results, ())
    concat, parts = concats[0], list[Workload]()
    (output,) = outputs_of(operands, results[:1], operands.shape(concat))
    for slot, piece in operands.pieces(concat).items():
        kernel = None if operands.is_argument(piece) else kernel_of(piece)
        if kernel and list(results) == [concat]:
            parts.append(_in_place(operands, kernel, output, slot))
        else:
            own = [] if operands.is_argument(piece) else [piece]
            parts.append(_read_piece(operands, results, own, (slot,)))
    if not parts:
        raise Declined("it is empty")
    return Concatenation(Signature(()), (output,), tuple(parts))


def with_branches(workload: Workload) -> Workload:
    """Pieces that differ in their tensors alone, such as embedding bags, become one launch."""
    if not isinstance(workload, Concatenation):
        return workload
    alike: dict[Hashable, list[Reduction]] = defaultdict(list)
    others = []
    for piece, part in zip(workload.pieces, workload.parts, strict=True):
        if type(piece) is Reduction and isinstance(part, Reduction) and not part.may_split:
            code = mapped(piece, View, lambda view: (Source(view).kind, view.dtype))  # type: ignore
            alike[code, piece.shape].append(piece)
        else:
            others.append(piece)
    for group in alike.values():
        most = _MOST_OPERANDS // len(group[0].operands) or 1
        runs = (group[start : start + most] for start in range(0, len(group), most))
        others += (replace(first, branches=tuple(rest)) for first, *rest in runs)
    whole = replace(workload, pieces=tuple(others))
    return whole if len(others) > 1 else whole.parts[0]


def _read_piece(
    operands: Operands, results: Sequence[Node], own: Sequence[Node], slot: tuple[Move, ...]
) -> Workload:
    node = next(filter(is_reduction, operands.nodes_behind(own)), None)
    return (
        read_reduction(operands, node, results, slot) if node else read_map(operands, results, slot)
    )


def _in_place(operands: Operands, kernel: Node, output: View, slot: Move) -> Workload:
    """The kernel's workload on the call's buffers, with the pitch of the concat for its result."""
    axis, target = slot.arguments[0], Access(output).moved([slot]).view
    run, pitch = product(target.shape[axis:]), product(output.shape[axis:])
    symbols = [operands.symbol_number(each.name) for each in kernel.attrs.signature.symbols]
    alignment = max(16 // DTYPES[output.dtype].bytes, 8)
    if target.offset.coefficient % alignment or pitch.coefficient % alignment:
        raise Declined("a kernel would write a piece that is not aligned")

    def spaced(size: Size, stride: Size) -> Size:
        if stride == ZERO or run.divided_by(size * stride):
            return stride
        if runs := stride.divided_by(run):
            return runs * pitch
        raise Declined("a kernel's rows are not evenly spaced in the result")

    def placed(view: View) -> View:
        if view.buffer < len(kernel.args):
            return replace(view, buffer=operands.number_of(kernel.args[view.buffer]))
        strides = tuple(map(spaced, view.shape, view.strides))
        if view.offset != ZERO or strides[COLUMN] != view.strides[COLUMN]:
            raise Declined("a kernel's columns are not adjacent in the result")
        return replace(view, buffer=output.buffer, strides=strides, offset=target.offset)

    def renumbered(size: Size) -> Size:
        return Size(size.coefficient, tuple(sorted(symbols[each] for each in size.symbols)))

    workload = replace(kernel.attrs, signature=Signature(()))
    return mapped(mapped(workload, Size, renumbered), View, placed)

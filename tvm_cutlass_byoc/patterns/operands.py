"""Reads the nodes of a region as sizes, strided views and elementwise trees."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace

import tvm
from tvm import relax
from tvm_ffi import StructuralKey

from ..graph import Extent, Node, reachable, sizes
from ..graph.ops import axes_of
from ..graph.relax_ir import RESHAPES
from ..workloads import Buffer, Declined, Size, Source, Step, Symbol, Tree, View
from ..workloads.dtypes import DTYPES, is_exact_cast
from ..workloads.elementwise import OPS
from ..workloads.sizes import ONE, ZERO, Shape


class Operands:
    """The arguments of one call. Dynamic sizes are numbered in the order of their names."""

    def __init__(self, arguments: Sequence[Node], results: Sequence[Node]) -> None:
        self.count = len(arguments)
        self._numbers = {node: number for number, node in enumerate(arguments)}
        extents = (each for node in (*arguments, *results) for each in _extents(node))
        factors = {factor for extent in extents for factor in sizes.parts(extent)[1]}
        self._factors = sorted(factors, key=_name)

    def symbols(self, lows: Mapping[str, int], highs: Mapping[str, int]) -> tuple[Symbol, ...]:
        names = map(_name, self._factors)
        return tuple(Symbol(name, lows.get(name, 0), highs.get(name)) for name in names)

    def size(self, extent: Extent) -> Size:
        """Whatever is not a product, such as `n + 1`, is a symbol of its own."""
        coefficient, factors = sizes.parts(extent)
        if unknown := [factor for factor in factors if factor not in self._factors]:
            raise Declined(f"no argument gives the size {_name(unknown[0])}")
        return Size(coefficient, tuple(sorted(map(self._factors.index, factors))))

    def shape(self, node: Node) -> Shape:
        return tuple(map(self.size, _extents(node)))

    def dtype(self, node: Node) -> str:
        if node.dtype not in DTYPES:
            raise Declined(f"no kernel takes {node.dtype}")
        return node.dtype

    def buffer(self, node: Node) -> Buffer:
        return Buffer(self.shape(node), self.dtype(node) if node.is_tensor else None)

    def is_argument(self, node: Node) -> bool:
        return node in self._numbers

    def nodes_behind(self, results: Sequence[Node]) -> Set[Node]:
        """The results, and all that lies between them and the arguments."""
        return reachable(results, lambda node: (x for x in node.args if not self.is_argument(x)))

    def view(self, node: Node) -> View:
        chain = []
        while not self.is_argument(node):
            if node.op == "item" and node.args[0].op != "split":
                raise Declined("an operand is a field of a tuple")
            if not (is_view(node) or is_free_cast(node)):
                raise Declined(f"an operand comes from {node.op}")
            chain.append(node)
            node = node.args[0]
        view = View.whole(self._numbers[node], self.dtype(node), self.shape(node))
        for step in reversed(chain):
            if step.op == "item":
                view = _read_piece(step, view)
            elif step.op in VIEWS:
                view = VIEWS[step.op](self, step, view)
        return view


def _extents(node: Node) -> tuple[Extent, ...]:
    is_shape = isinstance(node.expr.ty, relax.ShapeType)
    return tuple(map(sizes.from_expr, node.expr.ty.values)) if is_shape else node.shape


def _name(factor: StructuralKey) -> str:
    return str(factor.key.name) if isinstance(factor.key, relax.Var) else f"({factor.key})"


def _read_slice(operands: Operands, node: Node, data: View) -> View:
    axes, starts, _, *rest = ([each.expr for each in arg.args] for arg in node.args[1:])
    shape = operands.shape(node)
    for axis, *bounds in zip(map(int, axes), starts, *rest, strict=True):
        start, step, *_ = (*(operands.size(sizes.from_expr(each)) for each in bounds), ONE)
        extent = data.shape[axis]
        first = extent.plus(start) if start.coefficient < 0 else start
        if first is None or not _is_inside(first, extent) or step.symbols or step.coefficient < 1:
            raise Declined("a slice of an operand has a dynamic start or a negative step")
        data = data.slice(axis, first, shape[axis], step.coefficient)
    return data


def _is_inside(start: Size, extent: Size) -> bool:
    """Relax clamps a start that lies outside its axis, so it must be known to lie inside."""
    is_comparable = start.symbols == extent.symbols
    return start == ZERO or (is_comparable and 0 <= start.coefficient < extent.coefficient)


def _read_piece(item: Node, data: View) -> View:
    split, index = item.args[0], item.expr.index
    axis, cuts = split.attrs.axis, split.attrs.indices_or_sections
    lengths = [sizes.from_expr(piece.shape.values[axis]) for piece in split.expr.ty.fields]
    starts = [0] if isinstance(cuts, tvm.tirx.IntImm) else [0, *map(int, cuts)]
    static = [length for length in lengths if isinstance(length, int)]
    if static != lengths or starts != sorted(starts):
        raise Declined("a split of an operand has dynamic or overlapping pieces")
    return data.slice(axis, Size(sum(static[:index])), Size(static[index]))


# The ops that a kernel does for free, by reading its operand with other strides.
VIEWS: dict[str, Callable[[Operands, Node, View], View]] = {
    **dict.fromkeys(RESHAPES, lambda operands, node, data: data.reshape(operands.shape(node))),
    "permute_dims": lambda _, node, data: data.permute(axes_of(node)),
    "broadcast_to": lambda operands, node, data: data.broadcast(operands.shape(node)),
    "strided_slice": _read_slice,
}


def is_view(node: Node) -> bool:
    return node.op in (*VIEWS, "split") or (node.op == "item" and node.args[0].op == "split")


def is_free_cast(node: Node) -> bool:
    return node.op == "astype" and is_exact_cast(node.args[0].dtype, node.dtype)


def is_literal(node: Node) -> bool:
    """Whether generated code can hold this value as a number."""
    return node.op in ("const", "leaf") and node.number is not None


def is_elementwise(node: Node) -> bool:
    """Whether a tree can hold this node."""
    if node.op != "astype" and not (node.op in OPS and OPS[node.op].cuda):
        return False
    if any(each.dtype not in DTYPES for each in (node, *node.args) if not is_literal(each)):
        return False
    return node.op == "astype" or OPS[node.op].takes_integers or DTYPES[node.dtype].is_float


def is_row_lookup(node: Node) -> bool:
    """Whether this is an embedding: rows of a matrix, chosen by integers."""
    return (
        node.op == "take"
        and node.args[0].rank == 2
        and node.attrs.axis in (0, -2)
        and node.attrs.mode in ("fast", "clip", "wrap")
        and node.args[1].dtype in ("int32", "int64")
    )


class TreeBuilder:
    """Collects a tree whose sources are all broadcast to `shape`."""

    def __init__(self, operands: Operands, shape: Shape) -> None:
        self._operands, self._shape = operands, shape
        self._steps: list[Step] = []
        self._sources: list[Source] = []
        self.steps_of: dict[Node, int] = {}
        self.stored: dict[Node, View] = {}  # Values that the kernel writes, and the tree may read.

    def add(self, step: Step) -> int:
        self._steps.append(step)
        return len(self._steps) - 1

    def read(self, node: Node) -> int:
        if node not in self.steps_of:
            self.steps_of[node] = self.add(self._step(node))
        return self.steps_of[node]

    def _step(self, node: Node) -> Step:
        operands, dtype = self._operands, self._operands.dtype(node)
        is_inner = not operands.is_argument(node)
        if is_literal(node):
            return Step("constant", dtype, value=node.number)
        if is_inner and is_elementwise(node):
            arguments = [self._argument(arg, dtype) for arg in node.args]
            for attribute in OPS[node.op].attributes if node.op in OPS else ():
                constant = Step("constant", dtype, value=getattr(node.attrs, attribute))
                arguments.append(self.add(constant))
            return Step(node.op, dtype, tuple(arguments))
        if is_inner and is_row_lookup(node):
            table, indices = map(operands.view, node.args)
            if table.shape[1] != self._shape[-1] or table.strides[1] != ONE:
                raise Declined("a table's rows are not contiguous")
            indices = indices.with_unit_axis(len(indices.shape)).broadcast(self._shape)
            table = table.with_unit_axis(0).with_unit_axis(0)
            source = Source(table, indices, wraps=node.attrs.mode == "wrap")
        else:
            source = Source((self.stored.get(node) or operands.view(node)).broadcast(self._shape))
        self._sources.append(source)
        return Step("source", dtype, value=len(self._sources) - 1)

    def _argument(self, node: Node, dtype: str) -> int:
        if node.is_tensor:
            return self.read(node)
        return self.add(Step("constant", dtype, value=node.number))

    @property
    def views(self) -> list[View]:
        """The views that follow the shape: for a lookup, its indices."""
        return [source.indices or source.view for source in self._sources]

    def build(self, results: list[int], views: list[View]) -> Tree:
        """The tree, with `views` in place of those of `self.views`."""
        sources = [
            replace(source, indices=view) if source.indices else Source(view)
            for source, view in zip(self._sources, views, strict=True)
        ]
        return Tree(tuple(self._steps), tuple(sources), tuple(results))


def outputs_of(operands: Operands, results: Sequence[Node], shape: Shape) -> list[View]:
    if any(operands.shape(result) != shape for result in results):
        raise Declined("its epilogue broadcasts the result")
    buffers = enumerate(results, start=operands.count)
    return [View.whole(buffer, operands.dtype(result), shape) for buffer, result in buffers]

"""Reads the nodes of a region as sizes, strided views and elementwise trees."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import islice

import tvm
from tvm import relax
from tvm_ffi import StructuralKey

from ..graph import Extent, Node, reachable, sizes
from ..graph.ops import axes_of
from ..graph.relax_ir import RESHAPES
from ..workloads import Buffer, Declined, Size, Step, Symbol, Tree, View
from ..workloads.dtypes import DTYPES, is_exact_cast
from ..workloads.elementwise import OPS
from ..workloads.sizes import ONE, ZERO, Shape, product
from .access import Access, Move, Moves

_MOST_STEPS = 512  # A tree repeats the ops under a lookup for each way in which it reads them.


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

    def number_of(self, node: Node) -> int:
        if not self.is_argument(node):
            is_field = node.op == "item" and node.args[0].op != "split"
            origin = "is a field of a tuple" if is_field else f"comes from {node.op}"
            raise Declined(f"an operand {origin}")
        return self._numbers[node]

    def symbol_number(self, name: str) -> int:
        if name not in (names := [*map(_name, self._factors)]):
            raise Declined(f"no argument gives the size {name}")
        return names.index(name)

    def seen_through(self, node: Node) -> tuple[Node, Moves]:
        """What lies under a chain of views and free casts, and the moves that lead from it."""
        moves: list[Move] = []
        while not self.is_argument(node) and (is_view(node) or is_free_cast(node)):
            if node.op in RESHAPES:
                moves.append(Move(View.reshape, (self.shape(node),)))
            elif node.op in VIEWS:
                moves.append(Move(VIEWS[node.op], (self, node)))
            node = node.args[0]
        return node, tuple(reversed(moves))

    def view(self, node: Node) -> View:
        base, moves = self.seen_through(node)
        whole = View.whole(self.number_of(base), self.dtype(base), self.shape(base))
        return Access(whole).moved(moves).view

    def pieces(self, concat: Node) -> dict[Move, Node]:
        """Each piece that is not empty, by the slice of the result that it fills."""
        axis, pieces = concat.attrs.axis % concat.rank, {}
        start: Size | None = ZERO
        for piece in (piece for piece in concat.args[0].args if piece.shape[axis] != 0):
            if start is None:
                raise Declined("a piece starts at a sum of dynamic sizes")
            length = self.size(piece.shape[axis])
            pieces[Move(View.slice, (axis, start, length))] = piece
            start = start.plus(length)
        return pieces


def _extents(node: Node) -> tuple[Extent, ...]:
    is_shape = isinstance(node.expr.ty, relax.ShapeType)
    return tuple(map(sizes.from_expr, node.expr.ty.values)) if is_shape else node.shape


def _name(factor: StructuralKey) -> str:
    return str(factor.key.name) if isinstance(factor.key, relax.Var) else f"({factor.key})"


def _read_slice(data: View, operands: Operands, node: Node) -> View:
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


def _read_piece(data: View, _: Operands, item: Node) -> View:
    split, index = item.args[0], item.expr.index
    axis, cuts = split.attrs.axis, split.attrs.indices_or_sections
    lengths = [sizes.from_expr(piece.shape.values[axis]) for piece in split.expr.ty.fields]
    starts = [0] if isinstance(cuts, tvm.tirx.IntImm) else [0, *map(int, cuts)]
    static = [length for length in lengths if isinstance(length, int)]
    if static != lengths or starts != sorted(starts):
        raise Declined("a split of an operand has dynamic or overlapping pieces")
    return data.slice(axis, Size(sum(static[:index])), Size(static[index]))


# With reshapes, the ops that a kernel does for free, by reading its operand with other strides.
VIEWS: dict[str, Callable[[View, Operands, Node], View]] = {
    "permute_dims": lambda data, _, node: data.permute(axes_of(node)),
    "broadcast_to": lambda data, operands, node: data.broadcast(operands.shape(node)),
    "strided_slice": _read_slice,
    "item": _read_piece,
}


def is_view(node: Node) -> bool:
    if node.op == "item":
        return node.args[0].op == "split"
    return node.op in (*RESHAPES, *VIEWS, "split")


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


def is_lookup(node: Node) -> bool:
    """Whether a tree can read through this `take`."""
    return (
        node.op == "take"
        and node.attrs.axis is not None
        and node.attrs.mode in ("fast", "clip", "wrap")
        and node.args[1].dtype in ("int32", "int64")
    )


def is_row_lookup(node: Node) -> bool:
    """Whether this is an embedding: rows of a matrix, chosen by integers."""
    return is_lookup(node) and node.args[0].rank == 2 and node.attrs.axis in (0, -2)


class TreeBuilder:
    """Collects a tree whose sources are all broadcast to `shape`."""

    def __init__(self, operands: Operands, shape: Shape) -> None:
        self._operands, self._shape = operands, shape
        self._steps: list[Step] = []
        self._sources: list[Access] = []
        self._known: dict[tuple[Node, Moves], int] = {}
        self.steps_of: dict[Node, int] = {}  # The steps that stand for the anchor.
        self.anchor_moves: dict[Moves, None] = {}  # Each way in which the anchor is read.
        self.stored: dict[Node, View] = {}  # Values that the kernel writes, and the tree may read.

    def add(self, step: Step) -> int:
        if len(self._steps) == _MOST_STEPS:
            raise Declined("its tree is too large")
        self._steps.append(step)
        return len(self._steps) - 1

    def read(self, node: Node, moves: Moves = ()) -> int:
        """The step that gives the node's value, once its elements have been moved."""
        if node in self.steps_of:
            self.anchor_moves[moves] = None
            return self.steps_of[node]
        if (node, moves) not in self._known:
            self._known[node, moves] = self._read(node, moves)
        return self._known[node, moves]

    def _read(self, node: Node, moves: Moves) -> int:
        operands, dtype = self._operands, self._operands.dtype(node)
        if is_literal(node):
            return self.add(Step("constant", dtype, value=node.number))
        if node in self.stored or operands.is_argument(node):
            return self._source(self.stored.get(node) or operands.view(node), moves, dtype)
        if is_elementwise(node):
            arguments = [self._argument(node, arg, moves) for arg in node.args]
            for attribute in OPS[node.op].attributes if node.op in OPS else ():
                constant = Step("constant", dtype, value=getattr(node.attrs, attribute))
                arguments.append(self.add(constant))
            return self.add(Step(node.op, dtype, tuple(arguments)))
        if is_lookup(node):
            table, indices = node.args
            lookup = node.attrs.axis % table.rank, operands.view(indices), node.attrs.mode == "wrap"
            return self.read(table, (Move(Access.take, lookup), *moves))
        if node.op == "concat" and moves and (piece := operands.pieces(node).get(moves[0])):
            return self.read(piece, moves[1:])
        if not is_view(node):
            raise Declined(f"an operand comes from {node.op}")
        base, views = operands.seen_through(node)
        if operands.is_argument(base):
            return self._source(operands.view(base), views + moves, dtype)
        below = node.args[0].args[0] if node.op == "item" else node.args[0]
        return self.read(below, (views[-1], *moves))

    def _argument(self, node: Node, arg: Node, moves: Moves) -> int:
        if not arg.is_tensor:
            return self.add(Step("constant", node.dtype, value=arg.number))
        if moves and arg.shape != node.shape:
            moves = (Move(View.broadcast, (self._operands.shape(node),)), *moves)
        return self.read(arg, moves)

    def _source(self, view: View, moves: Moves, dtype: str) -> int:
        self._sources.append(self.reach(Access(view), moves))
        return self.add(Step("source", dtype, value=len(self._sources) - 1))

    def reach(self, access: Access, moves: Moves) -> Access:
        """Last reshapes are left out: they keep the order of elements, and may need a copy."""
        kept = list(moves)
        while kept and kept[-1].change is View.reshape:
            kept.pop()
        moved = access.moved(kept)
        if moves and product(moved.view.shape) == product(self._shape) != ZERO:
            return moved
        return moved.moved([*moves[len(kept) :], Move(View.broadcast, (self._shape,))])

    @property
    def loose_views(self) -> list[View]:
        """The sources' views, each in some shape with as many elements as the tree's."""
        return [view for source in self._sources for view in source.views]

    @property
    def views(self) -> list[View]:
        """The sources' views in the tree's shape, for an anchor that is read where it stands."""
        if any(self.anchor_moves):
            raise Declined("its epilogue moves its values")
        return [v if v.shape == self._shape else v.reshape(self._shape) for v in self.loose_views]

    def build(self, results: list[int], views: Iterable[View]) -> Tree:
        """The tree, with these views of four axes in place of its own."""
        given = iter(views)
        sources = (each.with_views(islice(given, len(each.views))) for each in self._sources)
        return Tree(tuple(self._steps), tuple(x.as_source() for x in sources), tuple(results))


def outputs_of(operands: Operands, results: Sequence[Node], shape: Shape) -> list[View]:
    if any(operands.shape(result) != shape for result in results):
        raise Declined("its epilogue broadcasts the result")
    buffers = enumerate(results, start=operands.count)
    return [View.whole(buffer, operands.dtype(result), shape) for buffer, result in buffers]

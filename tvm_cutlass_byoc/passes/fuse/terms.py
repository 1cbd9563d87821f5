"""Takes attention's bias apart into terms, none of which has a value for each query and key."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from tvm.relax import op

from ...graph import Extent, Extents, Graph, Node, ops, sizes
from ...patterns.operands import is_free_cast
from ...workloads import Declined
from ...workloads.mask import MASKED, SWALLOWING, outweighs_scores
from ..simplify import masks
from ..simplify.broadcasts import compact
from ..simplify.ramps import Ramp, ramp_of
from .distances import Distances

_SIGNS = {"add": 1, "subtract": -1}
_LOWEST = -65504  # float16 holds nothing lower.
# Far past any model's bias. Its terms may be shared, in a number of ways that doubles at each step.
_MOST_STEPS = 128


@dataclass(frozen=True)
class Choice:
    """The sum of `per_key` where all its conditions hold, and `fill` elsewhere."""

    conditions: list[Node]
    fill: float
    per_key: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class Gather:
    """`factor * table[batch, head, query or key, columns[distance]]`."""

    table: Node
    columns: Node
    by_key: bool
    factor: float
    product: tuple[Node, Node] | None  # The matmul's operands, if the table is one.


@dataclass
class Terms:
    """Every tensor has the four axes of the scores, or ones in their place."""

    per_key: list[Node] = field(default_factory=list)
    by_distance: list[Node] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    gathers: list[Gather] = field(default_factory=list)


@dataclass(frozen=True)
class _Path:
    """What lies between a node and the scores."""

    # Gives the scores' batch and heads to a tensor with the node's. It keeps the last two axes.
    place: Callable[[Node], Node]
    factor: float = 1.0
    is_transposed: bool = False
    is_narrowed: bool = False  # By a cast, which may turn a finite fill into -inf.
    under: Choice | None = None  # A finite fill that replaces the node.


class TermReader:
    def __init__(self, graph: Graph, length: Extent, dtype: str) -> None:
        """`dtype` is that of the queries and keys."""
        self._graph, self._length, self._dtype = graph, length, dtype
        self.distances = Distances(graph, length)

    def read(self, bias: Node) -> Terms:
        self._terms, self._steps = Terms(), 0
        self._read(bias, _Path(self.with_four_axes))
        return self._terms

    def with_four_axes(self, node: Node) -> Node:
        node = compact(self._graph, node)
        return self._graph.reshape(node, sizes.pad(node.shape, 4))

    def _read(self, node: Node, path: _Path) -> None:
        graph, node = self._graph, compact(self._graph, node)
        x, is_full = node.args[0] if node.args else node, self._is_full(node)
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise Declined(f"its bias takes over {_MOST_STEPS} steps")
        choice = masks.as_choice(graph, node) if is_full or not path.under else None
        if choice and self._can_skip(*choice, path):
            self._add_choice(*choice, path)
        elif not is_full:
            if (term := self._placed(node, path)).shape[2] != 1:
                raise Declined("a term of its bias depends on the query alone")
            (path.under or self._terms).per_key.append(self._scaled(term, path.factor))
        elif (filled := masks.as_fill(graph, node)) and filled.fill * path.factor <= SWALLOWING:
            # The fill swallows the terms that depend on the query, unless they are masks too.
            under = self._add_choice(filled.keep, filled.fill, path)
            self._read(filled.rest, replace(path, under=under) if under.fill > -math.inf else path)
        elif node.op in ("add", "subtract"):
            self._read(x, path)
            self._read(node.args[1], replace(path, factor=path.factor * _SIGNS[node.op]))
        elif scaled := ops.scaled(node):
            self._read(scaled[0], replace(path, factor=path.factor * scaled[1]))
        elif ops.is_float_cast(node):
            self._read(x, replace(path, is_narrowed=path.is_narrowed or not is_free_cast(node)))
        elif node.op == "reshape" and x.shape[-2:] == node.shape[-2:]:
            self._read(x, replace(path, place=functools.partial(self._through, node, path)))
        elif ops.is_permute(node, ops.transposition(node.rank)):
            self._read(x, replace(path, is_transposed=not path.is_transposed))
        elif node.op == "take" and x.op == "reshape" and node.attrs.axis in (-1, x.rank - 1):
            self._add_gather(node, path)
        else:
            self._add_by_distance(node, path)

    def _is_full(self, node: Node) -> bool:
        return node.shape[-2:] == (self._length,) * 2

    def _can_skip(self, keep: Node, fill: float, path: _Path) -> bool:
        """Whether a mask has no window, or one beyond which no score can count."""
        return outweighs_scores(fill * path.factor, self._dtype) or not any(
            map(self._is_full, masks.conjuncts(self._graph, keep))
        )

    def _add_choice(self, keep: Node, fill: float, path: _Path) -> Choice:
        if not fill * path.factor <= MASKED or (path.is_narrowed and -math.inf < fill < _LOWEST):
            raise Declined("its mask is scaled or cast, which changes what it masks")
        if path.under:
            raise Declined("a finite fill replaces another mask")
        conditions = [self._placed(each, path) for each in masks.conjuncts(self._graph, keep)]
        self._terms.choices.append(choice := Choice(conditions, fill * path.factor))
        return choice

    def _add_by_distance(self, node: Node, path: _Path) -> None:
        vector = self._scaled(self.distances.vector(self._placed(node, path)), path.factor)
        if (small := compact(self._graph, vector)).op == "const":
            width = int(vector.expr.ty.shape[-1])
            values = np.broadcast_to(small.array, (*small.array.shape[:-1], width))
            hides_own_key = (values[..., self.distances.reach] <= MASKED).any()
            if hides_own_key or outweighs_scores(values.min(), self._dtype):
                raise Declined("one constant holds both a mask and a relative bias")
        self._terms.by_distance.append(vector)

    def _add_gather(self, take: Node, path: _Path) -> None:
        """The frontends spell a gather along each row as a take from the rows laid end to end."""
        graph, table, indices = self._graph, take.args[0].args[0], take.args[1]
        width = table.shape[-1]
        if table.shape[:-1] != take.shape[:-1] or indices.rank != 2 or not isinstance(width, int):
            raise Declined("its bias is gathered, but not from a row for each token")
        within_row = self._less_row_starts(indices, width)
        if path.is_transposed:
            within_row = graph.permute(within_row, (1, 0))
        columns = graph.call(op.flatten, self.distances.vector(within_row))
        if columns.op != "const" or not ((columns.array >= 0) & (columns.array < width)).all():
            raise Declined("its bias is gathered by indices that are not known to lie in each row")
        steps = set(np.diff(columns.array)) - {0}
        if not (steps <= {1} or steps <= {-1}):
            raise Declined("its bias is gathered from columns that do not move steadily")
        product = None
        if table.op == "matmul" and min(arg.rank for arg in table.args) > 1:
            product = path.place(table.args[0]), path.place(table.args[1])
        columns = graph.cast(columns, "int32")
        gather = Gather(path.place(table), columns, path.is_transposed, path.factor, product)
        self._terms.gathers.append(gather)

    def _less_row_starts(self, indices: Node, width: int) -> Node:
        graph = self._graph
        for starts, rest in ops.either_order(indices) if indices.op == "add" else ():
            if ramp_of(starts) == Ramp(0, (width, 0)):
                return rest
        rows = graph.reshape(graph.arange(self._length, indices.dtype), (self._length, 1))
        return graph.call(op.subtract, indices, graph.times(rows, width))

    def _placed(self, node: Node, path: _Path) -> Node:
        node = path.place(self._graph.reshape(node, sizes.pad(node.shape, 2)))
        return self._graph.permute(node, ops.transposition(4)) if path.is_transposed else node

    def _through(self, reshape: Node, path: _Path, node: Node) -> Node:
        own: Extents = node.shape[-2:]
        wide = self._graph.broadcast(node, reshape.args[0].shape[:-2] + own)
        return path.place(self._graph.reshape(wide, reshape.shape[:-2] + own))

    def _scaled(self, node: Node, factor: float) -> Node:
        return self._graph.times(self._graph.cast(node, "float32"), factor)

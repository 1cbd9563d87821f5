"""Grows the region round an anchor that one kernel will compute."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass

import tvm

from ..graph import Graph, Node, reachable, sizes
from ..graph.ops import NORMS, under
from ..graph.relax_ir import RESHAPES
from ..workloads.dtypes import FLOAT8
from .operands import is_elementwise, is_free_cast, is_literal, is_row_lookup, is_view
from .reductions import is_reduction, is_short_norm
from .table import PATTERNS, is_anchor

# Far past any activation; it bounds the size of the generated code.
MAX_TREE_OPS = 64
# Up to this many elements, any kernel takes the time of its launch, and TVM's compile faster.
SMALL = 1 << 14


@dataclass(frozen=True)
class Region:
    """The nodes that one kernel replaces (`owned`), and the views that it reads through."""

    anchor: Node
    nodes: tuple[Node, ...]  # Each after its operands.
    owned: frozenset[Node]
    results: tuple[Node, ...]

    @property
    def arguments(self) -> list[Node]:
        """The tensors that it reads."""
        reads = (
            arg
            for node in self.nodes
            for arg in node.args
            if arg.is_tensor and not (is_literal(arg) and is_elementwise(node))
        )
        return [arg for arg in dict.fromkeys(reads) if arg not in self.nodes]


# What a region may repeat, from the boldest attempt to the most modest.
_BORROWING: tuple[Callable[[Node], bool], ...] = (
    lambda node: is_view(node) or is_free_cast(node),
    is_view,
    lambda node: node.op == "permute_dims",
    lambda node: False,
)


def is_large(graph: Graph, node: Node) -> bool:
    """Whether the sweep gives work of this size a kernel of ours."""
    if isinstance(count := sizes.product(node.shape), int):
        return count > SMALL
    # A size such as `(n - 1) // 2 + 1` has no bound of its own.
    analyzer, size = tvm.sym.Analyzer(), sizes.to_expr(count)
    for symbol in tvm.tirx.analysis.undefined_vars(size):
        if symbol.name not in graph.highs:
            return True
        ends = 0, graph.highs[symbol.name] + 1
        analyzer.bind(symbol, tvm.ir.Range(*map(sizes.to_expr, ends)))
    return analyzer.const_int_bound(size).max_value > SMALL


def fused_into(graph: Graph) -> dict[Node, Node]:
    """The anchor whose kernel would compute each node, if the graph were partitioned now.

    A pass asks this whether an op will fuse, and does not guess.
    """
    finder, anchors = RegionFinder(graph), {}
    for anchor in finder.anchors:
        owned = next(finder.regions(anchor)).owned
        finder.claimed |= owned
        anchors.update(dict.fromkeys(owned, anchor))
    return anchors


class RegionFinder:
    """Work on weights alone will be lifted, so no other region may take it.

    With `packs`, padded tokens may be dropped, and no kernel will then write their results.
    """

    def __init__(self, graph: Graph, packs: bool = False) -> None:
        self._graph, self._users = graph, graph.users()
        self._nodes = sorted(graph.nodes(), key=lambda node: not node.is_fixed)
        self._position = {node: index for index, node in enumerate(self._nodes)}
        # The sweep takes any other norm, with the reshapes that lie between it and its epilogue.
        anchors = (node for node in self._nodes if is_anchor(node.op))
        self.anchors = [node for node in anchors if node.op not in NORMS or is_short_norm(node)]
        layers = (self._position[node] for node in self.anchors if is_anchor(node.op, "attention"))
        self._last_packed_layer = max(layers, default=None) if packs else None
        self.claimed: set[Node] = set()
        # The first dense layer on a matrix finds the moments of its rows.
        matrices = {n.args[0]: n for n in self._nodes if n.op == "moments"}
        dense = (n for n in self.anchors if is_anchor(n.op, "matmul") and n.args[1].rank == 2)
        self._moments = {n: matrices.pop(n.args[0]) for n in dense if n.args[0] in matrices}
        finders = {moments: anchor for anchor, moments in self._moments.items()}
        # The position of the last anchor that each node depends on.
        self._waits_for: dict[Node, int] = {}
        for node in self._nodes:
            is_kernel = node in finders or is_anchor(node.op)
            own = self._position[finders.get(node, node)] if is_kernel else -1
            self._waits_for[node] = max([own, *(self._waits_for[arg] for arg in node.args)])

    def regions(self, anchor: Node) -> Iterator[Region]:
        """Regions to try for an anchor, the largest first. Earlier anchors have theirs."""
        tried = set()
        moments = self._moments_of(anchor)
        with_trees = self._with_trees(anchor, moments)
        for owned, last in (
            *([(with_trees | {anchor.args[0]}, [])] if self._can_gather(anchor) else []),
            (with_trees, moments[1:]),
            ({anchor, *self._products(anchor)}, []),
        ):
            owned |= self._trailing_reshapes(owned.difference(moments))
            computed = self._in_order(owned.difference(moments))
            results = [node for node in computed if not owned.issuperset(self._users[node])]
            for may_borrow in _BORROWING:
                nodes = self._in_order(self._with_views(anchor, owned, may_borrow))
                region = Region(anchor, tuple(nodes), frozenset(owned), (*results, *last))
                if region not in tried:
                    tried.add(region)
                    yield region

    def _can_gather(self, anchor: Node) -> bool:
        """Whether the anchor is a grouped matmul, and the only reader of a lookup of its rows."""
        rows = anchor.args[0]
        is_lookup = anchor.op == "grouped_matmul" and is_row_lookup(rows)
        return is_lookup and len(self._users[rows]) == 1 and self._is_open(rows, anchor, set())

    def _products(self, anchor: Node) -> list[Node]:
        """What an epilogue starts from: the anchor, or each item of a pair."""
        return [anchor] if anchor.is_tensor else self._users[anchor]

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._position.__getitem__)

    def _is_ready(self, node: Node, anchor: Node) -> bool:
        """Whether `node` can be computed before `anchor`."""
        return self._waits_for[node] < self._position[anchor]

    def _moments_of(self, anchor: Node) -> list[Node]:
        """The moments that `anchor` finds, then their items: the scale, and any mean."""
        moments = self._moments.get(anchor)
        if moments is None or not all(self._is_ready(arg, anchor) for arg in anchor.args):
            return []
        return [moments, *sorted(self._users[moments], key=lambda item: item.expr.index)]

    def _with_trees(self, anchor: Node, moments: list[Node]) -> set[Node]:
        pattern = PATTERNS[anchor.op]
        owned = self._epilogue(anchor, moments)
        # Side branches, such as the product in `a @ b + beta * c`, come along.
        feeding = {arg for node in owned - {anchor} for arg in node.args} - set(anchor.args)
        self._take_producers(anchor, owned, feeding, in_prologue=False)
        if pattern.has_prologue:
            self._take_producers(anchor, owned, set(anchor.args), in_prologue=True)
        return owned

    def _epilogue(self, anchor: Node, moments: list[Node]) -> set[Node]:
        """The elementwise users whose other operands can be computed before the anchor."""
        products, takes = self._products(anchor), PATTERNS[anchor.op].epilogue_takes
        owned = {anchor, *products, *moments}
        pending = sorted(map(self._position.__getitem__, products))
        while pending and len(owned) < MAX_TREE_OPS:
            node = self._nodes[heapq.heappop(pending)]
            if node in products or (
                node not in owned
                and all(arg in owned or self._is_ready(arg, anchor) for arg in node.args)
                and is_elementwise(node)
                and node.shape == products[0].shape
                and not self._may_fill_padding(node, anchor)
                and takes is not None
                and takes(node, [arg for arg in node.args if arg not in owned])
                and node.is_fixed == anchor.is_fixed
            ):
                owned.add(node)
                for user in filter(self._position.__contains__, self._users[node]):
                    heapq.heappush(pending, self._position[user])
        owned -= self._left_to_reductions(owned, anchor)
        return owned - {node for node in owned if self._is_second_copy(node, owned)}

    def _left_to_reductions(self, owned: set[Node], anchor: Node) -> set[Node]:
        """The last ops, which a reduction can redo from less than their own results would store.

        Those are a widening cast, and a term such as a square whose operands are stored anyway.
        """
        left: set[Node] = set()
        for node in reversed(self._in_order(owned - {anchor})):
            users = self._users[node]
            readers = [x for x in users if x in left or (is_reduction(x) and not is_short_norm(x))]
            if not (readers and is_elementwise(node) and is_large(self._graph, node)):
                continue
            others = [user for user in users if user not in readers]
            if is_free_cast(node):
                is_left = all(is_elementwise(x) and x not in owned for x in others)
            else:
                operands = (x.args[0] if is_free_cast(x) else x for x in node.args if x in owned)
                is_left = len(users) == 1 and all(self._is_stored(x, owned) for x in operands)
            left.update([node] * is_left)
        return left

    def _is_stored(self, node: Node, owned: set[Node]) -> bool:
        """Whether something outside the region reads it, or reads it widened."""
        casts = [user for user in self._users[node] if is_free_cast(user)]
        return not all(owned.issuperset(self._users[each]) for each in (node, *casts))

    def _may_fill_padding(self, node: Node, anchor: Node) -> bool:
        """Whether it masks the last layer's tokens. That must follow their unpacking."""
        if self._last_packed_layer is None or self._position[anchor] < self._last_packed_layer:
            return False
        operands = (under(arg, "broadcast_to") for arg in node.args if self._waits_for[arg] < 0)
        return any(not each.is_fixed and each.shape[-1:] == (1,) for each in operands)

    def _is_second_copy(self, node: Node, owned: set[Node]) -> bool:
        """Whether `node` only widens what is stored anyway, as it is or in fp8.

        Its readers can cast for themselves.
        """
        return (
            is_free_cast(node)
            and (
                not owned.issuperset(self._users[node.args[0]])
                or any(x.dtype in FLOAT8 for x in owned)
            )
            and all(user not in owned and is_elementwise(user) for user in self._users[node])
        )

    def _take_producers(
        self, anchor: Node, owned: set[Node], start: set[Node], in_prologue: bool
    ) -> None:
        """Add the producers that only the region uses. Only a prologue may feed the anchor."""
        pending, limit = [-self._position[node] for node in start], len(owned) + MAX_TREE_OPS
        heapq.heapify(pending)
        while pending and len(owned) < limit:
            node = self._nodes[-heapq.heappop(pending)]
            users = self._users[node]
            is_table = (node.op, anchor.op) == ("by_group", "grouped_matmul")
            if (
                self._is_open(node, anchor, owned)
                and owned.issuperset(users)
                and (in_prologue or anchor not in users)
                and not any(user.op == "take" for user in users)
                and (is_elementwise(node) or is_table or (in_prologue and is_row_lookup(node)))
            ):
                owned.add(node)
                for arg in () if is_table else node.args:
                    heapq.heappush(pending, -self._position[arg])

    def _is_open(self, node: Node, anchor: Node, owned: set[Node]) -> bool:
        is_taken = node in owned or node in self.claimed
        return not is_taken and node.is_fixed == anchor.is_fixed

    def _trailing_reshapes(self, owned: set[Node]) -> set[Node]:
        """TVM would copy a reshaped result that a function returns."""
        sole_users = (self._users[node] for node in owned if len(self._users[node]) == 1)
        return {user for (user,) in sole_users if user.op in RESHAPES and user.args[0] in owned}

    def _with_views(
        self, anchor: Node, owned: set[Node], may_borrow: Callable[[Node], bool]
    ) -> Set[Node]:
        # These views of a weight would cost memory or tensor cores if they ran at load.
        is_dense = is_anchor(anchor.op, "matmul") and anchor.args[1].rank == 2
        matrix = anchor.args[1] if is_dense else None
        kept: set[Node] = set()
        while matrix and (matrix.op == "permute_dims" or is_free_cast(matrix)):
            kept.add(matrix)
            matrix = matrix.args[0]

        def is_borrowed(node: Node) -> bool:
            is_kept = node not in self.claimed and (node in kept or node.op == "broadcast_to")
            return (is_kept or self._is_open(node, anchor, owned)) and may_borrow(node)

        return reachable(owned, lambda node: filter(is_borrowed, node.args))

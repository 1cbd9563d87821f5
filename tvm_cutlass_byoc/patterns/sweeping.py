"""Gives the reduction kernel what no anchor's region took.

    s = mean(x, [1, 2])                         s = kernel[column_mean](x)
    y = concat([x * gate, conv], 3)      ->     y = kernel[concat](x, gate, *arguments of conv)

Regions grow backwards from each tensor that must be in memory, over the ops that only they use.
"""

import heapq
from collections.abc import Iterator, Sequence

from ..graph import BYTES, Graph, Node, ops
from ..graph.relax_ir import RESHAPES
from ..workloads import Declined, Reduction, Workload
from ..workloads.sizes import product
from ..workloads.views import COLUMN
from .concats import kernel_of, with_branches
from .operands import is_elementwise, is_free_cast, is_lookup, is_view
from .partitioner import OFFLOAD, Body, add_kernel, arguments_of, body_of
from .reductions import is_reduction
from .regions import MAX_TREE_OPS, Region, is_large
from .table import read_region

_MOST_OPERANDS = 24  # Each costs a thread the arithmetic of its address.
_MOST_COPIES = 8  # Each unlike piece of a concat is a launch, where TVM needs one for all.
_LONGEST_AXIS = 2**31 - 2**16  # As kMaxSize in kernels/common/entry.h.
# TVM computes the elementwise producers of these in the same kernel.
_FUSING = (*ops.ELEMENTWISE, *ops.REDUCTIONS, "max", "min", "argmax", "argmin")


def sweep(graph: Graph, bodies: dict[Workload, Body], takes_small: bool = False) -> None:
    """Adds a body for each new workload."""
    sweeper, needed, replacements = _Sweeper(graph, takes_small), set(graph.roots), {}
    for node in reversed(graph.nodes()):
        if node not in needed:
            continue
        region, workload = sweeper.region_of(node)
        needed.update(x for each in region.nodes for x in each.args if x not in region.nodes)
        if workload:
            arguments = arguments_of(graph, region)
            bodies.setdefault(workload, body_of(region, arguments, bodies))
            (replacements[node],) = add_kernel(graph, workload, arguments, [node.expr.ty])
    graph.substitute(replacements)


def _has_our_type(node: Node) -> bool:
    """TVM keeps the arithmetic of integers, much of which no tree holds, and so fuses all of it.

    It also keeps e5m2, whose infinities a store of ours would saturate.
    """
    is_rounded = node.op == "astype" and node.dtype in BYTES and node.args[0].is_float
    return node.is_float or is_rounded or node.dtype in ("bool", "float8_e4m3fn")


def _is_open(node: Node) -> bool:
    """Whether a region may compute this node."""
    if node.is_fixed or not _has_our_type(node):
        return False
    if is_reduction(node):
        return node.is_float
    is_concat = node.op == "concat" and node.attrs.axis is not None
    return is_concat or is_view(node) or is_elementwise(node) or is_lookup(node)


def _is_free(node: Node) -> bool:
    """Views and widening casts cost nothing, so each region that reads them repeats them."""
    is_read = not node.is_fixed or node.op == "broadcast_to"
    return is_read and (is_view(node) or (is_free_cast(node) and node.is_float))


def _region(root: Node, nodes: Sequence[Node], position: dict[Node, int]) -> Region:
    """An item comes with its tuple, and so does a concat."""
    tuples = (node.args[0] for node in nodes if node.op in ("item", "concat"))
    ordered = tuple(sorted({*nodes, *tuples}, key=position.__getitem__))
    return Region(root, ordered, frozenset(ordered), (root,))


class _Sweeper:
    def __init__(self, graph: Graph, takes_small: bool) -> None:
        self._graph, self._users, self._takes_small = graph, graph.users(), takes_small
        self._nodes = graph.nodes()
        self._position = {node: index for index, node in enumerate(self._nodes)}

    def region_of(self, root: Node) -> tuple[Region, Workload | None]:
        """The largest region that ends in `root`. One with no workload is left to TVM."""
        graph, alone = self._graph, Region(root, (root,), frozenset(), (root,))
        if not _is_open(root):
            is_fusing = root.op in _FUSING and not root.is_fixed
            return self._of(root, self._grown(root, ())) if is_fusing else alone, None
        for nodes in _prefixes(self._grown(root, ("reduction", "concat"))):
            if all(node.op in RESHAPES for node in nodes):
                return alone, None  # TVM makes a view of it.
            reduced = (node.args[0] for node in nodes if is_reduction(node))
            is_wanted = self._takes_small or any(node.op in ops.NORMS for node in nodes)
            if not (is_wanted or any(is_large(graph, each) for each in (root, *reduced))):
                return self._of(root, nodes), None
            try:
                return self._with_pieces(root, nodes)
            except Declined as declined:
                reason = str(declined)
        graph.decline(OFFLOAD if root.op in ops.NORMS else "sweep", root, reason)
        return self._of(root, self._grown(root, ())), None

    def _of(self, root: Node, nodes: Sequence[Node]) -> Region:
        return _region(root, nodes, self._position)

    def _grown(self, root: Node, cores: Sequence[str], is_owned: bool = True) -> list[Node]:
        """The root, then its producers from the nearest on. At most one is of a kind in `cores`."""
        nodes, owned = list[Node](), {root} if is_owned else set()
        pending, seen = [-self._position[root]], {root}
        while pending and len(nodes) < MAX_TREE_OPS:
            node = self._nodes[-heapq.heappop(pending)]
            is_owned = node in owned or owned.issuperset(self._users[node])
            core = "reduction" if is_reduction(node) else "concat" if node.op == "concat" else None
            is_taken = is_owned and _is_open(node) and core in (None, *cores)
            if _is_free(node) or is_taken or (node is root and not cores):
                nodes.append(node)
                owned.update([node] * is_owned)
                cores = cores if core is None else ()
                for arg in set(node.args) - seen:
                    seen.add(arg)
                    heapq.heappush(pending, -self._position[arg])
        return nodes

    def _with_pieces(self, root: Node, nodes: list[Node]) -> tuple[Region, Workload]:
        """Each piece of a concat brings along as much of its own region as can be read."""
        concat = next((node for node in nodes if node.op == "concat"), None)
        pieces = dict.fromkeys(concat.args[0].args if concat else ())
        grown = [self._piece(concat.args[0], piece) for piece in pieces if concat]
        try:
            return self._read(root, [*nodes, *(node for each in grown for node in each)])
        except Declined:
            if not any(grown):
                raise
        found = self._read(root, nodes)
        for each in grown:
            for prefix in _prefixes(each):
                try:
                    found = self._read(root, [*found[0].nodes, *prefix])
                    break
                except Declined:
                    continue
        return found

    def _piece(self, fields: Node, piece: Node) -> list[Node]:
        is_owned = self._users[piece] == [fields] and len(self._users[fields]) == 1
        if is_owned and kernel_of(piece) and fields.args.count(piece) == 1:
            return [] if piece.is_fixed else [piece]
        return self._grown(piece, ("reduction",), is_owned)

    def _read(self, root: Node, nodes: Sequence[Node]) -> tuple[Region, Workload]:
        """Raises Declined if no kernel can compute the region, or can do so at speed."""
        graph, region = self._graph, self._of(root, nodes)
        arguments = arguments_of(graph, region)
        workload = with_branches(read_region(None, arguments, [root], graph.lows, graph.highs))
        kernels = [node for node in region.nodes if node.op == "kernel"]
        _check_limits(workload, len(kernels))
        return region, _with_weights(workload, arguments, kernels).with_workspace()


def _check_limits(workload: Workload, kernels: int) -> None:
    if len(workload.parts) - kernels > _MOST_COPIES:
        raise Declined(f"it has more than {_MOST_COPIES} unlike pieces")
    highs = [symbol.high or 1 for symbol in workload.signature.symbols]
    for part in (each for each in workload.parts or [workload] if isinstance(each, Reduction)):
        if len(part.inputs) > _MOST_OPERANDS:
            raise Declined(f"it reads more than {_MOST_OPERANDS} tensors")
        extents = [product(part.shape[:COLUMN]), *(n for view in part.operands for n in view.shape)]
        if max(size.at(highs) for size in extents) >= _LONGEST_AXIS:
            raise Declined("it has 2^31 rows or columns")


def _with_weights(workload: Workload, arguments: list[Node], kernels: list[Node]) -> Workload:
    """A kernel that joins a concat keeps what it knew of its weights."""
    weights, early = {x for x in arguments if x.is_fixed}, set[Node]()
    for kernel in kernels:
        buffers = list(zip(kernel.args, kernel.attrs.signature.buffers, strict=False))
        weights.update(x for x, buffer in buffers if buffer.constant)
        early.update(x for x, buffer in buffers if buffer.is_early)
    numbers = ([n for n, x in enumerate(arguments) if x in each] for each in (weights, early))
    return workload.with_weights(*numbers)


def _prefixes(nodes: list[Node]) -> Iterator[list[Node]]:
    """Ever fewer of the nodes. A prefix is first tried with the free nodes that lead to it."""
    tried = set[frozenset[Node]]()
    for count in range(len(nodes), 0, -1):
        extended = nodes[:count]
        for node in filter(_is_free, nodes[count:]):
            extended += [node] * any(node in each.args for each in extended)
        for prefix in (extended, nodes[:count]):
            if (key := frozenset(prefix)) not in tried:
                tried.add(key)
                yield prefix

"""A model that sorts its rows by expert, and then puts them back, need not do either.

    order = argsort(ids)
    y = f(take(x, order), take(ids, order))       =>       y = f(x, ids)
    y = take(y, argsort(order))

`f` must treat each row alone. `route_experts` then sorts the rows in one launch, where TVM's two
sorts take many.
"""

from ...graph import Graph, Node, ops, rule, sizes
from ...graph.graph import post_order
from ...patterns.operands import is_elementwise, is_lookup
from ..simplify.order import TIDY
from ..simplify.ramps import Ramp, ramp_of


def drop_sorts(graph: Graph) -> None:
    replacements = dict[Node, Node]()
    for node in filter(_takes_rows, graph.nodes()):
        if order := _order_undone_by(node.args[1]):
            rows = _unsorted(graph, node.args[0], order)
            replacements |= {node: rows} if rows else {}
    if replacements:
        graph.substitute(replacements)
        graph.apply((*TIDY, _decide_by_rank))


def _takes_rows(node: Node) -> bool:
    return is_lookup(node) and node.attrs.axis % node.args[0].rank == 0 and node.args[1].rank == 1


def _order_undone_by(index: Node) -> Node | None:
    """The `order` of `argsort(order)`, or of `take(arange, argsort(order))`."""
    if _takes_rows(index) and index.args[0].shape == index.shape:
        index = index.args[1] if ramp_of(index.args[0]) == Ramp(0, (1,)) else index
    is_inverse = index.op == "argsort" and not index.attrs.descending
    return index.args[0] if is_inverse and index.args[0].op == "argsort" else None


def _unsorted(graph: Graph, root: Node, order: Node) -> Node | None:
    """`root` with its rows as they were before the sort. None unless each was treated alone."""
    (count,), new = order.shape, dict[Node, Node]()
    for node in post_order([root]):
        if _takes_rows(node) and (rows := _before_gather(graph, node, order)):
            new[node] = rows
        elif not new.keys().isdisjoint(node.args):
            others = [arg for arg in node.args if arg not in new]
            if not _keeps_rows_apart(node, others, count):
                return None
            new[node] = graph.rebuild(node, [new.get(arg, arg) for arg in node.args])
    return new.get(root)


def _before_gather(graph: Graph, take: Node, order: Node) -> Node | None:
    """take(x, order)  ->  x, and take(x, order // k)  ->  each row of x, k times"""
    x, index = take.args
    is_divided = index.op == "floor_divide" and index.args[0] is order
    repeats = index.args[1].number if is_divided else 1 if index is order else None
    if not repeats or sizes.product((x.shape[0], repeats)) != order.shape[0]:
        return None
    first, *rest = x.shape
    copies = graph.broadcast(graph.reshape(x, (first, 1, *rest)), (first, repeats, *rest))
    return graph.reshape(copies, take.shape)


def _keeps_rows_apart(node: Node, others: list[Node], count: sizes.Extent) -> bool:
    """Whether each row of `node` comes from that row of its sorted operands, and not `others`."""
    if node.op == "split":
        return bool(node.attrs.axis % node.args[0].rank)
    if node.shape[:1] != (count,):
        return False
    if is_elementwise(node) or node.op == "broadcast_to" or (node.op == "matmul" and node.rank > 2):
        is_aligned = all(arg.rank == node.rank for arg in node.args if arg not in others)
        return is_aligned and all(sizes.pad(x.shape, node.rank)[0] == 1 for x in others)
    if node.op == "permute_dims":
        return ops.axes_of(node)[0] == 0
    if node.op == "strided_slice":
        return all(axis.number % node.rank for axis in node.args[1].args)
    return node.op in ("reshape", "item") or (_takes_rows(node) and others == [node.args[0]])


@rule("greater_equal", "minimum")
def _decide_by_rank(graph: Graph, node: Node) -> Node | None:
    """Columns that a sort chose are less than its width, so no guard against more is needed."""
    ids, bound = node.args
    order = ops.under(ids, "reshape", "strided_slice")
    width = order.shape[order.attrs.axis] if order.op == "argsort" else None
    if not isinstance(width, int) or bound.number is None or ids.shape != node.shape:
        return None
    if node.op == "minimum":
        return ids if bound.number >= width - 1 else None
    return graph.full(False, node.shape, "bool") if bound.number >= width else None

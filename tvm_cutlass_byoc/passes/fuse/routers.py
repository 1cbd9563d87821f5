"""A router's choice of experts, and the share that it gives each, become one kernel.

    p = softmax(x)
    ids = argsort(p, descending)[..., :k]     =>     ids, w = top_k(x)
    w = gather(p, ids) / sum(gather(p, ids))

A softmax keeps the order, but for the ties that its rounding adds. Shares that are scaled to a sum
of one are a softmax over the chosen scores alone, which is how other routers spell them.
"""

from tvm import relax

from ...graph import HALVES, Graph, Node, ops, sizes
from ...patterns.operands import is_free_cast, is_lookup
from ...workloads import Declined
from ...workloads.routing import MOST_CHOSEN, Shares
from ..simplify.ramps import Ramp, ramp_of, row_major


def fuse_routers(graph: Graph) -> None:
    nodes, replacements = graph.nodes(), dict[Node, Node]()
    for ids in filter(_is_head_of_sort, nodes):
        with graph.attempt("top k", ids):
            scores = _scores_behind(ids)
            # The last match has the most ops of the router behind it.
            found = [(x, kind) for x in nodes if (kind := _shares_in(x, ids, scores))][-1:]
            fields = [ids.expr.ty, *(relax.TensorType(ids.expr.ty.shape, "float32") for _ in found)]
            over: Shares = found[0][1] if found else "none"
            both = graph.own_op("top_k", [scores], over, relax.TupleType(fields))
            replacements[ids] = graph.item(both, 0)
            for shares, _ in found:
                wide = graph.reshape(graph.item(both, 1), shares.shape)
                replacements[shares] = graph.cast(wide, shares.dtype)
    graph.substitute(replacements)


def _is_head_of_sort(node: Node) -> bool:
    """Whether it is `argsort(x, descending)[..., :k]`."""
    if node.op != "strided_slice" or node.is_fixed or node.args[0].op != "argsort":
        return False
    order = node.args[0]
    _, starts, _, *steps = ([x.number for x in arg.args] for arg in node.args[1:])
    is_head = node.shape[:-1] == order.shape[:-1] and set(starts) == {0} and steps in ([], [[1]])
    is_along_rows = ops.is_last_axis([order.attrs.axis], node.rank)
    return is_head and is_along_rows and order.attrs.descending


def _scores_behind(ids: Node) -> Node:
    scores = ids.args[0].args[0]
    while is_free_cast(scores) or _is_softmax(scores):
        scores = scores.args[0]
    if ids.shape[-1] not in range(1, MOST_CHOSEN + 1):
        raise Declined(f"it must choose a static number, from 1 to {MOST_CHOSEN}")
    if scores.dtype not in (*HALVES, "float32") or ids.dtype not in ("int32", "int64"):
        raise Declined(f"no kernel gives {ids.dtype} columns of {scores.dtype} scores")
    return scores


def _is_softmax(node: Node) -> bool:
    return node.op == "nn.softmax" and ops.is_last_axis([node.attrs.axis], node.rank)


def _shares_in(node: Node, ids: Node, scores: Node) -> Shares | None:
    """The scores over which `node` is a softmax, if it holds that for each chosen one."""
    if node.op in ("divide", "nn.softmax") and node.shape == ids.shape:
        chosen = ops.under(ops.uncast(node.args[0]), "reshape")
        if _is_softmax(node):
            return "chosen" if _gathered(chosen, ids) is ops.uncast(scores) else None
        total = ops.uncast(node.args[-1])
        is_total = total.op == "sum" and total.shape == (*ids.shape[:-1], 1)
        is_own = is_total and ops.uncast(total.args[0]) is ops.uncast(node.args[0])
        is_scaled = is_own and total.args[0].shape == ids.shape
        return "chosen" if is_scaled and _shares_in(chosen, ids, scores) == "all" else None
    source = _gathered(node, ids)
    is_share = source and _is_softmax(source) and ops.uncast(source.args[0]) is ops.uncast(scores)
    return "all" if is_share else None


def _gathered(node: Node, ids: Node) -> Node | None:
    """The `x` of `gather(x, ids)`, spelt as a take from all its rows laid end to end."""
    if not is_lookup(node):
        return None
    shape, table = ids.args[0].shape, node.args[0]
    x, index = (
        ops.uncast(ops.under(ops.uncast(table), "reshape")),
        ops.under(node.args[1], "reshape"),
    )
    if x.shape != shape or table.shape[node.attrs.axis] != sizes.product(shape):
        return None
    if sizes.squeezed(shape[:-1]):
        if index.op != "add" or index.shape != ids.shape:
            return None
        starts, index = ramp_of(index.args[0]), index.args[1]
        if not starts or starts.padded(ids.rank) != Ramp(0, (*row_major(shape)[:-1], 0)):
            return None
    if index.op == "floor_mod" and index.args[1].number == shape[-1]:
        index = index.args[0]
    is_in_order = sizes.squeezed(index.shape) == sizes.squeezed(ids.shape)
    return (
        x
        if is_in_order and index.shape[-1:] == ids.shape[-1:] and ops.under(index, "reshape") is ids
        else None
    )

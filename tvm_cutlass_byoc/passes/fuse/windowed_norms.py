"""Lets a norm write straight into windows and their padding, or read straight out of them.

    take(kernel[norm](x), table)     ->    norm(take(x, table))
    kernel[norm](take(x, table))     ->    norm(take(x, table))

A norm treats each row alone, so it commutes with a lookup of rows. The sweep then gives both to one
kernel, with the `where` that fills any padding as its epilogue.
"""

from collections.abc import Mapping

from ...graph import Graph, Node, Users, ops, sizes
from ...patterns.partitioner import Body
from ...patterns.reductions import is_short_norm
from ...workloads import Norm, Workload
from ..simplify.norms import norm_like


def reopen_norms(graph: Graph, bodies: Mapping[Workload, Body]) -> None:
    users, replacements = graph.users(), {}
    for node in graph.nodes():
        if _is_table_lookup(node) and (kernel := _sole_source(node.args[0], users)):
            if _is_norm(kernel) and kernel.shape[-1] == node.shape[-1]:
                replacements[node] = _before_norm(graph, node, _opened(graph, kernel, bodies))
        elif _is_norm(node):
            sources = (_sole_source(arg, users) for arg in node.args if arg.shape == node.shape)
            if any(each and _is_table_lookup(each) for each in sources):
                replacements[node] = _opened(graph, node, bodies)
    graph.substitute({old: new for old, new in replacements.items() if new})


def _is_table_lookup(node: Node) -> bool:
    """Whether it picks rows of a batch of matrices, as `look_up_rows` has it do."""
    is_take = node.op == "take" and node.args[1].op == "const" and not node.is_fixed
    return is_take and node.rank == node.args[0].rank == 3 and node.attrs.axis == 1


def _is_norm(node: Node) -> bool:
    is_call = node.op == "kernel" and isinstance(node.attrs, Norm) and node.is_tensor
    return is_call and node.attrs.signature.packing is None


def _sole_source(node: Node, users: Users) -> Node | None:
    """What lies under the node's reshapes, if nothing else reads it."""
    while len(users[node]) == 1 and node.op == "reshape":
        node = node.args[0]
    return node if len(users[node]) == 1 else None


def _opened(graph: Graph, kernel: Node, bodies: Mapping[Workload, Body]) -> Node:
    (result,) = bodies[kernel.attrs](graph, kernel.args)
    return result


def _before_norm(graph: Graph, take: Node, result: Node) -> Node | None:
    norm, (rows, table) = ops.under(result, "reshape"), take.args
    # A table that repeats rows would have them normalized again.
    is_short = 2 * sizes.parts(rows.shape[1])[0] >= sizes.parts(take.shape[1])[0]
    if not (is_short and is_short_norm(norm) and norm.shape[-1] == take.shape[-1]):
        return None
    taken = graph.rebuild(take, [graph.reshape(norm.args[0], rows.shape), table])
    return norm_like(graph, norm, [taken, *norm.args[1:]], axes=-1)

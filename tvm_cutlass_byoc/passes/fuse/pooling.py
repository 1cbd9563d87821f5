"""Where only one token of a result is read, the layers before it compute only that token.

    y = norm(dense(a) + x)                 y = norm(dense(a[:, :1]) + x[:, :1])
    return y[:, :1]                 =>     return y

The slice moves back as far as the last attention, which needs every token.
"""

from ...graph import Graph, Node, ops, sizes
from ..simplify.linear import is_dense

# Up to here a dense layer mostly waits for its weights, and the second norm would cost more.
_FEW_ROWS = 256


def compute_only_pooled_tokens(graph: Graph) -> None:
    replacements: dict[Node, Node] = {}
    for cut in (node for node in graph.nodes() if node.op == "strided_slice" and not node.is_fixed):
        if place := _one_row(cut):
            replacements |= _moved_back(graph, cut, *place)
    graph.substitute(replacements)


def _one_row(cut: Node) -> tuple[int, int] | None:
    """The axis, counted from the end, and the index that a slice takes there."""
    axes, begins = ([each.number for each in arg.args] for arg in cut.args[1:3])
    if len(axes) != 1 or begins[0] is None or begins[0] < 0:
        return None
    axis = axes[0] % cut.rank - cut.rank
    return (axis, begins[0]) if axis < -1 and cut.shape[axis] == 1 else None


def _moved_back(graph: Graph, cut: Node, axis: int, index: int) -> dict[Node, Node]:
    def has_rows(node: Node) -> bool:
        return node.rank >= -axis and node.shape[axis] != 1

    if not (has_rows(cut.args[0]) and _is_by_row(cut.args[0])):
        return {}
    users, nodes, narrowed = graph.users(), graph.nodes(), {cut}
    for node in reversed(nodes):
        if has_rows(node) and _is_by_row(node) and narrowed.issuperset(users[node]):
            narrowed.add(node)
    if not any(map(is_dense, narrowed)):
        return {}
    rows = graph.upper_bound(sizes.product(cut.args[0].shape[:-1]))
    if rows is not None and rows <= _FEW_ROWS:
        graph.decline("pooled token", cut, f"it pays only with over {_FEW_ROWS} rows")
        return {}
    # A norm that others read too is computed twice, so that it can still fold into their layers.
    norms = {arg for node in narrowed for arg in node.args if arg.op in ops.NORMS}
    narrowed |= {norm for norm in norms if has_rows(norm) and _is_by_row(norm)}
    new: dict[Node, Node] = {}

    def row_of(node: Node) -> Node:
        return new.get(node) or graph.slice(node, node.rank + axis, index, index + 1)

    for node in (node for node in nodes if node in narrowed and node is not cut):
        count = len(node.args) if node.op in ops.ELEMENTWISE else 1
        parts = [row_of(arg) if has_rows(arg) else arg for arg in node.args[:count]]
        new[node] = graph.rebuild(node, [*parts, *node.args[count:]])
    return {cut: new[cut.args[0]]}


def _is_by_row(node: Node) -> bool:
    """Whether each row of the result comes from that row of its operands, and from weights."""
    if node.is_fixed or not node.is_tensor:
        return False
    is_norm = node.op in ops.NORMS and ops.is_last_axis(node.attrs.axes, node.rank)
    has_weights = (is_norm or is_dense(node)) and all(arg.is_fixed for arg in node.args[1:])
    return has_weights or node.op in ops.ELEMENTWISE

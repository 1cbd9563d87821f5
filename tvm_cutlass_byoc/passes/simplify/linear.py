"""Linear layers take the rank that their users want, so no reshape parts one from its epilogue."""

from collections.abc import Iterable

from ...graph import Extents, Graph, Node, Rule, ops, rule, sizes

_MAX_CHAIN = 8


def is_dense(node: Node) -> bool:
    return node.op == "matmul" and node.args[0].rank >= 2 and node.args[1].rank == 2


def weight_rows(graph: Graph, weight: Node) -> Node:
    """A dense layer's weight as [N, K], which is how it is stored."""
    return weight.args[0] if ops.is_permute(weight, (1, 0)) else graph.permute(weight, (1, 0))


def is_layer(node: Node) -> bool:
    """Whether it is a dense layer, or one with a matrix for each group of rows."""
    return is_dense(node) or (node.op == "grouped_matmul" and node.is_tensor)


def rows_of(graph: Graph, layer: Node) -> Node:
    """A layer's weight as [N, K], or as [groups, N, K]."""
    return weight_rows(graph, layer.args[1]) if is_dense(layer) else layer.args[1]


def lift_reshapes(graph: Graph, tidy: Iterable[Rule]) -> None:
    nodes, users = graph.nodes(), graph.users()

    # A dense matmul, and each elementwise op after it, for as long as there is one user.
    chained: set[Node] = set()
    for node in nodes:
        is_epilogue = _is_rowwise(node) and any(
            arg in chained and arg.shape == node.shape for arg in node.args
        )
        if len(users[node]) == 1 and (is_dense(node) or is_epilogue):
            chained.add(node)

    # Users come first, so one reshape at the end reaches every layer of a stack.
    rows: dict[Node, Extents] = {}
    for node in reversed(nodes):
        wanted = _leading_axes(node) if node.op == "reshape" else rows.get(node)
        if wanted is not None:
            rows.update((arg, wanted) for arg in _row_operands(node) if arg in chained)

    def rebuild(node: Node, args: list[Node]) -> Node:
        if node in rows and rows[node] != node.shape[:-1]:
            by_row = _row_operands(node)
            for index, (old, new) in enumerate(zip(node.args, args, strict=True)):
                if old in by_row and not (index and is_dense(node)):
                    args[index] = graph.reshape(new, rows[node] + new.shape[-1:])
                elif new.is_tensor and not is_dense(node):
                    args[index] = graph.reshape(new, new.shape[-1:])
        result = graph.rebuild(node, args)
        return graph.reshape(result, node.shape) if node in rows else result

    graph.apply(tidy, rebuild)


@rule("add")
def put_linear_first(graph: Graph, node: Node) -> Node | None:
    """bias + x @ w  ->  x @ w + bias"""
    is_second = [_is_linear(graph, arg) for arg in node.args] == [False, True]
    return graph.rebuild(node, node.args[::-1]) if is_second else None


def _is_linear(graph: Graph, node: Node) -> bool:
    """Whether `node` is a dense matmul, or an elementwise chain after one, with one user."""
    for _ in range(_MAX_CHAIN):
        if graph.is_shared(node) or node.op not in ops.ELEMENTWISE:
            break
        node = node.args[0]
    return is_dense(node) and not graph.is_shared(node)


def _is_rowwise(node: Node) -> bool:
    """Whether `node` is elementwise, and each operand has a row for every row or one for all."""
    return node.op in ops.ELEMENTWISE and all(
        arg.shape[:-1] == node.shape[:-1] or not sizes.squeezed(arg.shape[:-1]) for arg in node.args
    )


def _row_operands(node: Node) -> list[Node]:
    if node.op in ("reshape", "matmul"):
        return [node.args[0]]
    return [arg for arg in node.args if arg.rank and arg.shape[:-1] == node.shape[:-1]]


def _leading_axes(reshape: Node) -> Extents | None:
    """The leading axes of a reshape that keeps its operand's rows whole."""
    width = reshape.args[0].shape[-1:]
    for cut in reversed(range(1, reshape.rank)):
        if (sizes.product(reshape.shape[cut:]),) == width:
            return reshape.shape[:cut]
    return None

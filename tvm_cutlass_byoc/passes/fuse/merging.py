"""Dense layers that share an input become one, whatever their widths are."""

import itertools
from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass

from tvm import relax

from ...graph import OUTPUT, Graph, Node, Users, ops, sizes
from ...patterns.regions import fused_into
from ...workloads.dtypes import DTYPES
from ..simplify.casts import unwidened
from ..simplify.linear import is_dense, weight_rows

# What takes the sums of a quantized layer to its result, and may quantize that again.
_SCALING = ("astype", "add", "subtract", "multiply", "divide", "round", "clip")


@dataclass(frozen=True)
class Projection:
    """`result` is `astype(matmul(x, weight) + bias)`, where all but the matmul are optional."""

    matmul: Node
    bias: Node | None
    result: Node

    @classmethod
    def ending_in(cls, result: Node) -> "Projection | None":
        node, bias = result.args[0] if result.op == "astype" else result, None
        if node.op == "add" and ops.is_per_column(node.args[1], node) and _is_given(node.args[1]):
            node, bias = node.args
        is_whole = is_dense(node) and node.shape == result.shape and isinstance(node.shape[-1], int)
        return cls(node, bias, result) if is_whole and _is_given(node.args[1]) else None

    @property
    def rows(self) -> Node:
        """Its input, before any reshape that only regroups the rows."""
        x = self.matmul.args[0]
        regroups = x.op == "reshape" and x.args[0].shape[-1:] == x.shape[-1:] and x.args[0].rank > 1
        return x.args[0] if regroups else x

    @property
    def is_fixed(self) -> bool:
        """Whether its weights can be prepared beforehand."""
        return all(each.is_fixed for each in (self.matmul.args[1], self.bias) if each)

    @property
    def width(self) -> int:
        return int(self.result.expr.ty.shape[-1])

    def weight_rows(self, graph: Graph) -> Node:
        return weight_rows(graph, self.matmul.args[1])

    def bias_vector(self, graph: Graph) -> Node:
        if self.bias is None:
            return graph.full(0, (self.width,), self.matmul.dtype)
        return graph.reshape(self.bias, (self.width,))

    def with_weights(self, graph: Graph, weight: Node, bias: Node | None) -> Node:
        """This layer with another [K, N] weight and bias."""
        result = graph.rebuild(self.matmul, [self.rows, weight])
        result = graph.call(relax.op.add, result, bias) if bias else result
        return graph.cast(result, self.result.dtype)


def projection_of(matmul: Node, users: Users) -> Projection | None:
    """The longest one that starts at `matmul`, and whose steps have no other reader."""
    found = Projection.ending_in(matmul)
    while found and len(readers := users[found.result]) == 1 and not unwidened(readers[0]):
        longer = Projection.ending_in(readers[0])
        if longer is None or longer.matmul is not matmul:
            break
        found = longer
    return found


def merge_dense_layers(graph: Graph) -> None:
    """x @ wq + bq, x @ wk + bk  ->  split(x @ concat(wq, wk) + concat(bq, bk))"""
    users, groups, fused = graph.users(), defaultdict(list), fused_into(graph)
    for node in graph.nodes():
        layer = projection_of(node, users) if is_dense(node) and not node.is_fixed else None
        if layer and _ends_here(layer.result, users, fused):
            groups[layer.rows, node.args[1].dtype, node.dtype, layer.result.dtype].append(layer)
    replacements: dict[Node, Node] = {}
    for group in (group for group in groups.values() if len(group) > 1):
        if not (all(layer.is_fixed for layer in group) or _lie_side_by_side(graph, group)):
            continue  # Every call would copy them.
        replacements |= zip((layer.result for layer in group), _merged(graph, group), strict=True)
    graph.substitute(replacements)


def merge_quantized_layers(graph: Graph) -> None:
    """Merges 8-bit layers, whose products go through equal steps with scales of their own."""
    users, groups, fused = graph.users(), defaultdict(list), fused_into(graph)
    for node in filter(_is_quantized_layer, graph.nodes()):
        chain = _scaling_from(node, users)
        if _ends_here(chain[-1], users, fused):
            steps = tuple(itertools.starmap(_step_of, itertools.pairwise(chain)))
            groups[node.args[0], node.args[1].dtype, node.dtype, steps].append(chain)
    replacements: dict[Node, Node] = {}
    for chains in (chains for chains in groups.values() if len(chains) > 1):
        parts = _merged_chains(graph, chains)
        replacements |= zip((chain[-1] for chain in chains), parts, strict=True)
    graph.substitute(replacements)


def note_unmerged_layers(graph: Graph) -> None:
    """Say why layers that still share an input do so. After every fusion that merges them."""
    first_readers: dict[Node, Node] = {}
    for node in (node for node in graph.nodes() if is_dense(node) and not node.is_fixed):
        if first_readers.setdefault(ops.under(node.args[0], "reshape"), node) is not node:
            reason = "it or a layer on the same input has its own epilogue, type or computed weight"
            if not node.args[1].is_fixed:
                reason = "each call would copy the weights, which are neither bound nor lifted"
            graph.decline("merge dense layers", node, reason)


def _ends_here(node: Node, users: Users, fused: Container[Node]) -> bool:
    """Whether a slice of a wider result would serve as well: no epilogue follows, and no output.

    A result that is sliced, as a rotation's is, is stored whatever else reads it.
    """
    is_sliced = any(user.op == "strided_slice" for user in users[node])
    return (is_sliced and OUTPUT not in users[node]) or all(
        _ends_here(user, users, fused)
        if unwidened(user) or (user.op == "reshape" and OUTPUT in users[user])
        else user is not OUTPUT and not (user in fused and user.op in ops.ELEMENTWISE)
        for user in users[node]
    )


def _merged(graph: Graph, group: Sequence[Projection]) -> list[Node]:
    weights, concat = [layer.matmul.args[1] for layer in group], relax.op.concat
    if all(weight.op == "permute_dims" for weight in weights):
        rows = [layer.weight_rows(graph) for layer in group]
        weight = graph.permute(_whole_of(rows) or graph.call(concat, rows, axis=0), (1, 0))
    else:
        weight = graph.call(concat, weights, axis=1)
    bias = None
    if any(layer.bias for layer in group):
        vectors = [layer.bias_vector(graph) for layer in group]
        bias = _whole_of(vectors) or graph.call(concat, vectors, axis=0)
    result = group[0].with_weights(graph, weight, bias)
    return split_like(graph, result, [layer.result for layer in group])


def _lie_side_by_side(graph: Graph, group: Sequence[Projection]) -> bool:
    has_biases = any(layer.bias for layer in group)
    return bool(
        _whole_of([layer.weight_rows(graph) for layer in group])
        and (not has_biases or _whole_of([layer.bias_vector(graph) for layer in group]))
    )


def _whole_of(parts: Sequence[Node]) -> Node | None:
    """The tensor whose slices along its first axis are `parts`, in order and with none missing."""
    whole, start = next(iter(parts[0].args), parts[0]), 0
    for part in parts:
        is_slice = part.op == "strided_slice" and part.args[0] is whole
        if not is_slice or not isinstance(part.shape[0], int):
            return None
        axes, begins, _, *steps = ([each.number for each in arg.args] for arg in part.args[1:])
        if (axes, begins) != ([0], [start]) or steps not in ([], [[1]]):
            return None
        start += part.shape[0]
    return whole if start == whole.shape[0] else None


def _is_quantized_layer(node: Node) -> bool:
    if not is_dense(node) or node.is_fixed or not isinstance(node.shape[-1], int):
        return False
    weight = node.args[1]
    return weight.is_fixed and weight.dtype in DTYPES and DTYPES[weight.dtype].bytes == 1


def _scaling_from(matmul: Node, users: Users) -> list[Node]:
    """The matmul, and each step after it whose other operands have one value for a column."""
    chain = [matmul]
    while len(readers := users[chain[-1]]) == 1 and (step := readers[0]).op in _SCALING:
        others = (arg for arg in step.args if arg is not chain[-1])
        if step.shape != matmul.shape or not all(
            arg.is_fixed and not sizes.squeezed(arg.shape[:-1]) for arg in others
        ):
            break
        chain.append(step)
    return chain


def _step_of(before: Node, step: Node) -> Hashable:
    """All of a step but the values of its tensors."""
    return step.op, step.dtype, *(arg is before if arg.is_tensor else arg for arg in step.args)


def _merged_chains(graph: Graph, chains: Sequence[Sequence[Node]]) -> list[Node]:
    matmuls, *later = zip(*chains, strict=True)
    widths, concat = [int(matmul.expr.ty.shape[-1]) for matmul in matmuls], relax.op.concat

    def joined(operands: Sequence[Node]) -> Node:
        if len(set(operands)) == 1 and not sizes.squeezed(operands[0].shape):
            return operands[0]
        vectors = (graph.reshape(each, each.shape[-1:]) for each in operands)
        return graph.call(concat, [*map(graph.broadcast, vectors, zip(widths))], axis=0)

    weight = graph.call(concat, [matmul.args[1] for matmul in matmuls], axis=1)
    result, before = graph.rebuild(matmuls[0], [matmuls[0].args[0], weight]), matmuls[0]
    for steps in later:
        operands = zip(*(step.args for step in steps), strict=True)
        args = [result if each[0] is before else joined(each) for each in operands]
        result, before = graph.rebuild(steps[0], args), steps[0]
    return split_like(graph, result, [chain[-1] for chain in chains])


def split_like(graph: Graph, node: Node, likes: Sequence[Node], axes: int = 1) -> list[Node]:
    """The columns of `node` in these tensors' shapes, whose last `axes` run over columns."""
    widths = (sizes.product(like.shape[-axes:]) for like in likes[:-1])
    parts = graph.call(relax.op.split, node, [*itertools.accumulate(widths)], node.rank - 1)
    return [graph.reshape(graph.item(parts, n), like.shape) for n, like in enumerate(likes)]


def _is_given(node: Node) -> bool:
    """Whether no other layer can be needed to compute this."""
    return node.is_fixed or not ops.under(node, "astype", "strided_slice", "item", *ops.VIEWS).args

"""Finds the calls of a partitioned model that can work on packed tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

import sympy

from ...graph import Graph, Node, reachable
from ...workloads import Attention, Declined, View, Workload
from ...workloads.sizes import ONE, Size, product
from ...workloads.views import COLUMN, INNER, OUTER, ROW
from ..program import Program

# A dynamic dimension is sampled above this, and no static size reaches it.
_DYNAMIC = 2**40


@dataclass(frozen=True)
class Encoder:
    graph: Graph
    bias: Node  # The one mask of its attention layers.
    # The calls that pass tokens to or from attention, each with the arguments that hold tokens.
    calls: Mapping[Node, set[int]]
    workloads: Mapping[Node, Workload]  # Every call of the graph has one, at sampled sizes.
    batch: Size  # Sampled too, as is the length.
    length: Size

    def token_arguments(self, call: Node) -> set[int]:
        """Empty unless the call reads and writes whole tokens, each from its own alone."""
        workload, tokens = self.workloads[call], self.batch * self.length
        has_planes = any(_has_planes(view, tokens) for view in workload.by_token()[0])
        return set() if has_planes else _token_arguments(workload, tokens)

    def positions_read(self, call: Node, number: int) -> range | None:
        """The positions that a call reads in an argument that holds tokens, unless it is all."""
        workload = self.workloads[call]
        sequence = product(workload.signature.buffers[number].shape).divided_by(self.batch)
        if sequence is None or not (width := sequence.divided_by(self.length)):
            return None
        ends: list[int] = []
        for view in (view for view in workload.operands if view.buffer == number):
            first = last = view.offset.coefficient % sequence.coefficient
            for size, stride in zip(view.shape, view.strides, strict=True):
                last += (size.coefficient - 1) * (stride.coefficient % sequence.coefficient)
            ends += (end // width.coefficient for end in (first, last))
        found = range(min(ends, default=0), max(ends, default=_DYNAMIC) + 1)
        is_static = found.stop <= min(self.length.coefficient, _DYNAMIC)
        return found if is_static and len(found) < self.length.coefficient else None


def origin(node: Node) -> Node:
    """The call, if `node` is one of its results."""
    return node.args[0] if node.op == "item" else node


def find_encoder(program: Program) -> Encoder:
    """Raises Declined if a hidden token could reach a kept one other than through a mask."""
    if len(graphs := program.functions["main"].graphs) != 1:
        raise Declined("its main function is not a single block")
    nodes = graphs[0].nodes()
    workloads = _sampled({node: node.attrs for node in nodes if node.op == "kernel"})
    layers = {node: each for node, each in workloads.items() if isinstance(each, Attention)}
    masks = {_mask(*layer) for layer in layers.items()}
    if len(masks) != 1 or (bias := masks.pop()) is None:
        raise Declined("its attention layers are not all self-attention with one padding mask")
    shape = next(iter(layers.values())).outputs[0].shape
    tokens = shape[OUTER] * shape[ROW]
    found = {node: _token_arguments(each, tokens) for node, each in workloads.items()}
    calls = {node: numbers for node, numbers in found.items() if numbers}
    if not layers.keys() <= calls.keys():
        raise Declined("its attention does not read queries, keys and values token by token")

    neighbours: dict[Node, set[Node]] = {node: set() for node in calls}
    for node, numbers in calls.items():
        for source in {origin(node.args[number]) for number in numbers} & calls.keys():
            neighbours[node].add(source)
            neighbours[source].add(node)
    reached = reachable(layers, neighbours.__getitem__)

    _check_planes(graphs[0], {node: workloads[node] for node in reached}, tokens)

    # What TVM computes between two layers might carry padded positions into kept ones.
    unpacked: set[Node] = set()
    for node in nodes:
        if node in reached and not unpacked.isdisjoint(node.args):
            raise Declined("work that is not token by token lies between its layers")
        follows = any(arg in unpacked or origin(arg) in reached for arg in node.args)
        if follows and origin(node) not in reached:
            unpacked.add(node)
    calls = {node: calls[node] for node in reached}
    return Encoder(graphs[0], bias, calls, workloads, shape[OUTER], shape[ROW])


def _sampled(workloads: Mapping[Node, Workload]) -> dict[Node, Workload]:
    """Each symbol is a large prime, so that two sizes are equal only if they always are."""
    distinct = set(workloads.values())
    names = {symbol.name for each in distinct for symbol in each.signature.symbols}
    primes = dict(zip(names, map(int, sympy.primerange(_DYNAMIC, 2 * _DYNAMIC)), strict=False))
    static = {each: each.at(each.signature.values(primes)) for each in distinct}
    return {node: static[each] for node, each in workloads.items()}


def _mask(kernel: Node, attention: Attention) -> Node | None:
    """The bias, if it is one whole tensor with a value for each token."""
    if (bias := attention.mask.bias) is None:
        return None
    batch, _, queries, keys = bias.shape
    shape = attention.signature.buffers[bias.buffer].shape
    whole = View.whole(bias.buffer, bias.dtype, (batch, ONE, ONE, keys)).broadcast(bias.shape)
    is_mask = bias == whole and (shape[0], shape[-1], product(shape)) == (batch, keys, batch * keys)
    return kernel.args[bias.buffer] if is_mask and len(shape) > 1 and queries == keys else None


def _has_planes(view: View, tokens: Size) -> bool:
    """Whether its tensor is [head, token, column], and so holds every token once for each head."""
    return view.shape[INNER] != ONE and view.strides[INNER] == tokens * view.shape[COLUMN]


def _check_planes(graph: Graph, encoder: Mapping[Node, Workload], tokens: Size) -> None:
    """Packing moves whole tokens, so such a tensor must pass straight from call to call."""
    reads: set[tuple[Node, Node]] = set()
    writes: set[tuple[Node, Node]] = set()
    users = graph.users()
    for node, workload in encoder.items():
        for view in (view for view in workload.by_token()[0] if _has_planes(view, tokens)):
            if view.buffer < len(node.args):
                reads.add((node.args[view.buffer], node))
            else:
                writes.update((node, user) for user in users[node])
    if reads != writes:
        raise Declined("a tensor that holds each head's tokens apart enters or leaves its layers")


def _token_arguments(workload: Workload, tokens: Size) -> set[int]:
    """Empty unless the call computes each token from that token, or from its sequence."""
    varying, shared = workload.by_token()
    buffers = workload.signature.buffers

    def holds_tokens(view: View) -> bool:
        """Whether its buffer has one run of elements a token, and each row lies in its own."""
        size, axes = product(buffers[view.buffer].shape), [INNER, COLUMN]
        if _has_planes(view, tokens):
            size, axes = view.strides[INNER], [COLUMN]
        width = size.divided_by(tokens)
        reach = view.offset.coefficient + sum(
            (view.shape[axis].coefficient - 1) * view.strides[axis].coefficient for axis in axes
        )
        return (
            width is not None
            and reach < width.coefficient
            and view.shape[OUTER] * view.shape[ROW] == tokens
            and (view.strides[ROW] == width or view.shape[ROW] == ONE)
            and (view.strides[OUTER] == width * view.shape[ROW] or view.shape[OUTER] == ONE)
        )

    numbers = {view.buffer for view in varying}
    if not varying or not all(map(holds_tokens, varying)) or numbers & {v.buffer for v in shared}:
        return set()
    return {number for number in numbers if number < workload.outputs[0].buffer}

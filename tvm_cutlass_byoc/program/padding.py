"""Makes a partitioned encoder compute only the tokens that its attention mask keeps.

    h = embed(ids)                      h = pack(embed(ids))
    h = attention(dense(h), mask)  =>   h = attention(dense(h, table), mask, table)
    return norm(h)                      return unpack(norm(h, table))

Tensors keep their shapes. The kernels read from the table how many rows are in use.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import sympy
import tvm

from ..errors import CutlassError
from ..graph import Extent, Graph, Node, sizes
from ..workloads import Attention, Buffer, Declined, View, Workload
from ..workloads.sizes import ONE, Size, product
from ..workloads.views import COLUMN, INNER, OUTER, ROW
from .packing import Packing
from .program import Program


def drop_padding(program: Program) -> None:
    try:
        graph, encoder, bias = _find_encoder(program)
    except Declined as declined:
        if program.packs:
            raise CutlassError(
                f"This model's padding cannot be dropped: {declined}. "
                "Compile it without drop_padding."
            ) from None
        return _decline(program, str(declined))
    if not (program.packs or program.may_pack):
        return _decline(program, "it could be dropped, but drop_padding was not asked for")
    packing = Packing(graph, bias, _at_upper_bounds(bias.shape[0], graph))
    packed: dict[Node, Node] = {}

    def rebuild(node: Node, args: list[Node]) -> Node:
        """Each node gets its unpacked value. Those that only the encoder reads then die."""
        if node in encoder:
            for number in encoder[node]:
                args[number] = packed.get(node.args[number]) or packing.pack(args[number])
            args = [packing.bias if arg is bias else arg for arg in args] + [packing.table]
            workload = _with_table(node.attrs, args)
            packed[node] = graph.own_op("kernel", args, workload, node.expr.ty)
        elif node.op == "item" and node.args[0] in encoder:
            packed[node] = graph.rebuild(node, args)
        else:
            return graph.rebuild(node, args)
        return packing.unpack(packed[node]) if node.is_tensor else packed[node]

    graph.apply((), rebuild)


def _decline(program: Program, reason: str) -> None:
    """The first attention stands for the model. One with none has no padding."""
    for graph in program.functions["main"].graphs:
        if layers := [node for node in graph.nodes() if isinstance(node.own_attrs, Attention)]:
            return graph.decline("drop padding", layers[0], reason)


def _at_upper_bounds(extent: Extent, graph: Graph) -> int:
    """The size may be a product: multiple choice runs a sequence for each choice of a question."""
    analyzer, size = tvm.sym.Analyzer(), sizes.to_expr(extent)
    for symbol in tvm.tirx.analysis.undefined_vars(size):
        analyzer.bind(symbol, sizes.to_expr(graph.highs[symbol.name]))
    return int(analyzer.simplify(size))


def _with_table(workload: Workload, args: Sequence[Node]) -> Workload:
    """The workload with the table as its last argument. A packed weight is no weight."""
    *others, table = args
    buffers, number = workload.signature.buffers, len(others)
    weights = [n for n, arg in enumerate(others) if arg.is_fixed]
    workload = workload.with_weights(weights, [n for n in weights if buffers[n].settled])
    wider = list(workload.signature.buffers)
    wider.insert(number, Buffer((Size(int(table.expr.ty.shape[0])),), table.dtype))
    numbers = [old + (old >= number) for old in range(len(buffers))]
    signature = replace(workload.signature, buffers=tuple(wider), packing=number)
    return workload.placed(numbers, signature)


def _find_encoder(program: Program) -> tuple[Graph, dict[Node, set[int]], Node]:
    """The calls that pass tokens to or from attention, each with the arguments that hold tokens.

    Also returns their graph, and the one mask of the attention layers.
    """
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

    def origin(node: Node) -> Node:
        return node.args[0] if node.op == "item" else node

    neighbours: dict[Node, set[Node]] = {node: set() for node in calls}
    for node, numbers in calls.items():
        for source in {origin(node.args[number]) for number in numbers} & calls.keys():
            neighbours[node].add(source)
            neighbours[source].add(node)
    reached, pending = set[Node](layers), list[Node](layers)
    while pending:
        fresh = neighbours[pending.pop()] - reached
        reached |= fresh
        pending += fresh

    _check_planes(graphs[0], {node: workloads[node] for node in reached}, tokens)

    # What TVM computes between two layers might carry padded positions into kept ones.
    unpacked: set[Node] = set()
    for node in nodes:
        if node in reached and not unpacked.isdisjoint(node.args):
            raise Declined("work that is not token by token lies between its layers")
        follows = any(arg in unpacked or origin(arg) in reached for arg in node.args)
        if follows and origin(node) not in reached:
            unpacked.add(node)
    return graphs[0], {node: calls[node] for node in reached}, bias


def _sampled(workloads: Mapping[Node, Workload]) -> dict[Node, Workload]:
    """Each symbol is a large prime, so that two sizes are equal only if they always are."""
    distinct = set(workloads.values())
    names = {symbol.name for each in distinct for symbol in each.signature.symbols}
    primes = dict(zip(names, map(int, sympy.primerange(2**40, 2**41)), strict=False))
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

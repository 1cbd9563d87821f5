"""Makes a partitioned encoder compute only the tokens that its attention mask keeps.

    h = embed(ids)                      h = pack(embed(ids))
    h = attention(dense(h), mask)  =>   h = attention(dense(h, table), mask, table)
    return norm(h)                      return unpack(norm(h, table))

Tensors keep their shapes. The kernels read from the table how many rows are in use. A call in
which anything reads a hidden position computes every token.
"""

from collections.abc import Sequence
from dataclasses import replace

import tvm

from ...errors import CutlassError
from ...graph import Extent, Graph, Node, sizes
from ...workloads import Attention, Buffer, Declined, Workload
from ...workloads.sizes import Size
from ..program import Program
from .encoder import Encoder, find_encoder, origin
from .hidden import HiddenReads
from .packing import Packing, zeroed


def drop_padding(program: Program) -> None:
    try:
        encoder = find_encoder(program)
    except Declined as declined:
        if program.packs:
            raise CutlassError(
                f"This model's padding cannot be dropped: {declined}. "
                "Compile it without drop_padding."
            ) from None
        return _decline(program, str(declined))
    if not (program.packs or program.may_pack):
        return _decline(program, "it could be dropped, but drop_padding was not asked for")
    reads = HiddenReads(encoder)
    if reader := reads.reader_of_all:
        _decline(program, f"{reader.describe()} reads every position, hidden or not")
    if program.packs or not reader:  # On request, token outputs have their zeros even so.
        _pack(encoder, reads)


def _pack(encoder: Encoder, reads: HiddenReads) -> None:
    graph, bias, calls = encoder.graph, encoder.bias, encoder.calls
    packing = Packing(graph, bias, reads.needs_all(), _at_upper_bounds(bias.shape[0], graph))
    packed: dict[Node, Node] = {}

    def rebuild(node: Node, args: list[Node]) -> Node:
        """Each node gets its unpacked value. Those that only the encoder reads then die."""
        if node in calls:
            for number in calls[node]:
                args[number] = packed.get(node.args[number]) or packing.pack(args[number])
            args = [packing.bias if arg is bias else arg for arg in args] + [packing.table]
            workload = _with_table(node.attrs, args)
            packed[node] = graph.own_op("kernel", args, workload, node.expr.ty)
        elif origin(node) in calls:
            packed[node] = graph.rebuild(node, args)
        else:
            return zeroed(graph, graph.rebuild(node, args), reads.zero_products.get(node))
        return packing.unpack(packed[node]) if node.is_tensor else packed[node]

    def output(new: Node, old: Node) -> Node:
        if new.op == "tuple":
            return graph.rebuild(new, list(map(output, new.args, old.args)))
        return zeroed(graph, new, reads.zero_outputs.get(old))

    roots = graph.roots
    graph.apply((), rebuild)
    graph.roots = list(map(output, graph.roots, roots))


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
    workload = workload.with_weights(weights, [n for n in weights if buffers[n].is_early])
    wider = list(workload.signature.buffers)
    wider.insert(number, Buffer((Size(int(table.expr.ty.shape[0])),), table.dtype))
    numbers = [old + (old >= number) for old in range(len(buffers))]
    signature = replace(workload.signature, buffers=tuple(wider), packing=number)
    return workload.placed(numbers, signature)

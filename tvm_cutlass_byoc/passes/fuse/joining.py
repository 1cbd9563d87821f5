"""Joins two calls that one kernel can do into a `Fused` workload.

    qkv, *moments = dense(x, w)
    h = attention(qkv, mask)        =>    qkv, *moments, h = dense_attention(x, w, mask)

The profiler then chooses, for each size, between that kernel and the two calls.
"""

from collections.abc import Sequence

from ...graph import Graph, Node, Users, post_order
from ...kernels import require_fused_kernel
from ...patterns.partitioner import add_kernel, results_of
from ...workloads import Declined, Fused, ProjectedAttention, RotaryProjection, Router
from ..program import Program, tensors_of

FUSIONS: tuple[type[Fused], ...] = (RotaryProjection, ProjectedAttention, Router)


def join_calls(program: Program) -> None:
    for fusion in FUSIONS:
        for graph in program.graphs():
            users, replacements = graph.users(), dict[Node, Node]()
            for node in graph.nodes():
                if node.op == "kernel" and isinstance(node.attrs, fusion.kinds[1]):
                    with graph.attempt("join to its producer", node):
                        replacements |= _join(program, graph, fusion, node, users)
            graph.substitute(replacements)


def _join(
    program: Program, graph: Graph, fusion: type[Fused], consumer: Node, users: Users
) -> dict[Node, Node]:
    passed, *others = consumer.args
    producer = passed.args[0] if passed.op == "item" and passed.expr.index == 0 else passed
    if producer.op != "kernel" or type(producer.attrs) is not fusion.kinds[0]:
        raise Declined(f"it does not read the plain result of one {fusion.producer_name}")
    if len(users[passed]) > 1:
        raise Declined("its producer's result has another reader")
    if producer in post_order(others):
        raise Declined("its other arguments depend on its producer")

    pair = producer, consumer
    names = [(*node.args, *tensors_of(node)[len(node.args) :]) for node in pair]
    names[1] = ((producer, 0), *names[1][1:])
    workload, order = fusion.of(producer.attrs, consumer.attrs, names)
    require_fused_kernel(workload, program.options)
    old = [result for node in pair for result in results_of(graph, node)]
    arguments = [name for name in order if isinstance(name, Node)]
    new = add_kernel(graph, workload, arguments, [result.expr.ty for result in old])
    bodies = program.bodies[graph]

    def body(at: Graph, args: Sequence[Node]) -> list[Node]:
        given = dict(zip(arguments, args, strict=True))
        first = bodies[producer.attrs](at, [given[arg] for arg in producer.args])
        return [*first, *bodies[consumer.attrs](at, [first[0], *(given[arg] for arg in others)])]

    bodies.setdefault(workload, body)
    return dict(zip(old, new, strict=True))

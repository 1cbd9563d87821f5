"""Makes one function of the work on weights that equal layers repeat, so TVM compiles it once.

prepare_weights(q0, k0, q1, k1):              prepare_weights(q0, k0, q1, k1):
    return concat(q0, k0), concat(q1, k1)  =>     return part(q0, k0), part(q1, k1)
"""

from collections import defaultdict
from collections.abc import Iterable

import tvm
import tvm_ffi
from tvm import relax

from ..graph import Function, Graph, Node, map_regions, post_order, reachable
from ..passes.lifting import PREPARE

Part = tuple[list[Node], list[Node]]  # The weights that it reads, and its results.
_LEAST_NODES = 3  # Fewer ops are no more work for TVM than a call is.


def with_shared_preparation(mod: tvm.IRModule) -> tvm.IRModule:
    if PREPARE not in mod:
        return mod
    builder = relax.BlockBuilder(mod.clone())

    def share(graph: Graph) -> None:
        equal_parts: dict[tvm_ffi.StructuralKey, list[Part]] = defaultdict(list)
        for weights, results in _parts(graph):
            function = Function.computing("part", [each.expr for each in weights], results)
            private = function.to_relax().without_attr("global_symbol")
            equal_parts[tvm_ffi.StructuralKey(private)].append((weights, results))
        calls: dict[Node, Node] = {}
        for key, parts in equal_parts.items():
            if len(parts) > 1:
                callee = builder.add_func(relax.utils.copy_with_new_vars(key.key), "prepare_part")
                for weights, results in parts:
                    call = graph.call(callee, *weights)
                    calls |= {each: graph.item(call, n) for n, each in enumerate(results)}
        graph.substitute(calls)

    builder.update_func(mod.get_global_var(PREPARE), map_regions(mod[PREPARE], share))
    return builder.get()


def _parts(graph: Graph) -> Iterable[Part]:
    """The results, in groups that share no work. Each group computes its own constants."""
    linked: dict[Node, list[Node]] = {}
    for node in graph.nodes():
        if node not in graph.roots and any(x in linked or _is_weight(x) for x in node.args):
            linked[node] = [arg for arg in node.args if arg in linked]
            for arg in linked[node]:
                linked[arg].append(node)
    left = dict.fromkeys(x for root in graph.roots for x in root.args if x in linked)
    while left:
        group = reachable([next(iter(left))], linked.__getitem__)
        results = [each for each in left if each in group]
        left = dict.fromkeys(each for each in left if each not in group)
        if len(group) >= _LEAST_NODES:
            yield list(filter(_is_weight, post_order(results))), results


def _is_weight(node: Node) -> bool:
    return node.op == "leaf" and isinstance(node.expr, relax.Var)

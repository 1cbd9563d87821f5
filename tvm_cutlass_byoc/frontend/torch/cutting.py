"""Cuts an ATen graph round the ops that do not import, so that each costs only itself."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import fx
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.utils import _pytree as pytree

from ..tracing.values import DTYPES
from .aten_graphs import IS_CONSTANT, picker
from .calls import dtype_name
from .ops import converter_of

# A piece with none of these in an op's name is not worth a build.
_HEAVY = ("linear", "matmul", "mm", "convolution", "attention", "norm")
_AFTER = "after"


def cut(module: fx.GraphModule, refused: Set[Any]) -> set[str]:
    """Moves each piece that is worth a build into a submodule. Returns the ops that it leaves."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    devices = {x.device for node in calls for x in _tensors(node) if _is_heavy(node)}
    device = max(devices, key=lambda each: each.type == "cuda", default=None)
    # Sizes that the inputs give are worked out before any piece, which then takes them as inputs.
    on_host = {
        node for node in module.graph.nodes if node.op == "placeholder" and not _tensors(node)
    }
    for node in calls:
        is_size = isinstance(node.meta.get("val"), torch.SymInt)
        if is_size and on_host.issuperset(node.all_input_nodes):
            on_host.add(node)
    supported = {node for node in calls if node.target not in refused and _imports(node, device)}
    left = [node for node in calls if node not in supported and node not in on_host]
    # An edge from each effect or random op to the next keeps them in order while pieces move.
    ordered = [node for node in left if node.is_impure()]
    for earlier, later in itertools.pairwise(ordered):
        later.update_kwarg(_AFTER, earlier)
    support = create_op_support(lambda _, node: node in supported and node not in on_host)
    partitioner = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
    pieces = [x for x in partitioner.propose_partitions() if any(map(_is_heavy, x.nodes))]
    partitioner.fuse_partitions(pieces)
    for node in module.graph.nodes:
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != _AFTER}
    module.recompile()
    return {_name(node) for node in left if _tensors(node) and node.target is not operator.getitem}


def boxed(module: fx.GraphModule, runner: Callable[[Any], Any]) -> Callable[[list[Any]], Any]:
    """A cut graph as a function of one list. `runner` gives such a function for each submodule.

    Python never unpacks the weights that only a piece reads, since the GPU idles meanwhile.
    """
    graph = fx.Graph()
    given = graph.placeholder("given")
    places = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}

    @functools.cache
    def copy(node: fx.Node) -> fx.Node:
        if node in places:
            return graph.call_function(operator.getitem, (given, places[node]))
        if node.op != "call_module":
            return graph.node_copy(node, copy)
        part, sources = module.get_submodule(node.target), node.args
        for placeholder, source in zip(
            part.graph.find_nodes(op="placeholder"), sources, strict=True
        ):
            if source.op == "get_attr" or IS_CONSTANT in source.meta:
                placeholder.meta[IS_CONSTANT] = True
        others = [each for each in sources if each not in places]
        order = places | {each: len(places) + number for number, each in enumerate(others)}
        pick, run = picker([order[each] for each in sources]), runner(part)

        def piece(given: list[Any], others: list[Any]) -> Any:
            return run(pick(given + others))

        return graph.call_function(piece, (given, list(map(copy, others))))

    for node in module.graph.nodes:
        if node not in places:
            copy(node)
    return fx.GraphModule(module, graph).forward


def split_views(graph: fx.Graph) -> tuple[list[fx.Node], fx.GraphModule]:
    """The tensors that a piece computes, and a module that views them and its arguments as results.

    A build's outputs are copies, so PyTorch takes the views, which then alias as they should.
    """
    tail, roots = fx.Graph(), list[fx.Node]()
    computed = tail.placeholder("computed")
    arguments = tail.placeholder("arguments")
    places = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}

    @functools.cache
    def copy(node: fx.Node) -> fx.Node:
        if node in places:
            return tail.call_function(operator.getitem, (arguments, places[node]))
        source = node.args[0] if node.target is operator.getitem else node
        if getattr(source.target, "is_view", False) or not _tensors(node):
            return tail.node_copy(node, copy)
        roots.append(node)
        return tail.call_function(operator.getitem, (computed, len(roots) - 1))

    tail.output(fx.map_arg(graph.output_node().args[0], copy))
    return roots, fx.GraphModule({}, tail)


def values_of(module: fx.GraphModule, nodes: Sequence[fx.Node], args: Sequence[Any]) -> list[Any]:
    """What PyTorch computes for these nodes."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.graph_copy(module.graph, copies)
    graph.output([copies[node] for node in nodes])
    return fx.Interpreter(module, graph=graph).run(*args)


def _imports(node: fx.Node, device: torch.device | None) -> bool:
    """A scalar on the host may join tensors on a GPU."""
    results, operands = _tensors(node), [x for each in node.all_input_nodes for x in _tensors(each)]
    return (
        converter_of(node.target) is not None
        and all(x.device == device for x in results[:1])
        and all(x.device == device or not x.ndim for x in operands)
        and all(
            x.layout == torch.strided and dtype_name(x.dtype) in DTYPES
            for x in (*results, *operands)
        )
    )


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, pytree.tree_leaves(node.meta.get("val"))))


def _is_heavy(node: fx.Node) -> bool:
    return any(word in _name(node) for word in _HEAVY)


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]

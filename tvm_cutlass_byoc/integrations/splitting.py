"""Cuts one of Dynamo's graphs round the ops that cannot be imported, so that the rest compiles."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module
from torch.utils import _pytree as pytree

from ..errors import CutlassError
from ..frontend import from_torch
from .graphs import example_of

# A graph with none of these in an op's name is not worth a build.
_HEAVY = ("linear", "matmul", "mm", "einsum", "conv", "attention", "transformer", "norm")
_IN_PLACE = (operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv)


def has_heavy_op(graph: fx.GraphModule) -> bool:
    calls = (node for node in graph.graph.nodes if node.op.startswith("call"))
    return any(word in _name(node) for node in calls for word in _HEAVY)


def split_round_unsupported_ops(
    graph: fx.GraphModule, compile_part: Callable[[fx.GraphModule], torch.nn.Module]
) -> tuple[fx.GraphModule, list[str]]:
    """With the names of those ops. If there are none, or no cut is safe, the graph stays whole."""
    nodes = [node for node in graph.graph.nodes if node.op.startswith("call")]
    # A part's outputs are copies, so a write to one would not reach its aliases.
    if any(map(_is_in_place, nodes)):
        return graph, []
    verdicts: dict[str, bool] = {}
    unsupported: set[fx.Node] = set()
    for node in nodes:
        if (key := _key(node)) not in verdicts:
            verdicts[key] = _imports(node)
        takes_several = any(isinstance(example_of(x), tuple | list) for x in node.all_input_nodes)
        if not verdicts[key] or (takes_several and unsupported & set(node.all_input_nodes)):
            unsupported.add(node)
    if not unsupported:
        return graph, []
    runs = itertools.groupby(nodes, unsupported.__contains__)
    parts = {node: number for number, (_, run) in enumerate(runs) for node in run}
    split = split_module(graph, graph, lambda node: parts.get(node, 0), keep_original_order=True)
    for number in {part for node, part in parts.items() if node not in unsupported}:
        if has_heavy_op(part := getattr(split, f"submod_{number}")):
            setattr(split, f"submod_{number}", compile_part(part))
    return split, sorted({_name(node) for node in unsupported if not verdicts[_key(node)]})


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _is_in_place(node: fx.Node) -> bool:
    is_named_so = _name(node).partition(".")[0].endswith("_") and not _name(node).endswith("__")
    is_asked = node.kwargs.get("inplace") or "out" in node.kwargs
    return bool(is_named_so or is_asked or node.target in _IN_PLACE)


def _key(node: fx.Node) -> str:
    """Ops that agree in this import alike."""

    def kind(argument: fx.Node) -> Any:
        example = example_of(argument)
        return (example.dtype, example.ndim) if torch.is_tensor(example) else type(example)

    return f"{node.target}{fx.map_arg((node.args, node.kwargs), kind)}"


class _OneOp(torch.nn.Module):
    def forward(self, call: Callable[..., Any], args: Any, keywords: Any) -> Any:
        return call(*args, **keywords)


def _imports(node: fx.Node) -> bool:
    if not any(map(torch.is_tensor, pytree.tree_leaves(example_of(node)))):
        # Of the ops that give no tensor, only arithmetic on sizes is pure.
        return isinstance(example_of(node), torch.SymInt | torch.Size | torch.SymFloat | int)
    if not any(torch.is_tensor(example_of(each)) for each in node.all_input_nodes):
        return True

    def real(value: Any) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return value.node.hint
        if torch.is_tensor(value):
            return torch.zeros(list(map(real, value.shape)), dtype=value.dtype)
        return torch.device("cpu") if isinstance(value, torch.device) else value

    call = node.target if node.op == "call_function" else functools.partial(_method, node.target)
    try:
        examples = fx.map_arg((node.args, node.kwargs), example_of)
        args, keywords = fx.node.map_aggregate(examples, real)
        from_torch(_OneOp(), (call, list(args), dict(keywords)))
    except (CutlassError, TypeError):  # A size that depends on the data has no example.
        return False
    return True


def _method(name: str, tensor: Any, *args: Any, **keywords: Any) -> Any:
    return getattr(tensor, name)(*args, **keywords)

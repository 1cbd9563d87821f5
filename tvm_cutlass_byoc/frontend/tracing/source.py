"""A model as its file describes it, and the loop that traces it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from tvm import IRModule

from ...errors import CutlassError
from .. import precision
from ..settings import Settings
from . import inputs, limits
from .dimensions import SameSize
from .to_relax import to_relax
from .values import Constant, Tensor, Value

# Called with the node and its operands. A tuple is several results; a list is one, of many values.
Converter: TypeAlias = Callable[..., Any]

# What an op with the wrong operands or attributes raises on its way through a converter.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


@dataclass(frozen=True)
class SourceOp:
    op: str
    operands: Sequence[str]  # "" is an optional operand that is left out.
    results: Sequence[str]  # "" is a result that nothing reads.
    attrs: Any = field(default_factory=lambda: Settings({}))  # Each format has its own `Settings`.
    label: str = ""
    branches: Sequence[Block] = ()  # Two for an if, one for a call. They see earlier values.
    opset: int = 0  # The version of the op's meaning, in a format that has one.


@dataclass(frozen=True)
class Block:
    nodes: Sequence[SourceOp]  # In the order of execution.
    results: Sequence[str]
    constants: Mapping[str, Constant] = field(default_factory=dict)


@dataclass(frozen=True)
class SourceModel:
    inputs: Sequence[inputs.InputSpec]
    body: Block
    output_names: Sequence[str] | None = None


def import_model(
    model: SourceModel,
    converters: Mapping[str, Converter],
    shapes: inputs.Shapes | None,
    dtype: str | None,
) -> tuple[IRModule, dict[str, np.ndarray]]:
    _check_ops(model.body, converters)
    tensors = inputs.declare(model.inputs, shapes)
    while True:
        try:
            outputs = list(_flatten(_run(model.body, dict(tensors), converters)))
            break
        except SameSize as found:  # Each round removes a symbol, so this ends.
            tensors = inputs.tie(tensors, found.replacements)
    names = model.output_names or [f"output_{index}" for index in range(len(outputs))]
    if not outputs or len(names) != len(outputs):
        raise CutlassError("The model must return one or more tensors. Export it so that it does.")
    return precision.convert(*to_relax(tensors, outputs, names), dtype)


def ignoring_node(function: Callable[..., Value], *first: Any) -> Converter:
    """The converter of an op that has no attributes. `first` goes before its operands."""
    return lambda node, *operands: function(*first, *operands)


def listing(names: Iterable[str]) -> str:
    return ", ".join(name if name.isprintable() else repr(name) for name in names)


def _all_nodes(block: Block) -> Iterator[SourceOp]:
    for node in block.nodes:
        yield node
        for branch in node.branches:
            yield from _all_nodes(branch)


def _check_ops(body: Block, converters: Mapping[str, Converter]) -> None:
    ops = [node.op for node in _all_nodes(body) if not node.branches]
    limits.check("The number of ops", len(ops), limits.NODES)
    if unsupported := sorted(set(ops) - set(converters)):
        raise CutlassError(
            f"The model uses unsupported ops: {listing(unsupported)}. "
            "Export the part of it that comes before them, or rewrite them with other ops."
        )


def _run(block: Block, values: dict[str, Any], converters: Mapping[str, Converter]) -> tuple:
    values.update(block.constants)
    for node in block.nodes:
        try:
            operands = [values[name] if name else None for name in node.operands]
            if node.branches:
                result = _run(_taken_branch(node, *operands), values, converters)
            else:
                result = converters[node.op](node, *operands)
            node.attrs.refuse_unread()
            values.update(_named(node, result if isinstance(result, tuple) else (result,)))
        except MALFORMED as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            place = f" {node.label!r}" if node.label else ""
            raise CutlassError(
                f"Cannot import the {node.op} op{place}: {cause}. Check that `shapes` suits the "
                "model, or export it again."
            ) from error
    return tuple(values[name] for name in block.results)


def _named(node: SourceOp, results: tuple) -> Iterator[tuple[str, Any]]:
    """A converter gives None, or nothing, for a result that it does not compute."""
    for index, (name, result) in enumerate(itertools.zip_longest(node.results, results)):
        if name and result is None:
            raise ValueError(f"its result {index}, {name!r}, is not supported")
        if name:
            yield name, result


def _taken_branch(node: SourceOp, condition: Any = None) -> Block:
    if len(node.branches) == 1:
        return node.branches[0]
    if not isinstance(condition, Constant) or condition.is_symbolic:
        raise ValueError("its condition is known only at run time")
    return node.branches[0 if condition.array.item() else 1]


def _flatten(results: Sequence[Any]) -> Iterator[Value]:
    pending = [(result, 0) for result in reversed(results)]
    count = 0
    while pending:
        result, depth = pending.pop()
        count += 1
        limits.check("The nesting of the model's outputs", depth, limits.NESTING)
        limits.check("The number of the model's outputs", count, limits.NODES)
        if isinstance(result, Constant | Tensor):
            yield result
        else:
            pending.extend((item, depth + 1) for item in reversed(result))

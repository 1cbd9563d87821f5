"""A module becomes a `torch.export` program with no side effects."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from tvm_cutlass_byoc.errors import CutlassError
from tvm_cutlass_byoc.frontend.huggingface.inputs import Input, Range

WRAPPED = "model"  # Each weight's name starts with this.


class _Flattened(torch.nn.Module):
    """Takes its inputs in order, returns a flat tuple, and notes the name of each output."""

    def __init__(self, model: torch.nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)
        self.inputs = inputs
        self.note_outputs = lambda names: outputs.__setitem__(slice(None), names)

    def forward(self, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self.inputs, tensors, strict=True))
        result = self.get_submodule(WRAPPED)(**inputs, return_dict=True)
        named = {k: v for name, value in result.items() for k, v in _named(name, value).items()}
        self.note_outputs(list(named))
        return tuple(named.values())


def export(module: torch.nn.Module, inputs: list[Input]) -> tuple[ExportedProgram, list[str]]:
    """The program, and the names of its outputs."""
    ranges = dict.fromkeys(n for each in inputs for n in each.shape if isinstance(n, Range))
    dims = {each: Dim(each.name, min=each.low, max=each.high) for each in ranges}
    # Export takes a size of one, and two sizes that are equal, for facts.
    samples = {each: min(max(each.low, 2 + i), each.high) for i, each in enumerate(ranges)}
    tensors = tuple(
        torch.ones([samples.get(size, size) for size in each.shape], dtype=each.dtype)  # type: ignore[arg-type]
        for each in inputs
    )
    shapes = tuple([dims.get(size, Dim.STATIC) for size in each.shape] for each in inputs)  # type: ignore[arg-type]

    output_names: list[str] = []
    flattened = _Flattened(module, [each.name for each in inputs], output_names)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.export.export(flattened, (tensors,), dynamic_shapes=(shapes,))
            if any(map(_has_effects, program.graph.nodes)):
                program = program.run_decompositions({})
    except Exception as error:  # Whatever the model's own code raises.
        cause = "\n".join(str(error).strip().splitlines()[:3])
        remedy = "Try a static batch and seq, or export" if ranges else "Export"
        raise CutlassError(
            f"torch.export cannot trace {type(module).__name__}: {cause}\n"
            f"{remedy} it to ONNX and use from_onnx."
        ) from error
    return program, output_names


def _has_effects(node: torch.fx.Node) -> bool:
    """Whether a node writes in place, or holds a subgraph. Removing these costs a second trace."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.is_mutable
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def _named(name: str, value: Any) -> dict[str, torch.Tensor]:
    if isinstance(value, tuple | list):
        parts = (_named(f"{name}_{index}", each) for index, each in enumerate(value))
        return {key: tensor for part in parts for key, tensor in part.items()}
    return {name: value} if isinstance(value, torch.Tensor) else {}

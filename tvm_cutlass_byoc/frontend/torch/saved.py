"""A module from the file that `torch.export.save` wrote."""

import inspect
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ...errors import CutlassError
from ..tracing import limits
from ..tracing.inputs import Shapes, Size, checked
from . import Imported, from_torch
from .calls import describe_call


def from_saved(path: Path, shapes: Shapes | None, dtype: str | None) -> Imported:
    path.stat()
    try:
        # PyTorch would otherwise unpickle any object that stands in a tensor's place.
        with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
            program = torch.export.load(path)
        module = program.module(check_guards=False)
    except Exception as error:  # Whatever a damaged archive makes PyTorch raise.
        raise CutlassError(
            f"PyTorch cannot read {path} as an exported program of plain tensors. "
            "Write it with torch.export.save."
        ) from error
    del module.train, module.eval  # Both only raise, since the mode is part of the graph.
    module.validate_inputs = False
    if not program.example_inputs:
        raise CutlassError(f"{path} has no example inputs. Save the program with them.")

    args, keywords = program.example_inputs
    arguments = inspect.signature(module.forward).parameters
    example = dict(zip(arguments, args, strict=False)) | keywords
    names = list(describe_call(module, example, None).inputs)
    nodes = program.graph.find_nodes(op="placeholder")
    values = (n.meta["val"] for n in nodes if n.name in program.graph_signature.user_inputs)
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    given, sizes = checked(shapes, names), {}
    for name, tensor in zip(names, tensors, strict=True):
        asked = given.get(name, [None] * tensor.ndim)
        if len(asked) != tensor.ndim:
            raise CutlassError(f"--shape must give {name!r} {tensor.ndim} dimensions.")
        sizes[name] = [
            _size(program, name, *pair) for pair in zip(tensor.shape, asked, strict=True)
        ]
    return from_torch(module, example, sizes, dtype, None)


def _size(program: torch.export.ExportedProgram, name: str, size: Any, asked: Size) -> Size:
    """What the user asks for, within what the program was exported for."""
    low = high = size
    if isinstance(size, torch.SymInt):
        exported = program.range_constraints[size.node.expr]
        # Export writes 2 for a least size of 1, which it cannot trace.
        low, high = int(exported.lower) if exported.lower > 2 else 1, exported.upper
    if asked is None and high > limits.DIMENSION:
        raise CutlassError(f"An axis of {name!r} has no largest size. Give its range with --shape.")
    least, most = (asked, asked) if isinstance(asked, int) else asked or (low, high)
    if least < low or most > high:
        raise CutlassError(
            f"An axis of {name!r} was exported for {low} to {high}, and is given as {asked}. "
            "Export the model again for those sizes."
        )
    return int(least), int(most)

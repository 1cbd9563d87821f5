"""Checks the arguments of a call against the manifest, and words what is wrong with them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import CutlassError
from .manifest import Manifest, TensorSpec
from .tensors import zeros_like

# Tokenizers disagree with their models on this one. PyTorch ignores it, or takes it as zeros.
_TOKEN_TYPES = "token_type_ids"


def bind(
    manifest: Manifest, names: Sequence[str], positional: Sequence[Any], named: Mapping[str, Any]
) -> list[Any]:
    """The arguments in the order of `names`, which are those of the manifest's inputs."""
    rest = names[len(positional) :]
    if _TOKEN_TYPES in rest and named.get(_TOKEN_TYPES) is None:
        shape = manifest.inputs[names.index(_TOKEN_TYPES)].shape
        given = dict(zip(names, positional, strict=False)) | dict(named)
        alike = [s.name for s in manifest.inputs if s.shape == shape and s.name != _TOKEN_TYPES]
        if name := next(filter(given.__contains__, alike), None):
            named = {**named, _TOKEN_TYPES: zeros_like(name, given[name])}
    elif _TOKEN_TYPES in named and _TOKEN_TYPES not in names:
        if manifest.refuses_token_types and named[_TOKEN_TYPES] is not None:
            raise CutlassError(
                f"{_TOKEN_TYPES} would change this model's outputs, and the build does not take "
                "them. Leave them out, or import the model by from_torch with an example of them."
            )
        named = {name: value for name, value in named.items() if name != _TOKEN_TYPES}
    if len(positional) + len(named) == len(names):
        try:
            return [*positional, *[named[name] for name in rest]]
        except KeyError:
            pass
    faults = [f"{len(positional)} inputs were given"] if len(positional) > len(names) else []
    for name in named:
        if name not in names:
            faults.append(f"there is no input {name}")
        elif name not in rest:
            faults.append(f"{name} was given twice")
    faults += [f"{name} is missing" for name in rest if name not in named]
    raise CutlassError(f"Wrong inputs: {'; '.join(faults)}. Pass exactly {', '.join(names)}.")


def check_shapes(manifest: Manifest, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The size of each dynamic dimension, for a run on the CPU or a library of format 1."""
    sizes: dict[str, int] = {}
    for spec, shape in zip(manifest.inputs, shapes, strict=True):
        for name, size in zip(spec.shape, shape, strict=False):
            if isinstance(name, str):
                sizes.setdefault(name, manifest.nearest_size(name, size))
        nearest = tuple(sizes.get(x, x) if isinstance(x, str) else x for x in spec.shape)
        if tuple(shape) != nearest:
            raise CutlassError(
                f"Input {spec.name} has shape {tuple(shape)}, but this build takes "
                f"{spec.describe_shape()}, of which the nearest is {nearest}. "
                "Pad, truncate or reshape it, or compile with a wider range."
            )
    return sizes


def refuse_value(
    spec: TensorSpec, shape: Sequence[int], allowed: tuple[int, int], position: int, value: float
) -> CutlassError:
    """For a run on the CPU, or a library of format 1. Any later library words its own errors."""
    index = ", ".join(map(str, np.unravel_index(position, tuple(shape))))
    return CutlassError(
        f"Input {spec.name}[{index}] is {value:.16g}, but this build takes whole numbers "
        f"{allowed[0]} to {allowed[1]} there. Use the model's own tokenizer, or mend the value."
    )

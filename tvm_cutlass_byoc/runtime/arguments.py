"""Checks the arguments of a call against the manifest, and words what is wrong with them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import CutlassError
from .manifest import Manifest, TensorSpec


def bind(names: Sequence[str], positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """The arguments in the order of `names`."""
    rest = names[len(positional) :]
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


def check_shapes(manifest: Manifest, shapes: Sequence[Sequence[int]]) -> None:
    seen: dict[str, tuple[str, int]] = {}
    for spec, shape in zip(manifest.inputs, shapes, strict=True):
        found = f"Input {spec.name} has shape {tuple(shape)}"
        takes = f"{found}, but this build takes {spec.describe_shape()}."
        if len(shape) != len(spec.shape):
            raise CutlassError(f"{takes} Reshape it to {len(spec.shape)} dimensions.")
        for size, dimension in zip(shape, spec.shape, strict=True):
            if isinstance(dimension, int):
                if size != dimension:
                    raise CutlassError(
                        f"{takes} Pad or truncate it, or compile with a range for that dimension."
                    )
                continue
            low, high = manifest.dimensions[dimension]
            if not low <= size <= high:
                raise CutlassError(
                    f"{found}, but this build allows {dimension} from {low} to {high}. "
                    f"{'Pad' if size < low else 'Truncate or split'} it, "
                    "or compile with a wider range."
                )
            other, agreed = seen.setdefault(dimension, (spec.name, size))
            if size != agreed:
                raise CutlassError(
                    f"{found}, so {dimension} is {size}, but in {other} it is {agreed}. "
                    f"Give every input the same {dimension}."
                )


def value_range(spec: TensorSpec) -> tuple[int, int]:
    """The values that an integer input may hold."""
    if not np.issubdtype(spec.dtype, np.integer):
        return 0, 0
    limits = np.iinfo(spec.dtype)
    low, high = spec.index_range or (limits.min, limits.max)
    return max(low, limits.min), min(high, limits.max, np.iinfo(np.int64).max)


def refuse_value(
    spec: TensorSpec, shape: Sequence[int], position: int, value: float
) -> CutlassError:
    index = ", ".join(map(str, np.unravel_index(position, tuple(shape))))
    found = f"Input {spec.name}[{index}] is {value:.16g}"
    low, high = value_range(spec)
    if spec.index_range:
        return CutlassError(
            f"{found}, but it indexes a table (such as the vocabulary) with entries {low} to "
            f"{high}. Use the model's own tokenizer, or mend the value."
        )
    return CutlassError(f"{found}, which is no {spec.dtype}. Pass whole numbers {low} to {high}.")

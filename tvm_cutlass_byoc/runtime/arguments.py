"""Checks the arguments of a call against the manifest, and words what is wrong with them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import CutlassError, Overflow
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
    """The size of each dynamic dimension."""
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
            if dimension in manifest.remainders and size != manifest.nearest_size(dimension, size):
                below, above = (manifest.nearest_size(dimension, size, way) for way in (-1, 1))
                raise CutlassError(
                    f"{found}, but the model's own shapes do not fit together where {dimension} "
                    f"is {size}. Pad it to {above}, or cut it to {below}."
                )
            other, agreed = seen.setdefault(dimension, (spec.name, size))
            if size != agreed:
                raise CutlassError(
                    f"{found}, so {dimension} is {size}, but in {other} it is {agreed}. "
                    f"Give every input the same {dimension}."
                )
    return {dimension: size for dimension, (_, size) in seen.items()}


def value_range(spec: TensorSpec, sizes: Mapping[str, int]) -> tuple[int, int]:
    """The values that an integer input may hold, where the dimensions have these sizes."""
    if not np.issubdtype(spec.dtype, np.integer):
        return 0, 0
    limits = np.iinfo(spec.dtype)
    ranges = [lookup.range(sizes) for lookup in spec.index_dimensions if lookup.rows in sizes]
    ranges += [(limits.min, min(limits.max, 2**63 - 1)), *filter(None, [spec.index_range])]
    return max(low for low, _ in ranges), min(high for _, high in ranges)


def refuse_value(
    spec: TensorSpec, shape: Sequence[int], allowed: tuple[int, int], position: int, value: float
) -> CutlassError:
    index = ", ".join(map(str, np.unravel_index(position, tuple(shape))))
    found = f"Input {spec.name}[{index}] is {value:.16g}"
    low, high = allowed
    if spec.index_range:
        return CutlassError(
            f"{found}, but it indexes a table (such as the vocabulary) with entries {low} to "
            f"{high}. Use the model's own tokenizer, or mend the value."
        )
    return CutlassError(f"{found}, which is no {spec.dtype}. Pass whole numbers {low} to {high}.")


def refuse_overflow(
    manifest: Manifest, places: Sequence[int], call: str, outputs: Any = None
) -> Overflow:
    """`places` count the inputs and then the outputs."""
    specs = [(*manifest.inputs, *manifest.outputs)[place] for place in places]
    if limit := specs[0].limit:
        message = (
            f"In {call}, the input {specs[0].name!r} held a value past {limit:.6g}, which is out "
            'of the range of this build. Scale the input, or compile with dtype="bfloat16" or, in '
            "fp8, with a calibration that holds such values."
        )
    else:
        message = (
            f"In {call}, the output {', '.join(repr(spec.name) for spec in specs)} held NaN or "
            "inf, though every input was finite. Unless the model itself gives that, a value "
            'outgrew float16: compile it with dtype="bfloat16". `tvm-cutlass check FOLDER '
            "--against MODEL --inputs FILE` names the tensor."
        )
    return Overflow(message, outputs)

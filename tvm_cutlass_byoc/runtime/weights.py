"""A model's weights, and weights.safetensors."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from ..errors import CutlassError
from .manifest import TensorSpec, refuse_lfs_pointer

# safetensors' own NumPy reader knows no 8-bit floats.
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
FAULTS_SHOWN = 12


class Params(dict[str, np.ndarray]):
    """A frontend's `params`. `compiled_in` has a digest of each tensor that became a constant."""

    def __init__(self, weights: Mapping[str, np.ndarray], compiled_in: Mapping[str, str]) -> None:
        super().__init__(weights)
        self.compiled_in = dict(compiled_in)


def digest_of(array: np.ndarray) -> str:
    """Equal values give one digest, whatever their type."""
    wide = np.ravel(array).astype("float64" if "float" in array.dtype.name else "int64")
    return hashlib.sha256(wide.data).hexdigest()[:16]


def write_weights(weights: Mapping[str, np.ndarray], path: Path) -> None:
    dense = {name: np.asarray(array, order="C") for name, array in weights.items()}
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(dense, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(usual_mode)  # safetensors leaves it readable by its owner alone.


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """The arrays are read-only views of the mapped file."""
    refuse_lfs_pointer(path)
    try:
        # The library checks that the tensors lie end to end, and that they end with the file.
        with safetensors.safe_open(path, "numpy") as file:
            stored = {name: file.get_slice(name) for name in file.offset_keys()}
            kinds = {n: (_DTYPES[x.get_dtype()], x.get_shape()) for n, x in stored.items()}
        rest, weights = np.asarray(np.memmap(path, mode="r")), {}
        rest = rest[8 + int.from_bytes(rest[:8].tobytes(), "little") :]
        for name, (dtype, shape) in kinds.items():
            weights[name] = np.frombuffer(rest, dtype, math.prod(shape)).reshape(shape)
            rest = rest[weights[name].nbytes :]
        return weights
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise CutlassError(
            f"{path} is missing, truncated or not a safetensors file ({error}). "
            "Copy it again, or compile the model again."
        ) from error


def holds_weights(path: Path, weights: Mapping[str, np.ndarray]) -> bool:
    """Whether the file has just these weights, to the bit."""

    def bits(array: np.ndarray) -> tuple[object, ...]:
        return array.dtype, array.shape, array.tobytes()

    stored = read_weights(path)
    return stored.keys() == weights.keys() and all(
        bits(x) == bits(weights[n]) for n, x in stored.items()
    )


def check_weights(
    specs: Sequence[TensorSpec], weights: Mapping[str, np.ndarray], source: object
) -> None:
    """Refuse weights whose names, shapes or dtypes are not those of `specs`."""
    faults = []
    for spec in specs:
        if (array := weights.get(spec.name)) is None:
            faults.append(f"{spec.name} is missing")
        elif not isinstance(array, np.ndarray):
            faults.append(f"{spec.name} is a {type(array).__name__}, not a NumPy array")
        elif (str(array.dtype), array.shape) != (spec.dtype, spec.shape):
            faults.append(
                f"{spec.name} is {array.dtype} {array.shape}, not {spec.dtype} {spec.shape}"
            )
    known = {spec.name for spec in specs}
    faults += [f"{name} is not a weight of the model" for name in weights if name not in known]
    if faults:
        more = f"; and {len(faults) - FAULTS_SHOWN} more" if len(faults) > FAULTS_SHOWN else ""
        raise CutlassError(
            f"The weights in {source} do not fit the model: {'; '.join(faults[:FAULTS_SHOWN])}"
            f"{more}. Use the weights that the frontend returns for this architecture and dtype."
        )

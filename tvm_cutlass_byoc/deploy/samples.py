"""Inputs for a run on the CPU of a model about which only its manifest is known."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..errors import CutlassError
from ..options import Options
from ..runtime import arguments
from ..runtime.manifest import Manifest, TensorSpec


def random_inputs(manifest: Manifest, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    """`sizes` gives each dynamic dimension its size. Equal arguments give equal inputs."""
    random = np.random.default_rng(0)
    shapes = zip(manifest.inputs, manifest.input_shapes(dict(sizes)), strict=True)
    return {spec.name: _sample(spec, shape, random) for spec, shape in shapes}


def modest_sizes(manifest: Manifest) -> dict[str, int]:
    """Sizes within the build's ranges that a CPU gets through: 2 for a batch, else 24."""
    batches = {spec.shape[0] for spec in manifest.inputs if len(spec.shape) > 1}
    return {
        name: min(max(2 if name in batches else 24, low), high)
        for name, (low, high) in manifest.dimensions.items()
    }


def _sample(spec: TensorSpec, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Ones serve a mask, and any other integer input whose range is not known."""
    if spec.index_range:
        low, high = spec.index_range
        values = random.integers(min(max(low, 0), high), high, shape, endpoint=True)
        return np.asarray(values, spec.dtype)
    is_data = "float" in spec.dtype and "mask" not in spec.name
    return np.asarray(random.standard_normal(shape) if is_data else np.ones(shape), spec.dtype)


def conforming(manifest: Manifest, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The inputs as `load` would take them, so that no engine gets what another refuses."""
    names = [spec.name for spec in manifest.inputs]
    arrays = list(map(np.asarray, arguments.bind(manifest, names, (), inputs)))
    sizes = arguments.check_shapes(manifest, [array.shape for array in arrays])
    for spec, array in zip(manifest.inputs, arrays, strict=True):
        low, high = allowed = arguments.value_range(spec, sizes)
        for position in np.flatnonzero((array < low) | (array > high)) if spec.index_range else ():
            raise arguments.refuse_value(
                spec, array.shape, allowed, int(position), array.flat[position]
            )
    return {s.name: array.astype(s.dtype) for s, array in zip(manifest.inputs, arrays, strict=True)}


def batches_of(calibration: Any) -> list[dict[str, np.ndarray]]:
    """It may be a generator, which can be read only once."""
    is_several = isinstance(calibration, Iterable) and not isinstance(calibration, Mapping | str)
    batches = list(calibration) if is_several else []
    if not batches or not all(isinstance(each, Mapping) for each in batches):
        raise CutlassError(
            "calibration must hold one or more dicts of inputs, such as "
            '[tokenizer(texts, padding=True, return_tensors="np")].'
        )
    return [{name: np.asarray(x) for name, x in each.items()} for each in batches]


def require_use(calibration: Any, options: Options) -> None:
    if calibration is not None and not options.quantize:
        raise CutlassError('Calibration gives scales in fp8. Pass quantize="float8" too.')

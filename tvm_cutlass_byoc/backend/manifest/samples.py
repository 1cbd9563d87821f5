"""Inputs for a run on the CPU of a model about which only its manifest is known."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...errors import CutlassError
from ...options import Options
from ...runtime import arguments
from ...runtime.manifest import Manifest, TensorSpec

# A network may need more rows or columns than the first of these, as one that halves them does.
_TRIED_SIZES = (32, 64, 256)


def random_inputs(manifest: Manifest, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    """`sizes` gives each dynamic dimension its size. Equal arguments give equal inputs."""
    random = np.random.default_rng(0)
    shapes = zip(manifest.inputs, manifest.input_shapes(dict(sizes)), strict=True)
    return {spec.name: _sample(spec, shape, sizes, random) for spec, shape in shapes}


def ever_larger_inputs(manifest: Manifest) -> Iterator[dict[str, np.ndarray]]:
    """Random inputs to try in turn, for a model that may not run at every size in its ranges."""
    distinct = {tuple(modest_sizes(manifest, size).items()): None for size in _TRIED_SIZES}
    return (random_inputs(manifest, dict(sizes)) for sizes in distinct)


def modest_sizes(manifest: Manifest, size: int = 24) -> dict[str, int]:
    """Sizes within the build's ranges that a CPU gets through: 2 for a batch, else `size`."""
    batches = {spec.shape[0] for spec in manifest.inputs if len(spec.shape) > 1}
    return {
        name: manifest.nearest_size(name, 2 if name in batches else size)
        for name in manifest.dimensions
    }


def _sample(
    spec: TensorSpec, shape: tuple[int, ...], sizes: Mapping[str, int], random: np.random.Generator
) -> np.ndarray:
    """Ones serve a mask, and any other integer input whose range is not known."""
    if spec.index_range:
        low, high = spec.value_range(sizes)
        values = random.integers(min(max(low, 0), high), high, shape, endpoint=True)
        return np.asarray(values, spec.dtype)
    draw = random.standard_normal if is_measurement(spec) else np.ones
    return np.asarray(draw(shape), spec.dtype)


def is_measurement(spec: TensorSpec) -> bool:
    """Whether an input holds real numbers of any size, such as pixels, and not tokens or a mask."""
    return "float" in spec.dtype and "mask" not in spec.name


def conforming(manifest: Manifest, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The inputs as `load` would take them, so that no engine gets what another refuses."""
    names = [spec.name for spec in manifest.inputs]
    arrays = list(map(np.asarray, arguments.bind(manifest, names, (), inputs)))
    sizes = arguments.check_shapes(manifest, [array.shape for array in arrays])
    for spec, array in zip(manifest.inputs, arrays, strict=True):
        low, high = allowed = spec.value_range(sizes)
        for position in np.flatnonzero((array < low) | (array > high)) if spec.index_range else ():
            raise arguments.refuse_value(
                spec, array.shape, allowed, int(position), array.flat[position]
            )
    with np.errstate(over="ignore"):
        return {s.name: x.astype(s.dtype) for s, x in zip(manifest.inputs, arrays, strict=True)}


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

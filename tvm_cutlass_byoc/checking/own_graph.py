"""A module's own graph, op by op in float32: the reference where no real source is at hand."""

import ml_dtypes
import numpy as np
import tvm

from ..backend.cpu import Runner, interpret
from ..backend.manifest.samples import ever_larger_inputs
from ..compiling import Params
from ..errors import CutlassError
from ..frontend import precision
from ..frontend.sample import MAX_ELEMENTS, Arrays, Sample, fits_a_cpu
from ..runtime.manifest import Manifest

_ENGINE = "the imported graph in float32"


class CannotRun(CutlassError):
    """Why a module has no reference on a CPU."""


def sample_of(
    mod: tvm.IRModule, params: Params, manifest: Manifest, inputs: Arrays | None = None
) -> Sample:
    """On `inputs`, or else on the smallest random ones that run."""
    if not fits_a_cpu(mod):
        raise CannotRun(f"it has a tensor of over {MAX_ELEMENTS:,} elements")
    run = None
    for each in [inputs] if inputs else ever_larger_inputs(manifest):
        try:
            run = run or _in_float32(mod, params)
            return Sample(_ENGINE, each, run(**each))
        except (RuntimeError, ValueError, AssertionError) as error:  # TVM raises each of these.
            cause = str(error).strip().partition("\n")[0]
    raise CannotRun(f"its graph does not run on a CPU ({cause})")


def rounding_noise(
    mod: tvm.IRModule, params: Params, inputs: Arrays, dtype: str
) -> list[list[np.ndarray]]:
    """The outputs in float32, then with each op rounded, then with each operand a rounding off."""
    random, step = np.random.default_rng(0), float(ml_dtypes.finfo(dtype).eps)

    def nudged(array: np.ndarray) -> np.ndarray:
        if array.dtype.name not in precision.DTYPES:
            return array
        wide = array.astype("float32")
        moved = wide * (1 + step * (random.random(array.shape, "float32") - 0.5))
        # Whole numbers, as in a mask, are exact.
        return np.where(wide == np.rint(wide), wide, moved)

    run = _in_float32(mod, params)
    operands = {name: nudged(array) for name, array in {**params, **inputs}.items()}
    return [run(**inputs), interpret(mod, params)(**inputs), run(**operands)]


def _in_float32(mod: tvm.IRModule, params: Params) -> Runner:
    return interpret(*precision.convert(mod, dict(params), "float32"))

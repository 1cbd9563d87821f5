"""The error of each output of a compiled model against its source."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import tvm

from ..backend.manifest.samples import conforming
from ..compiling import Params
from ..errors import CutlassError, Overflow, printable
from ..frontend.sample import Arrays, Sample, fits_a_cpu
from ..graph import BYTES, relax_ir
from ..runtime.device import require_gpu
from ..runtime.manifest import Manifest
from ..runtime.model import load
from ..workloads.dtypes import FLOAT8
from ..workloads.mask import MASK_FILL
from .overflow import first_overflow
from .own_graph import rounding_noise

# Several times what rounding leaves a deep encoder, by the coarsest type in the model.
LIMITS = {"bfloat16": 1e-1, "float16": 2e-2, "float32": 1e-4}
FLOAT8_LIMIT = 0.3
# A near tie may fall either way, so this share of an output's integers may differ, or one of them.
_SHARE_OF_TIES = 0.05
_TIMES_THE_NOISE = 3
# A token whose experts nearly tie may take either. This share of values may then be far off.
_SHARE_REROUTED, _REROUTED_LIMIT = 0.25, 0.3

Simulation = Callable[[Arrays], list[np.ndarray]]  # From inputs by name to outputs in order.


@dataclass(frozen=True)
class Findings:
    engines: tuple[str, str]  # What ran the compiled model, and what ran its source.
    errors: Mapping[str, float]
    limits: Mapping[str, float]
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return all(error <= self.limits[name] for name, error in self.errors.items())

    def __str__(self) -> str:
        lines = ["Ran {}, against {}.".format(*self.engines)]
        for name, error in self.errors.items():
            verdict = "ok" if error <= (limit := self.limits[name]) else "WRONG"
            lines.append(
                f"  {verdict:5} {printable(name)}: relative error {error:.1e}, limit {limit:.0e}"
            )
        return "\n".join([*lines, *self.notes])


class CheckFailed(CutlassError):
    """A new build is further from its source than its type explains."""


def compare(
    folder: Path,
    mod: tvm.IRModule,
    params: Params,
    sample: Sample,
    on_cpu: Simulation,
    limit: float | None = None,
) -> Findings:
    """`mod` and `params` are the imported source. `on_cpu` stands in where no GPU runs `folder`."""
    manifest = Manifest.read(folder)
    inputs = conforming(manifest, sample.inputs)
    if (found := _on_gpu(folder, manifest, inputs)) is not None:
        engine = "the compiled model on the GPU"
    else:
        engine = "the kernels' NumPy references, since no GPU here runs this build"
        found = on_cpu(inputs)
    pairs = _paired(manifest, inputs, found, sample)
    if _has_softmax(mod):
        pairs = {name: _where_defined(*pair) for name, pair in pairs.items()}
    usual = limit or usual_limit(manifest, mod)
    findings = Findings(
        (engine, sample.engine),
        {name: error_of(*pair) for name, pair in pairs.items()},
        {name: limit_for(*pair, usual, None if limit else mod) for name, pair in pairs.items()},
        ("Dense layers run in fp8, so these errors are mostly what that loses.",)
        * manifest.is_float8,
    )
    if findings.passed or not fits_a_cpu(mod):
        return findings
    if limit is None:
        findings = _allowing_for_noise(findings, manifest, mod, params, inputs, sample)
    return findings if findings.passed else _with_remedy(findings, manifest, mod, params, inputs)


def error_of(found: np.ndarray, expected: np.ndarray) -> float:
    """The relative error of real numbers, or the share of integers that differ."""
    if _is_real(found):
        return relative_error(found, expected)
    return np.count_nonzero(found != expected) / max(found.size, 1)


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """In the L2 norm. A value that is not finite must be the same in both, or the error is NaN."""
    lowest = float(ml_dtypes.finfo(found.dtype).min)
    found, expected = found.astype(float), expected.astype(float)
    # A mask's fill becomes the lowest value of a narrower type, or -inf.
    is_compared = np.isfinite(expected) & ~((expected <= MASK_FILL) & (found <= lowest))
    special = ~np.isfinite(expected) & ~(np.isneginf(expected) & (found <= lowest))
    if not np.array_equal(found[special], expected[special], equal_nan=True):
        return np.nan
    found, expected = found[is_compared], expected[is_compared]
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))


def coarsest_dtype(manifest: Manifest) -> str:
    dtypes = {spec.dtype for spec in (*manifest.inputs, *manifest.outputs, *manifest.weights)}
    return next((dtype for dtype in LIMITS if dtype in dtypes), "float32")


def runs_here(sm: int) -> bool:
    """Whether this machine has a GPU that runs a build for `sm`."""
    try:
        require_gpu(0, sm)
    except CutlassError:
        return False
    return True


def _on_gpu(folder: Path, manifest: Manifest, inputs: Arrays) -> list[np.ndarray] | None:
    """None if no GPU here runs the build, or has room for it."""
    if not runs_here(manifest.sm):
        return None
    try:
        outputs = load(folder)(**inputs)
    except Overflow as error:
        outputs = error.outputs
    except CutlassError as error:
        if "out of memory" not in str(error):
            raise
        return None
    return [outputs[spec.name] for spec in manifest.outputs]


def _paired(
    manifest: Manifest, inputs: Arrays, found: Sequence[np.ndarray], sample: Sample
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each output, the values that the sample has and the build computes."""
    shapes = [[array.shape for array in outputs] for outputs in (found, sample.outputs)]
    if len(found) != len(sample.outputs) or not all(map(_holds, *shapes)):
        raise CutlassError(
            f"The compiled model's outputs have the shapes {shapes[0]}, and those of "
            f"{sample.engine} have {shapes[1]}. Name the model that it was compiled from."
        )
    pairs = {}
    for spec, ours, theirs in zip(manifest.outputs, found, sample.outputs, strict=True):
        corner: Any = (*map(slice, theirs.shape), ...)
        kept = _is_computed(ours, inputs)[corner]
        pairs[spec.name] = ours[corner][kept], theirs[kept]
    return pairs


def _holds(shape: tuple[int, ...], corner: tuple[int, ...]) -> bool:
    return len(shape) == len(corner) and all(map(operator.ge, shape, corner))


def _is_computed(output: np.ndarray, inputs: Arrays) -> np.ndarray:
    """A build that drops padding gives zeros at the positions that the mask hides."""
    kept = np.ones(output.shape, bool)
    for name, mask in inputs.items():
        if "mask" in name and output.shape[: mask.ndim] == mask.shape:
            kept[mask == 0] = output[mask == 0].any()
    return kept


def _has_softmax(mod: tvm.IRModule) -> bool:
    names = {relax_ir.op_name(each.value) for each in relax_ir.bindings(mod["main"].body)}
    return not names.isdisjoint(("nn.softmax", "nn.attention", "nn.attention_bias"))


def _where_defined(found: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A query that sees no key gives NaN in a plain softmax, and zeros in our attention.

    An output that is all NaN still counts, or nothing of it would be checked.
    """
    is_nan = expected != expected
    return (found, expected) if is_nan.all() else (found[~is_nan], expected[~is_nan])


def _is_real(array: np.ndarray) -> bool:
    return "float" in array.dtype.name


def limit_for(
    found: np.ndarray, expected: np.ndarray, usual: float, mod: tvm.IRModule | None
) -> float:
    """The error that an output may have. With `mod`, it allows for any choice of experts there."""
    if not _is_real(found):
        return max(_SHARE_OF_TIES, 1 / max(found.size, 1))
    if mod is None or not _picks_matrices(mod) or relative_error(found, expected) <= usual:
        return usual
    order = np.abs(found.astype(float) - expected.astype(float)).argsort()
    closest = order[: round(order.size * (1 - _SHARE_REROUTED))]
    is_local = relative_error(found[closest], expected[closest]) <= usual
    return max(usual, _REROUTED_LIMIT) if is_local else usual


def _picks_matrices(mod: tvm.IRModule) -> bool:
    values = (binding.value for binding in relax_ir.bindings(mod["main"].body))
    takes = (each for each in values if relax_ir.op_name(each) == "take")
    return any(take.args[0].ty.ndim == 3 and take.attrs.axis == 0 for take in takes)


def usual_limit(manifest: Manifest, mod: tvm.IRModule) -> float:
    computed = [binding.value for binding in relax_ir.bindings(mod["main"].body)]
    casts = [each for each in computed if relax_ir.op_name(each) == "astype"]
    targets = {relax_ir.dtype(x) for x in casts if "float" in relax_ir.dtype(x.args[0])}
    if manifest.is_float8 or not targets.isdisjoint((*BYTES, *FLOAT8)):
        return FLOAT8_LIMIT
    reads_float8 = any(spec.dtype in FLOAT8 for spec in (*manifest.inputs, *manifest.weights))
    if reads_float8 or manifest.float32 in ("tf32", "float16"):
        targets.add("float16")  # The products, or the tensor cores' sums, keep about as many bits.
    return max(LIMITS.get(dtype, 0) for dtype in (coarsest_dtype(manifest), *targets))


def _allowing_for_noise(
    findings: Findings,
    manifest: Manifest,
    mod: tvm.IRModule,
    params: Params,
    inputs: Arrays,
    sample: Sample,
) -> Findings:
    """Some models magnify rounding, as a sort or a cancellation does, in any build of their type.

    That is no fault of the build, unless the import chose the type and real numbers are off.
    """
    limits = dict(findings.limits)
    exact, *noisy = rounding_noise(mod, params, inputs, coarsest_dtype(manifest))
    for number, spec in enumerate(manifest.outputs):
        noise = max(error_of(outputs[number], exact[number]) for outputs in noisy)
        if np.isfinite(noise) and not (sample.is_converted and "float" in spec.dtype):
            limits[spec.name] = max(limits[spec.name], _TIMES_THE_NOISE * noise)
    return replace(findings, limits=limits)


def _with_remedy(
    findings: Findings, manifest: Manifest, mod: tvm.IRModule, params: Params, inputs: Arrays
) -> Findings:
    if overflow := first_overflow(mod, params, inputs):
        note = (
            f"The model outgrows float16 in {printable(overflow)}. "
            'Compile it with --dtype bfloat16, or dtype="bfloat16".'
        )
    elif (dtype := coarsest_dtype(manifest)) != "float32":
        note = f'If {dtype} is too coarse for this model, use --dtype float32, or dtype="float32".'
    else:
        return findings
    return replace(findings, notes=(*findings.notes, note))

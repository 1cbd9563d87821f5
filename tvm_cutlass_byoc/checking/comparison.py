"""The error of each output of a compiled model against its source."""

import importlib.util
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from ..deploy.samples import conforming
from ..errors import CutlassError
from ..frontend import precision
from ..options import Options
from ..pipeline import Params
from ..runtime.device import require_gpu
from ..runtime.manifest import WEIGHTS, Manifest
from ..runtime.model import load
from ..runtime.weights import read_weights
from .cpu import interpret, simulate
from .overflow import first_overflow

Arrays = Mapping[str, np.ndarray]

# Several times what rounding leaves a deep encoder, by the coarsest type in the model.
LIMITS = {"bfloat16": 1e-1, "float16": 2e-2, "float32": 1e-4}
FLOAT8_LIMIT = 0.3
# Multiply-adds that two cores get through in about a minute, in float64.
_QUICK_ON_A_CPU = 5e11


@dataclass(frozen=True)
class Expected:
    engine: str
    outputs: Sequence[np.ndarray]


@dataclass(frozen=True)
class Findings:
    engines: tuple[str, str]  # What ran the compiled model, and what ran its source.
    errors: Mapping[str, float]
    limit: float
    overflow: str | None
    is_float8: bool = False

    @property
    def passed(self) -> bool:
        return all(error <= self.limit for error in self.errors.values())

    def __str__(self) -> str:
        lines = ["Ran {}, against {}.".format(*self.engines)]
        for name, error in self.errors.items():
            verdict = "ok" if error <= self.limit else "WRONG"
            lines.append(
                f"  {verdict:5} {name}: relative error {error:.1e}, limit {self.limit:.0e}"
            )
        if self.is_float8:
            lines.append("Dense layers run in fp8, so these errors are mostly what that loses.")
        if self.overflow:
            lines.append(
                f"The model outgrows float16 in {self.overflow}. "
                'Compile it with --dtype bfloat16, or dtype="bfloat16".'
            )
        return "\n".join(lines)


def compare(
    folder: Path,
    mod: tvm.IRModule,
    params: Params,
    source: Any,
    inputs: Arrays,
    limit: float | None = None,
) -> Findings:
    """`mod` and `params` are the imported `source`: a PyTorch module, an ONNX file, or None."""
    manifest = Manifest.read(folder)
    inputs = conforming(manifest, inputs)
    if _has_gpu_for(manifest):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            engine = "the compiled model on the GPU"
            found = list(load(folder)(**inputs)._asdict().values())
    else:
        engine = "the kernels' NumPy references, since no GPU here runs this build"
        weights = read_weights(folder / WEIGHTS)
        if {k: v.shape for k, v in weights.items()} != {k: v.shape for k, v in params.items()}:
            raise CutlassError(f"{folder} has other weights than this model. Name its own source.")
        # Where the folder's weights are the source's, one copy serves both.
        weights = {k: params[k] if _same(x, params[k]) else x for k, x in weights.items()}
        options = Options(manifest.sm, tune=False)
        found = simulate(mod, weights, options, manifest.drops_padding, manifest.float8_recipe)(
            **inputs
        )

    if isinstance(source, Path):
        expected = from_onnxruntime(source, inputs)
    else:
        expected = source and from_pytorch(source, inputs)
    expected = expected or from_graph(mod, params, inputs)
    errors = errors_by_output(manifest, inputs, found, expected)
    is_float8 = any(isinstance(each, float) for each in manifest.float8_recipe or ())
    limit = limit or (FLOAT8_LIMIT if is_float8 else LIMITS[coarsest_dtype(manifest)])
    findings = Findings((engine, expected.engine), errors, limit, None, is_float8)
    if findings.passed:
        return findings
    return replace(findings, overflow=first_overflow(mod, params, inputs))


def is_quick_enough(manifest: Manifest, inputs: Arrays) -> bool:
    """A guess, from every weight meeting every token, or every 16x16 patch of an image."""
    first = next(iter(inputs.values()), np.empty(()))
    tokens = first.size if first.dtype.kind in "iub" else first.size / 768
    weights = sum(math.prod(map(int, spec.shape)) for spec in manifest.weights)
    return tokens * weights <= _QUICK_ON_A_CPU


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype == b.dtype and a.tobytes() == b.tobytes()


def _has_gpu_for(manifest: Manifest) -> bool:
    try:
        require_gpu(0, manifest.sm)
    except CutlassError:
        return False
    return True


def coarsest_dtype(manifest: Manifest) -> str:
    dtypes = {spec.dtype for spec in (*manifest.inputs, *manifest.outputs, *manifest.weights)}
    return next((dtype for dtype in LIMITS if dtype in dtypes), "float32")


def from_pytorch(module: Any, inputs: Arrays) -> Expected:
    import torch

    from ..frontend.torch.calls import named_outputs

    tensors = {name: torch.from_numpy(_widened(array)) for name, array in inputs.items()}
    with torch.no_grad():
        outputs = named_outputs(module.float()(**tensors, return_dict=True))
    return Expected("PyTorch in float32", [x.numpy() for x in outputs.values()])


def from_onnxruntime(path: Path, inputs: Arrays) -> Expected | None:
    """None if onnxruntime is missing, or cannot run this model on a CPU."""
    if importlib.util.find_spec("onnxruntime") is None:
        return None
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        is_float32 = {each.name: each.type == "tensor(float)" for each in session.get_inputs()}
        feeds = {name: _widened(x) if is_float32[name] else x for name, x in inputs.items()}
        return Expected("onnxruntime", session.run(None, feeds))
    except Exception:  # Its errors share no other base class.
        return None


def from_graph(mod: tvm.IRModule, params: Params, inputs: Arrays) -> Expected:
    run = interpret(*precision.convert(mod, dict(params), "float32"))
    return Expected("the imported graph in float32", run(**inputs))


def errors_by_output(
    manifest: Manifest, inputs: Arrays, found: Sequence[np.ndarray], expected: Expected
) -> dict[str, float]:
    shapes = [[array.shape for array in outputs] for outputs in (found, expected.outputs)]
    if shapes[0] != shapes[1]:
        raise CutlassError(
            f"The compiled model's outputs have the shapes {shapes[0]}, and those of "
            f"{expected.engine} have {shapes[1]}. Name the model that it was compiled from."
        )
    pairs = (_at_kept_tokens(inputs, *pair) for pair in zip(found, expected.outputs, strict=True))
    names = (spec.name for spec in manifest.outputs)
    return {name: relative_error(*pair) for name, pair in zip(names, pairs, strict=True)}


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """In the L2 norm. A value that is not finite must be the same in both, or the error is NaN."""
    found, expected = found.astype(float), expected.astype(float)
    is_finite = np.isfinite(expected)
    if not np.array_equal(found[~is_finite], expected[~is_finite], equal_nan=True):
        return np.nan
    found, expected = found[is_finite], expected[is_finite]
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))


def _at_kept_tokens(
    inputs: Arrays, found: np.ndarray, expected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A build that drops padding gives zeros at the positions that the mask hides."""
    for name, mask in inputs.items():
        if "mask" in name and found.shape[: mask.ndim] == mask.shape and not found[mask == 0].any():
            return found[mask != 0], expected[mask != 0]
    return found, expected


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype("float32" if array.dtype.name in LIMITS else array.dtype)

"""Runs a file in onnxruntime, for the sample that a build is checked against."""

import importlib.util
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import tvm

from ...backend.manifest import samples, signature
from ...errors import CutlassError
from .. import sample
from ..sample import Arrays, Sample
from ..tracing.files import PathLike

_TYPES = {"tensor(float)": "float32", "tensor(float16)": "float16"}


def with_sample(
    mod: tvm.IRModule, params: Arrays, path: PathLike, is_converted: bool
) -> tvm.IRModule:
    try:
        manifest = signature.describe(mod["main"], params, 0)
    except CutlassError:  # A module with no ranges still partitions.
        return mod
    candidates = samples.ever_larger_inputs(manifest)
    found = sample_of(path, candidates, is_converted) if sample.fits_a_cpu(mod) else None
    return sample.attach(mod, params, found)


def sample_of(path: PathLike, candidates: Iterable[Arrays], is_converted: bool) -> Sample | None:
    """On the first inputs that run. None if onnxruntime is missing, or runs none on a CPU."""
    if importlib.util.find_spec("onnxruntime") is None:
        return None
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Its fastest products of bytes saturate on a CPU that lacks VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    with suppress(Exception):  # Its errors share no other base class.
        session = onnxruntime.InferenceSession(
            Path(path).expanduser(), options, ["CPUExecutionProvider"]
        )
        types = {each.name: _TYPES.get(each.type) for each in session.get_inputs()}
        for inputs in candidates:
            with suppress(Exception):
                feeds = {name: x.astype(types[name] or x.dtype) for name, x in inputs.items()}
                return Sample("onnxruntime", inputs, session.run(None, feeds), is_converted)
    return None

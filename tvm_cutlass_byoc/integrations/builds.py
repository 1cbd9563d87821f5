"""Keeps each build in the cache, so that a model is compiled once on a machine."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import tvm
import tvm_ffi
from filelock import FileLock

from ..deploy.samples import require_use
from ..errors import CutlassError
from ..frontend.sample import without_sample
from ..options import Options
from ..pipeline import Params, compile_model
from ..runtime import model as runtime
from ..runtime.manifest import WEIGHTS
from ..toolchain import cache
from ..toolchain.locate import PACKAGE_ROOT

# The arguments of `compile_model` that are no `Options`.
_FLAGS = ("drop_padding", "calibration", "check")


def gpu_of(device: torch.device) -> int:
    """The GPU that runs a model whose tensors are on `device`. Raises if there is none."""
    index = (device.index or 0) if device.type == "cuda" else 0
    runtime.require_gpu(index)
    return index


def check_options(options: Mapping[str, Any]) -> Options:
    parsed = Options.parse({name: value for name, value in options.items() if name not in _FLAGS})
    require_use(options.get("calibration"), parsed)
    return parsed


def cached_model(
    mod: tvm.IRModule, params: Params, gpu: int, options: Mapping[str, Any]
) -> runtime.Model:
    """The key is the imported graph, so a build serves any weights, and no changed code.

    Scales in fp8 suit one set of weights and inputs, so those are then part of it.
    """
    options = {"tune": False, **options}
    facts = [
        _package_digest(),
        tvm_ffi.structural_hash(without_sample(mod)),
        [var.name for var in mod["main"].params],
        check_options(options),
        options.get("drop_padding"),
        options.get("quantize") and _digest([params, *(options.get("calibration") or ())]),
    ]
    folder = cache.entry_for(["model", repr(facts)])
    with suppress(CutlassError):
        return runtime.load(folder, weights=params, device=gpu)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        with suppress(CutlassError):  # Another process may have built it since.
            return runtime.load(folder, weights=params, device=gpu)
        compile_model(mod, params, folder, **options)
        if not options.get("quantize"):  # Scales in fp8 are held to the folder's own weights.
            (folder / WEIGHTS).unlink()
    return runtime.load(folder, weights=params, device=gpu)


def _digest(named_arrays: Sequence[Params]) -> str:
    digest = hashlib.sha256()
    for name, array in (pair for each in named_arrays for pair in each.items()):
        digest.update(repr((name, array.shape)).encode() + array.tobytes())
    return digest.hexdigest()


@functools.cache
def _package_digest() -> str:
    files = (p for p in PACKAGE_ROOT.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(files)))).hexdigest()

"""Keeps whole builds in the cache, so that a model is compiled once on a machine."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from filelock import FileLock

from .backend.manifest.samples import require_use
from .codegen.toolchain import cache
from .compiling import Params
from .fingerprints import fingerprint, is_whole
from .graph.relax_ir import GROWS
from .options import Options
from .pipeline import compile_model
from .runtime.model import Model, load_with
from .runtime.session import Held
from .runtime.weights import digest_of

# The arguments of `compile_model` that are no `Options`.
_FLAGS = ("drop_padding", "calibration", "check")
_LOADED = weakref.WeakValueDictionary[tuple[Path, int], Model]()


def check_options(options: Mapping[str, Any]) -> Options:
    parsed = Options.parse({name: value for name, value in options.items() if name not in _FLAGS})
    require_use(options.get("calibration"), parsed)
    return parsed


def cached_model(
    mod: tvm.IRModule, params: Params, weights: Held, gpu: int, options: Mapping[str, Any]
) -> Model:
    """The key is the imported graph, so a build serves any weights, and no changed code.

    Scales in fp8 suit one set of weights and inputs, so those are then part of it. The models of
    one build share their memory.
    """
    options = {"tune": False, **options, "check": False}
    mod["main"] = mod["main"].with_attr(GROWS, True)
    scaled_by = [params, *(options.get("calibration") or ())] if options.get("quantize") else []
    facts = [
        tvm_ffi.structural_hash(mod["main"]),
        [var.name for var in mod["main"].params],
        check_options(options),
        options.get("drop_padding"),
        [(name, x.shape, digest_of(x)) for each in scaled_by for name, x in each.items()],
    ]
    folder = cache.entry_for(["model", fingerprint(*facts)])
    if (loaded := _LOADED.get((folder, gpu))) is not None:
        return loaded._with_weights(weights)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with cache.using(folder), FileLock(folder.with_suffix(".lock")):
        if not is_whole(folder):
            compile_model(mod, params, folder, _stores_weights=False, **options)
        return _LOADED.setdefault((folder, gpu), load_with(folder, weights, gpu))

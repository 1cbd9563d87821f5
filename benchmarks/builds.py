"""The builds of a benchmark, which another machine may have made beforehand."""

import shutil

from tvm_cutlass_byoc import build_cutlass_kernels, compile_model
from tvm_cutlass_byoc.runtime.library import open_library
from tvm_cutlass_byoc.runtime.manifest import LIBRARY, WEIGHTS, Manifest
from tvm_cutlass_byoc.runtime.weights import write_weights


def build_folder(settings, folder, mod, params, **options):
    """`--build-only` keeps no weights. They come from a seed, so `--reuse` writes them again."""
    if settings.reuse and (folder / LIBRARY).exists():
        names = (spec.name for spec in Manifest.read(folder).weights)
        write_weights({name: params[name] for name in names}, folder / WEIGHTS)
    else:
        shutil.rmtree(folder, ignore_errors=True)  # A failed build must leave no old one to time.
        # Each case compares its build with PyTorch, so the check would only repeat that.
        options = {"tune": False, "check": False} | options | settings.options
        compile_model(mod, params, folder, **options)
    if settings.build_only:
        (folder / WEIGHTS).unlink()


def build_library(settings, name, partition, **options):
    """The library of the module that `partition()` gives."""
    path = settings.work / f"{name}.so"
    if settings.reuse and path.exists():
        return open_library(path)
    settings.work.mkdir(parents=True, exist_ok=True)
    options = {"tune": False} | options | settings.options
    return build_cutlass_kernels(partition(), 90, path, **options)

"""Compiles the kernels of a module into the library that its external calls go to."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import tvm
import tvm_ffi

from ..codegen.entries import entry_for, host_source
from ..codegen.toolchain import cache
from ..codegen.toolchain.bundles import compile_bundled
from ..codegen.toolchain.nvcc import cached_library, compile_objects, link_object
from ..errors import CutlassError
from ..files import replacing_file
from ..kernels import Plan
from ..options import Options
from ..workloads import Workload

# Each library claims a function of this name, by which `has_kernels` knows it.
_MARK = "tvm_cutlass_byoc"


@cache.using()
def compile_kernels(
    calls: Mapping[str, tuple[Workload, Plan]], options: Options
) -> tvm.runtime.Module:
    """One static library with an entry point for each symbol."""
    objects = _objects(calls, options)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            merged = link_object(objects, Path(scratch) / "cutlass.o", options.sm)
            cache.require_space(merged)
            return tvm.runtime.load_static_library(str(merged), [*calls, _MARK])
    except OSError as error:
        raise CutlassError(
            f"Cannot write a temporary file: {error}. Set TMPDIR to a folder with room to spare."
        ) from error


@cache.using()
def load_kernels(calls: Mapping[str, tuple[Workload, Plan]], options: Options) -> tvm_ffi.Module:
    """The entry points of `compile_kernels`, loaded into this process."""
    return tvm_ffi.load_module(cached_library(_objects(calls, options), options.sm))


def _objects(calls: Mapping[str, tuple[Workload, Plan]], options: Options) -> list[Path]:
    entries = [entry_for(symbol, *call) for symbol, call in calls.items()]
    sources = {f"{unit.function}.cu": unit.source for entry in entries for unit in entry.units}
    host = host_source(entries)
    if options.tmp_dir:
        _keep_sources({**sources, "entries.cc": host}, Path(options.tmp_dir).expanduser())
    objects = compile_bundled(sources.values(), options.sm, options.threads)
    return objects + compile_objects([host], options.sm, flags=["--x=c++"])


def has_kernels(mod: tvm.IRModule) -> bool:
    return any(each.implements_function(_MARK) for each in mod.get_attr("external_mods") or ())


def _keep_sources(sources: Mapping[str, str], folder: Path) -> None:
    for name, source in sources.items():
        with replacing_file(path := folder / name) as draft:
            # Generated files all start so. A file of the user's own may have the same name.
            if path.exists() and not path.read_bytes().startswith(b'#include "kernels/'):
                raise CutlassError(f"{path} is not generated code. Choose another tmp_dir.")
            draft.write_text(source, encoding="utf-8")

"""Builds a module whose partitions have become external calls into one shared library."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm import relax

from ..codegen.toolchain import cache
from ..codegen.toolchain.nvcc import compile_objects, link_object, run_host_tool
from .lowering import as_it_comes, without_gemv
from .names import with_plain_names
from .tvm_kernels import as_machine_code


def cuda_target(sm: int) -> tvm.target.Target:
    # Never sm_90a: DLight does not know it, and then uses no tensor cores.
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 << 10}
    return tvm.target.Target({"kind": "cuda", "arch": f"sm_{sm}", **limits}, host="llvm")


def build_executable(mod: tvm.IRModule, sm: int, *, stock: bool = False) -> relax.VMExecutable:
    """`stock` is TVM's pipeline as it comes, for comparisons."""
    target = cuda_target(sm)
    pipeline = (as_it_comes if stock else without_gemv)(target)
    with as_machine_code(sm), target:
        return tvm.compile(with_plain_names(mod), target, relax_pipeline=pipeline)


def compile_session(sm: int) -> Path:
    """The object file of the runtime's native part."""
    return compile_objects(['#include "runtime/native/exports.cu"\n'], sm)[0]


def export(
    executable: relax.VMExecutable, path: Path, objects: Sequence[Path] = (), sm: int | None = None
) -> None:
    """Write the library, with these objects of a build for `sm` in it. It lands by rename."""

    def link(output: str, inputs: list[str], options: Sequence[str] = ()) -> None:
        # A module with no kernel of TVM's own comes with a source file, and its include paths.
        run_host_tool("g++", "-shared", "-fPIC", *options, *inputs, "-o", output)

    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        scratch = Path(name)
        addons = [str(link_object(objects, scratch / "addons.o", sm))] if objects else []
        draft = scratch / "library.so"
        try:
            executable.export_library(draft, fcompile=link, addons=addons, workspace_dir=name)
        finally:
            cache.require_space(scratch)
        draft.replace(path)

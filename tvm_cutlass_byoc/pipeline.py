"""The ways into the compiler. stages.py has what they run."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from . import profiler, progress
from .backend import library
from .backend.calls import Lowered, with_external_calls
from .backend.kernels import compile_kernels
from .backend.manifest import signature
from .backend.manifest.overflow import watched
from .backend.outlining import from_partitions, num_cutlass_partitions
from .backend.partitions import CONFIG, described, partitions, read_workload
from .backend.preparing import with_shared_preparation
from .checking.comparison import runs_here
from .checking.new_build import BuildCheck
from .codegen.toolchain import cache, locate, processes
from .codegen.toolchain.nvcc import environment_digest
from .compiling import Calibration, as_compiled, calibrated
from .errors import CutlassError
from .files import replacing_file
from .fingerprints import fingerprint, is_built
from .frontend.carried import files_of
from .frontend.relax import from_relax
from .frontend.tracing.inputs import Shapes
from .graph.relax_ir import require_module
from .options import Options
from .passes import Program
from .report import report_on
from .runtime.folder import replacing
from .runtime.library import open_library, sha256_of
from .runtime.manifest import LIBRARY, TOKENIZER, WEIGHTS
from .runtime.weights import write_weights
from .stages import run_stages
from .transform import partition_for_cutlass as partition_for_cutlass

# Calls that bring a tensor's values to the host, which a CUDA graph cannot do.
_READS_ON_HOST = re.compile(
    r"call +(vm\.builtin\.(?:read_if_cond|tensor_to_shape|to_device)|relax\.run\.\w+)"
)


class _UpToDate(Exception):
    """The folder holds the build already, so its draft is dropped."""


def has_cutlass() -> bool:
    """Whether this machine can build kernels: it has nvcc, a host compiler and the headers."""
    try:
        locate.find_nvcc()
        locate.include_dirs()
    except CutlassError:
        return False
    return True


def tune_cutlass_kernels(mod: tvm.IRModule, sm: int, **options: Any) -> tuple[tvm.IRModule, int]:
    """Choose each partition's kernel: by timing where there is a GPU, else by rule.

    Returns the module and the number of partitions.
    """
    program = from_partitions(require_module(mod), Options.without_quantize({"sm": sm, **options}))
    profiler.choose_kernels(program)
    tuned = mod.clone()
    for name, function in partitions(mod):
        if plan := program.plans.get(workload := read_workload(function)):
            tuned[name] = described(function, workload).with_attr(CONFIG, plan.to_text())
    return tuned, num_cutlass_partitions(mod)


def build_cutlass_kernels(
    mod: tvm.IRModule, sm: int, lib_path: str | os.PathLike[str] = "compile.so", **options: Any
) -> tvm.runtime.Module:
    """Build a partitioned module into the library `lib_path`, and return that, loaded."""
    parsed = Options.without_quantize({"sm": sm, **options})
    _utf8((path := Path(lib_path).expanduser()).resolve())
    mod = relax.transform.RunCodegen({"cutlass": parsed.to_dict()})(require_module(mod))
    executable = library.build_executable(mod, parsed.sm)
    with replacing_file(path) as draft:
        library.export(executable, draft)
    return open_library(path)


@cache.using()
def compile_model(
    mod: tvm.IRModule,
    params: Mapping[str, Any] | None,
    folder: str | os.PathLike[str],
    sm: int | None = None,
    *,
    entry: str | None = None,
    shapes: Shapes | None = None,
    dtype: str | None = None,
    drop_padding: bool = False,
    calibration: Calibration | None = None,
    check: bool = True,
    _stores_weights: bool = True,
    **options: Any,
) -> Path:
    """Compile a model into `folder`, for `load`.

    `entry` names the function, and `shapes` and `dtype` are as a frontend's.
    Needs no GPU. Where there is one, it times the kernels on it, unless `tune=False`. With
    `drop_padding`, the tokens that the attention mask hides are not computed, and come back as 0.
    With `quantize="float8"`, dense layers run in fp8, at scales that suit `calibration`.
    With `check`, a build whose outputs are not its source's is refused, and replaces nothing.
    A folder that already holds this build is left as it is.
    """
    parsed = Options.parse({"sm": sm, **options})
    folder = _utf8(Path(folder).expanduser().resolve())
    mod, params = from_relax(mod, params, entry, shapes, dtype)
    main = signature.inputs_first(signature.main_of(mod), params)
    manifest = signature.describe(main, params, parsed.sm)
    nvcc = locate.find_nvcc(parsed.sm)

    constants = mod.get_attr(signature.COMPILED_IN) or {}
    files = files_of(mod)

    with (
        contextlib.suppress(_UpToDate),
        replacing(folder, files) as draft,
        processes.tool_pool(1) as background,
    ):
        session = background.submit(library.compile_session, parsed.sm)
        with progress.step("fusing"):
            recipe, input_limits = calibrated(mod, params, parsed, calibration)
            program = as_compiled(mod, params, parsed, drop_padding, "choose_kernels", recipe)
        with progress.step("choosing kernels"):
            run_stages(program)
        stored = params if _stores_weights else {}
        digest = fingerprint(
            *(tvm_ffi.structural_hash(mod), manifest, parsed, drop_padding, recipe, input_limits),
            *(program.plans, environment_digest(parsed.sm), check, runs_here(parsed.sm)),
        )
        if not parsed.tmp_dir and is_built(folder, digest, stored):
            progress.say("The folder holds this build already.")
            raise _UpToDate
        with progress.step("building"):
            lowered = with_external_calls(program)
            lowered = lowered._replace(mod=with_shared_preparation(lowered.mod))
            checker = BuildCheck(mod, params, program, lowered) if check else None
            executable = _build(program, lowered)
            _require_capturable(executable)
        if checker:
            checker.start_sample(manifest, background)
        with progress.step("writing"):
            library.export(executable, draft / LIBRARY, [session.result()], parsed.sm)
            write_weights(stored, draft / WEIGHTS)
        manifest = dataclasses.replace(
            watched(manifest, main, parsed.float32 == "float16", input_limits),
            library_sha256=sha256_of(draft / LIBRARY),
            drops_padding=drop_padding,
            float8_recipe=recipe,
            explanation=str(report_on(program, lowered)),
            tokenizer=tuple(name for name in files if name.startswith(f"{TOKENIZER}/")),
            float32=parsed.float32,
            nvcc=nvcc.version[:2],
            compiled_in={str(k): str(v) for k, v in constants.items()},
            fingerprint=digest,
        )
        manifest.write(draft)
        if checker:
            with progress.step("checking"):
                findings = checker.findings(draft)
            dataclasses.replace(manifest, check=findings).write(draft)
    return folder


def _build(program: Program, lowered: Lowered) -> relax.VMExecutable:
    mod, workloads = lowered
    if calls := {symbol: (each, program.plans[each]) for symbol, each in workloads.items()}:
        mod = mod.with_attr("external_mods", [compile_kernels(calls, program.options)])
    return library.build_executable(mod, program.options.sm)


def _utf8(path: Path) -> Path:
    """TVM and safetensors take a path as UTF-8 text."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise CutlassError(f"The path {str(path)!a} is not UTF-8. Choose one that is.") from None
    return path


def _require_capturable(executable: relax.VMExecutable) -> None:
    if calls := sorted(set(_READS_ON_HOST.findall(executable.as_text()))):
        raise CutlassError(
            f"This model's sizes or branches depend on a tensor's values ({', '.join(calls)}), "
            "so it cannot run as a CUDA graph. Use build_cutlass_kernels and TVM's VM instead."
        )

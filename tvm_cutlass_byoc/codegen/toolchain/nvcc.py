"""Compiles CUDA C++ in parallel through the cache, and links the objects."""

import functools
import os
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import as_completed
from importlib import metadata
from pathlib import Path

from tqdm import tqdm

from ...errors import CutlassError
from ...gpus import GPUS
from . import cache, processes
from .locate import PACKAGE_ROOT, Nvcc, find_host_tool, find_nvcc, include_dirs

_COMMON_FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr")
# Without -fno-gnu-unique, the static variables of templates are shared among all the libraries of
# a process, and a second library skips the set-up of its own kernels.
_OBJECT_FLAGS = ("-c", "-Xcompiler=-fPIC,-fno-gnu-unique", "-DCUTLASS_ENABLE_GDC_FOR_SM90")
_HEADER_DISTRIBUTIONS = ("nvidia-cutlass", "apache-tvm-ffi", "apache-tvm")
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
_ERROR = re.compile(r"\b(error|fatal)\b[^:\n]*:", re.IGNORECASE)
# The linker's own lines name the cause, and come before this one of g++.
_LINKER_STATUS = re.compile(r"^collect2: error: ld returned.*$", re.MULTILINE)


def thread_count(threads: int | None) -> int:
    return threads or len(os.sched_getaffinity(0))


def environment_digest(sm: int) -> str:
    """A digest of the tools, their flags and every kernel's headers."""
    headers = sorted(p.relative_to(PACKAGE_ROOT) for p in PACKAGE_ROOT.glob("kernels/*/*.*h"))
    source = "".join(f'#include "{header}"\n' for header in headers)
    return _entry(find_nvcc(sm), source, _object_flags(sm)).name


def holds_collective(source: str) -> bool:
    """CUTLASS's collective kernels need the GPU's own target, and are slow to compile."""
    return "kernels/gemm/collective.cuh" in _INCLUDE.findall(source)


def compile_objects(
    sources: Sequence[str], sm: int, *, threads: int | None = None, flags: Sequence[str] = ()
) -> list[Path]:
    """One object file for each source, in order. The files last as long as `cache.using`."""
    nvcc = find_nvcc(sm)
    flags_of = {each: (*_object_flags(sm, holds_collective(each)), *flags) for each in sources}
    entries = {source: _entry(nvcc, source, flags_of[source]) for source in sources}
    found = {source: cache.lookup(entry) for source, entry in entries.items()}
    objects = {source: path for source, path in found.items() if path}
    if missing := [source for source in entries if source not in objects]:
        with processes.tool_pool(thread_count(threads)) as pool:
            jobs = {pool.submit(_compile, nvcc, x, flags_of[x], ".o"): x for x in missing}
            with tqdm(desc="nvcc", total=len(jobs), unit="file", leave=False, disable=None) as bar:
                for job in as_completed(jobs):
                    objects[jobs[job]] = job.result()
                    bar.update()
    return [objects[source] for source in sources]


@cache.using()
def compile_fatbin(source: str, sm: int) -> bytes:
    """The machine code of a source's kernels, with no host code."""
    flags = (*_COMMON_FLAGS, "--fatbin", *_architecture_flags(sm))
    return _compile(find_nvcc(sm), source, flags, ".fatbin").read_bytes()


def link_object(objects: Sequence[Path], out: Path, sm: int | None = None) -> Path:
    """Merge objects and the CUDA runtime into one object that needs no link options.

    Only the tvm-ffi exports stay global, so several such objects can meet in one library.
    """
    inputs = [*dict.fromkeys(objects), find_nvcc(sm).library("libcudart_static.a")]
    run_host_tool("ld", "-r", "--force-group-allocation", *inputs, "-o", out)
    run_host_tool("objcopy", "--wildcard", "--keep-global-symbol=__tvm_ffi_*", out)
    return Path(out)


def cached_library(objects: Sequence[Path], sm: int) -> Path:
    entry = cache.entry_for(["library", *map(str, objects)])
    return cache.fetch(entry, lambda into: link_shared(objects, into / "library.so", sm))


def link_shared(objects: Sequence[Path], out: Path, sm: int | None = None) -> Path:
    """Link objects into a library that exports their `extern "C"` symbols and nothing else."""
    out = Path(out)
    inputs = [*dict.fromkeys(objects), find_nvcc(sm).library("libcudart_static.a")]
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        exports, library = Path(scratch) / "exports.map", Path(scratch) / "library.so"
        exports.write_text("{ global: *; local: _Z*; };")
        hide = ("-Wl,--exclude-libs,ALL", "-Xlinker", f"--version-script={exports}")
        run_host_tool("g++", "-shared", *inputs, *hide, "-o", library)
        return library.replace(out)


def run_host_tool(name: str, *arguments: str | Path) -> None:
    """The last argument is the file that the tool writes."""
    done = processes.run([find_host_tool(name), *arguments])
    if done.returncode:
        ending = f"{name} {processes.describe_exit(done.returncode)} as it wrote {arguments[-1]}."
        raise CutlassError(f"{ending}\n{_first_error(done.stdout)}".strip())


def _object_flags(sm: int, needs_own_target: bool = False) -> tuple[str, ...]:
    return (*_COMMON_FLAGS, *_OBJECT_FLAGS, *_architecture_flags(sm, needs_own_target))


def _architecture_flags(sm: int, needs_own_target: bool = False) -> tuple[str, ...]:
    return (*GPUS[sm].nvcc_targets(needs_own_target), f"-DTVM_CUTLASS_SM={sm}")


def _compile(nvcc: Nvcc, source: str, flags: Sequence[str], suffix: str) -> Path:
    entry = _entry(nvcc, source, flags)

    def build(scratch: Path) -> Path:
        kept = entry / f"{entry.name}.cu"
        kept.write_text(source, encoding="utf-8")
        includes = [f"-I{folder}" for folder in include_dirs()]
        # nvcc hands its paths to a shell. Relative ones keep the cache's own name out of it.
        done = processes.run(
            [nvcc.path, *flags, *includes, f"../{kept.name}", "-o", f"out{suffix}"],
            cwd=scratch,
            env={**os.environ, "TMPDIR": "."},
        )
        log = entry / "nvcc.log"
        log.write_text(done.stdout, encoding="utf-8")
        if done.returncode:
            raise CutlassError(
                f"nvcc {processes.describe_exit(done.returncode)}:\n{_first_error(done.stdout)}\n"
                f"The source is kept in {kept}, and the whole output in {log}. "
                "Run `tvm-cutlass doctor` to check the toolchain."
            )
        return scratch / f"out{suffix}"

    return cache.fetch(entry, build)


def _entry(nvcc: Nvcc, source: str, flags: Sequence[str]) -> Path:
    headers = _included_headers(source).values()
    tools = (str(nvcc.version), nvcc.host_compiler, *_header_versions())
    return cache.entry_for([source, *headers, *flags, *tools])


def _included_headers(source: str) -> dict[Path, str]:
    """The text of each header of this package that the source can reach."""
    headers: dict[Path, str] = {}
    pending = [(source, PACKAGE_ROOT)]
    while pending:
        text, folder = pending.pop()
        for name in _INCLUDE.findall(text):
            for path in (folder / name, PACKAGE_ROOT / name):
                if path.is_file() and path.resolve() not in headers:
                    headers[path.resolve()] = path.read_text(encoding="utf-8")
                    pending.append((headers[path.resolve()], path.parent))
    return headers


@functools.cache
def _header_versions() -> tuple[str, ...]:
    return tuple(map(metadata.version, _HEADER_DISTRIBUTIONS))


def _first_error(output: str) -> str:
    """The first error with its context, or the last lines if none is marked as an error."""
    lines = _LINKER_STATUS.sub("", output).strip().splitlines()
    errors = (index for index, line in enumerate(lines) if _ERROR.search(line))
    start = next(errors, max(len(lines) - 4, 0))
    return "\n".join(line[:400] for line in lines[start : start + 4]).rstrip()

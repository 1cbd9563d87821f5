"""Finds the CUDA compiler, the host's tools and the headers."""

import functools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tvm_ffi import libinfo

from ...errors import CutlassError
from ...gpus import GPUS
from ...runtime.device import pip_cuda_roots

PACKAGE_ROOT = Path(__file__).parents[2]
_INSTALL_NVCC = (
    "Run `pip install 'tvm-cutlass-byoc[nvcc]'`, or put the CUDA toolkit's nvcc on PATH, "
    "or set CUDA_HOME."
)


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: tuple[int, ...]
    host_compiler: str
    library_dirs: tuple[Path, ...]

    def library(self, name: str) -> Path:
        for folder in self.library_dirs:
            if (folder / name).exists():
                return folder / name
        raise CutlassError(f"The CUDA toolkit of {self.path} has no {name}. {_INSTALL_NVCC}")


def find_nvcc(sm: int | None = None) -> Nvcc:
    """The first nvcc that builds for `sm`, or for any GPU: on PATH, in CUDA_HOME, or from pip."""
    oldest = GPUS[sm].oldest_nvcc if sm else min(gpu.oldest_nvcc for gpu in GPUS.values())
    homes = [Path(home)] if (home := os.environ.get("CUDA_HOME")) else []
    folders = [*os.get_exec_path(), *(str(root / "bin") for root in [*homes, *pip_cuda_roots()])]
    passed_over = {}
    for found in filter(None, (shutil.which("nvcc", path=folder) for folder in folders)):
        if (version := _version(path := Path(found).absolute())) >= oldest:
            return _inspect(path)
        passed_over[path] = f"is version {_spell(version)}" if version else "does not run"
    if not passed_over:
        raise CutlassError(f"nvcc, the CUDA compiler, was not found. {_INSTALL_NVCC}")
    faults = ", ".join(f"{path} {fault}" for path, fault in passed_over.items())
    subject = f"A build for sm_{sm}" if sm else "This"
    raise CutlassError(f"{subject} needs nvcc {_spell(oldest)} or later: {faults}. {_INSTALL_NVCC}")


def find_host_tool(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise CutlassError(
        f"{name} was not found. Install a C++ compiler and binutils, "
        "for example with `apt install g++`."
    )


@functools.cache
def include_dirs() -> tuple[Path, ...]:
    """The headers of this package, CUTLASS, tvm-ffi and TVM's runtime."""
    cutlass = _package_dir("cutlass_library", "nvidia-cutlass") / "source"
    return (
        PACKAGE_ROOT,
        cutlass / "include",
        cutlass / "tools/util/include",
        Path(libinfo.find_include_path()),
        Path(libinfo.find_dlpack_include_path()),
        _package_dir("tvm", "apache-tvm") / "include",
    )


def _package_dir(module: str, distribution: str) -> Path:
    spec = find_spec(module)
    if spec is None or not spec.submodule_search_locations:
        raise CutlassError(f"{distribution} is not installed. Run `pip install {distribution}`.")
    return Path(next(iter(spec.submodule_search_locations)))


@functools.cache
def _version(path: Path) -> tuple[int, ...]:
    try:
        release = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", _output(path, "--version"))
    except OSError:
        return ()
    return tuple(map(int, release.groups())) if release else ()


def _spell(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@functools.cache
def _inspect(path: Path) -> Nvcc:
    host_compiler = _output(find_host_tool("g++"), "--version").partition("\n")[0]
    # nvcc may be a wrapper script, so it is asked where its toolkit is.
    plan = _output(path, "--dryrun", "-c", "probe.cu")
    tops = [Path(top) / "lib" for top in re.findall(r"^#\$ TOP=(.+)$", plan, re.MULTILINE)]
    listed = [Path(folder) for folder in re.findall(r'"-L([^"]+)"', plan)]
    library_dirs = (*listed, *tops, *Path("/usr/lib").glob("*-gnu"))
    return Nvcc(path, _version(path), host_compiler, library_dirs)


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return done.stdout + done.stderr

"""Writes a bundle: a compiled model, with all that a C program needs to run it but the driver."""

import platform
import shutil
from importlib import metadata
from pathlib import Path

import tvm
from tvm_ffi import libinfo

from .codegen.toolchain import cache, locate
from .codegen.toolchain.nvcc import run_host_tool
from .errors import CutlassError
from .files import replacing_file
from .fingerprints import is_whole
from .runtime.device import CUDART, pip_cudart
from .runtime.folder import replacing
from .runtime.library import check_library
from .runtime.manifest import LIBRARY, WEIGHTS, Manifest
from .runtime.session import OPEN
from .runtime.weights import check_weights, read_weights

_NATIVE = locate.PACKAGE_ROOT / "runtime/native"
_PKG_CONFIG = "lib/pkgconfig/tvm-cutlass.pc"
_DISTRIBUTIONS = ("apache-tvm", "apache-tvm-ffi", "nvidia-cuda-runtime")
_PACKAGE = """\
prefix=${{pcfiledir}}/../..
libdir=${{prefix}}/lib

Name: tvm-cutlass
Description: Runs models that tvm-cutlass compiled
Version: {}
Cflags: -I${{prefix}}/include
Libs: -L${{libdir}} -Wl,-rpath,${{libdir}} -ltvm_cutlass
"""


@cache.using()
def export_bundle(folder: Path, bundle: Path) -> None:
    """An earlier bundle is brought up to date, and any other file in it stays."""
    folder, bundle = folder.expanduser().resolve(), bundle.expanduser().resolve()
    manifest = _exportable(folder)
    if bundle.exists() and not (bundle / _PKG_CONFIG).is_file() and any(bundle.iterdir()):
        raise CutlassError(f"{bundle} holds other files and no bundle. Choose a new folder.")
    files = _runtime_files()
    with replacing_file(bundle / _PKG_CONFIG) as draft:
        draft.write_text(_PACKAGE.format(metadata.version("tvm-cutlass-byoc")))
    others = {name: (folder / name).read_bytes() for name in manifest.files}
    with replacing(bundle / "model", others) as draft:
        for name in (LIBRARY, WEIGHTS):
            shutil.copy(folder / name, draft / name)
        manifest.write(draft)
        if Manifest.read(folder) != manifest:
            raise CutlassError(f"A compile replaced {folder} while it was read. Export it again.")
        for name, source in files.items():
            with replacing_file(bundle / name) as file:
                shutil.copyfile(source, file)


def _exportable(folder: Path) -> Manifest:
    manifest = Manifest.read(folder)
    check_library(folder / LIBRARY, manifest.library_sha256)
    if OPEN.encode() not in (folder / LIBRARY).read_bytes():
        raise CutlassError(
            f"An earlier release compiled {folder}, so only Python loads it. Compile it again."
        )
    check_weights(manifest.weights, read_weights(folder / WEIGHTS), folder / WEIGHTS)
    is_inside = all(".." not in Path(x).parts and not Path(x).anchor for x in manifest.files)
    if not (is_inside and is_whole(folder)):
        raise CutlassError(f"The files of {folder} are not as it was compiled. Compile it again.")
    return manifest


def _runtime_files() -> dict[str, Path]:
    """Each file's source, by its path in a bundle."""
    ffi = Path(libinfo.find_libtvm_ffi())
    runtimes = [Path(tvm.__file__).parent / f"lib/libtvm_runtime{x}.so" for x in ("", "_cuda")]
    libraries = [ffi, *runtimes, pip_cudart() or locate.find_nvcc().library(CUDART)]
    listed = (file for name in _DISTRIBUTIONS for file in metadata.files(name) or ())
    licenses = [file for file in listed if file.name.startswith(("LICENSE", "NOTICE"))]
    return {
        "include/tvm_cutlass.h": _NATIVE / "c/tvm_cutlass.h",
        "include/dlpack/dlpack.h": Path(libinfo.find_dlpack_include_path(), "dlpack/dlpack.h"),
        **{f"licenses/{file}": Path(file.locate()) for file in licenses},
        **{f"lib/{path.name}": path for path in libraries},
        "lib/libtvm_cutlass.so": _build_api(ffi),
    }


def _build_api(ffi: Path) -> Path:
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-s"]
    flags += ["-Wl,-soname,libtvm_cutlass.so,-rpath,$ORIGIN,-z,nodelete"]

    def build(scratch: Path) -> Path:
        includes = [f"-I{each}" for each in locate.include_dirs()]
        inputs: list[str | Path] = [_NATIVE / "c/api.cc", ffi, "-ldl", "-pthread"]
        (exports := scratch / "exports.map").write_text("{ global: tvm_cutlass_*; local: *; };")
        inputs += ["-Xlinker", f"--version-script={exports}"]
        run_host_tool("g++", *flags, *includes, *inputs, "-o", scratch / "api.so")
        return scratch / "api.so"

    sources = [path.read_text() for path in sorted(_NATIVE.rglob("*")) if path.is_file()]
    tools = [*platform.libc_ver(), platform.machine(), metadata.version("apache-tvm-ffi")]
    return cache.fetch(cache.entry_for([*sources, *flags, *tools]), build)

"""Stores TVM's own kernels as machine code, so that the serving host needs no compiler.

TVM compiles its kernels only if its CUDA runtime is loaded, and that needs a driver. Otherwise it
stores their source. Where there is no driver, a stand-in that fails every call lets it load.
"""

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tvm_ffi

from ..codegen.toolchain import cache
from ..codegen.toolchain.nvcc import compile_fatbin, run_host_tool
from ..runtime import device
from .patches import CUDA_MODULE_FACTORY, compiling_cuda_with

_DRIVER_IMPORTS = (
    "cuDeviceGetName",
    "cuFuncSetAttribute",
    "cuGetErrorName",
    "cuGetErrorString",
    "cuLaunchKernelEx",
    "cuModuleGetFunction",
    "cuModuleLoadData",
    "cuModuleUnload",
    "cuTensorMapEncodeTiled",
)
_CUDA_ERROR_NO_DEVICE = 100
_registry_lock = threading.RLock()


@contextmanager
def as_machine_code(sm: int) -> Iterator[None]:
    """Within this context, `tvm.compile` sends its CUDA kernels through nvcc and the cache."""
    interrupts: list[KeyboardInterrupt] = []

    def compile_source(source: str) -> bytes:
        try:
            return compile_fatbin(source, sm)
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)
            raise

    try:
        with _registry_lock, compiling_cuda_with(compile_source, _module_factory()):
            yield
    except RuntimeError:  # TVM passes an interrupt on as a RuntimeError.
        if interrupts:
            raise interrupts[0] from None
        raise


@functools.cache
def _module_factory() -> tvm_ffi.Function:
    if device.driver() is not None:
        device.load_tvm_cuda()
        return tvm_ffi.get_global_func(CUDA_MODULE_FACTORY)
    with cache.using():
        ctypes.CDLL(str(_stand_in_driver()))
    device.load_tvm_cuda()
    factory = tvm_ffi.get_global_func(CUDA_MODULE_FACTORY)
    # Other callers of tvm.compile keep the behaviour that they had without a driver.
    tvm_ffi.remove_global_func(CUDA_MODULE_FACTORY)
    return factory


def _stand_in_driver() -> Path:
    source = "".join(
        f'extern "C" int {name}() {{ return {_CUDA_ERROR_NO_DEVICE}; }}\n'
        for name in _DRIVER_IMPORTS
    )

    def build(scratch: Path) -> Path:
        code, library = scratch / "driver.cc", scratch / "driver.so"
        code.write_text(source)
        run_host_tool("g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", code, "-o", library)
        return library

    return cache.fetch(cache.entry_for([source]), build)

"""Stores TVM's own kernels as machine code, so that the serving host needs no compiler.

TVM compiles its kernels only if its CUDA runtime is loaded, and that needs a driver. Otherwise it
stores their source. Where there is no driver, a stand-in that fails every call lets it load.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm_ffi

from ..codegen.toolchain import cache
from ..codegen.toolchain.nvcc import compile_fatbin, run_host_tool
from ..runtime import device

_FACTORY = "ffi.Module.create.cuda"
# TVM's stand-in for fp8 below sm 89 knows neither zero nor infinity. CUDA's own runs on any GPU.
_HAS_FP8 = "tvm.support.nvcc.supports_fp8"
_FP8_GUARD = "(__CUDA_ARCH__ >= 890)\n#include <cuda_fp8.h>"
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
    with _registry_lock:
        create_module = _module_factory()
        interrupts: list[KeyboardInterrupt] = []

        def create(code: bytes, form: str, functions: Any, sources: Any) -> Any:
            if form == "cuda":
                try:
                    source = (
                        bytes(code).decode().replace(_FP8_GUARD, _FP8_GUARD.replace("89", "80"))
                    )
                    code, form = compile_fatbin(source, sm), "cubin"
                except KeyboardInterrupt as interrupt:
                    interrupts.append(interrupt)
                    raise
            return create_module(code, form, functions, sources)

        try:
            with _registered(_FACTORY, create), _registered(_HAS_FP8, lambda _: True):
                yield
        except RuntimeError:  # TVM passes an interrupt on as a RuntimeError.
            if interrupts:
                raise interrupts[0] from None
            raise


@contextmanager
def _registered(name: str, function: Callable[..., Any]) -> Iterator[None]:
    previous = tvm_ffi.get_global_func(name, allow_missing=True)
    tvm_ffi.register_global_func(name, function, override=True)
    try:
        yield
    finally:
        if previous is None:
            tvm_ffi.remove_global_func(name)
        else:
            tvm_ffi.register_global_func(name, previous, override=True)


@functools.cache
def _module_factory() -> tvm_ffi.Function:
    if device.driver() is not None:
        device.load_tvm_cuda()
        return tvm_ffi.get_global_func(_FACTORY)
    with cache.using():
        ctypes.CDLL(str(_stand_in_driver()))
    device.load_tvm_cuda()
    factory = tvm_ffi.get_global_func(_FACTORY)
    # Other callers of tvm.compile keep the behaviour that they had without a driver.
    tvm_ffi.remove_global_func(_FACTORY)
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

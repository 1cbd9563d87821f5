"""Makes a model's GPU current for a while, and then gives the thread back as it was.

CUDA's runtime cannot do that: a thread with no context reports GPU 0, and going back to GPU 0
creates a context there. So this asks the driver.
"""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ..errors import CutlassError
from .device import driver

T = TypeVar("T")
_OUT_OF_MEMORY, _STREAM_CAPTURE_IMPLICIT = 2, 906  # Values of CUresult.


class Context:
    """The primary context of a GPU, as a context manager for one thread at a time."""

    def __init__(self, index: int) -> None:
        self._index, self._driver = index, _driver()
        self._own, self._callers = _retain(self._driver, index), ctypes.c_void_p()
        self._callers_address = ctypes.byref(self._callers)

    def __enter__(self) -> None:
        self._driver.cuCtxGetCurrent(self._callers_address)
        if self._callers.value != self._own.value:
            self._driver.cuCtxSetCurrent(self._own)

    def __exit__(self, *_: object) -> None:
        if self._callers.value != self._own.value:
            self._driver.cuCtxSetCurrent(self._callers)

    def run_tvm(self, work: Callable[[], T]) -> T:
        """TVM calls cudaSetDevice, which a thread with no context to go back to would remember."""
        if self._callers.value or self._index == 0:
            return work()
        with ThreadPoolExecutor(1, "", self._driver.cuCtxSetCurrent, (self._own,)) as thread:
            return thread.submit(work).result()


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    error = _driver().cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
    return bool(status.value) or error == _STREAM_CAPTURE_IMPLICIT


def synchronize(stream: int) -> None:
    _check(_driver().cuStreamSynchronize(ctypes.c_void_p(stream)))


def synchronize_device() -> None:
    _check(_driver().cuCtxSynchronize())


def _driver() -> Any:
    return driver()  # `load` has made sure that there is one.


@functools.cache
def _retain(cuda: Any, index: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check(cuda.cuDeviceGet(ctypes.byref(device), index))
    _check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return context


def _check(error: int) -> None:
    if error == _OUT_OF_MEMORY:
        raise CutlassError("The GPU is out of memory. Free some, or use another GPU.")
    if error:
        raise CutlassError(
            f"CUDA's driver failed with error {error}. "
            "Run `tvm-cutlass doctor` to check the driver and the GPU."
        )

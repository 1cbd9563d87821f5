"""Makes a model's GPU current for a while, and then gives the thread back as it was.

CUDA's runtime cannot do that: a thread with no context reports GPU 0, and going back to GPU 0
creates a context there. So this asks the driver.
"""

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
        self._index, self._driver = index, driver()
        self._own, self._callers = _retain(self._driver, index), 0

    def __enter__(self) -> None:
        self._callers = int(self._driver.cuCtxGetCurrent()[1])
        if self._callers != self._own:
            self._driver.cuCtxSetCurrent(self._own)

    def __exit__(self, *_: object) -> None:
        if self._callers != self._own:
            self._driver.cuCtxSetCurrent(self._callers)

    def run_tvm(self, work: Callable[[], T]) -> T:
        """TVM calls cudaSetDevice, which a thread with no context to go back to would remember."""
        if self._callers or self._index == 0:
            return work()
        with ThreadPoolExecutor(1, "", self._driver.cuCtxSetCurrent, (self._own,)) as thread:
            return thread.submit(work).result()


def is_capturing(stream: int) -> bool:
    error, status = driver().cuStreamIsCapturing(stream)
    return bool(status) or error == _STREAM_CAPTURE_IMPLICIT


def synchronize(stream: int) -> None:
    _checked(*driver().cuStreamSynchronize(stream))


def synchronize_device() -> None:
    _checked(*driver().cuCtxSynchronize())


@functools.cache
def _retain(cuda: Any, index: int) -> int:
    return int(_checked(*cuda.cuDevicePrimaryCtxRetain(_checked(*cuda.cuDeviceGet(index)))))


def _checked(error: int, result: Any = None) -> Any:
    if error == _OUT_OF_MEMORY:
        raise CutlassError("The GPU is out of memory. Free some, or use another GPU.")
    if error:
        raise CutlassError(
            f"CUDA's driver failed with error {int(error)}. "
            "Run `tvm-cutlass doctor` to check the driver and the GPU."
        )
    return result

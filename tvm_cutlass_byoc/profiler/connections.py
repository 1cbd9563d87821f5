"""Reaches native/harness.cu in another process, where a kernel may crash and do no harm."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm.support.popen_pool import PopenWorker

from .servers import Servers


class HarnessError(Exception):
    """The harness failed or died. The connection must be made again."""


class LocalConnection:
    def __init__(self, harness: Path) -> None:
        self._harness, self._worker = str(harness), PopenWorker()

    def upload(self, library: Path) -> str:
        """The path at which the harness finds this library."""
        return str(library)

    def call(self, function: str, *arguments: Any) -> Any:
        self._worker.send(_call_here, (self._harness, function, arguments))
        with _as_harness_error():
            return self._worker.recv()

    def close(self) -> None:
        self._worker.kill()


class RemoteConnection:
    def __init__(self, harness: Path, servers: Servers) -> None:
        self._session = servers.request()
        self.upload(harness)
        with _as_harness_error():
            self._harness = self._session.load_module(harness.name)

    def upload(self, library: Path) -> str:
        with _as_harness_error():
            self._session.upload(str(library))
            return str(self._session.get_function("tvm.rpc.server.workpath")(library.name))

    def call(self, function: str, *arguments: Any) -> Any:
        with _as_harness_error():
            return self._harness[function](*arguments)

    def close(self) -> None:
        self._harness = self._session = None


Connection = LocalConnection | RemoteConnection
_load = functools.cache(tvm_ffi.load_module)


def _call_here(harness: str, function: str, arguments: tuple[Any, ...]) -> Any:
    result = _load(harness)[function](*arguments)
    return str(result) if isinstance(result, str) else result


@contextmanager
def _as_harness_error() -> Iterator[None]:
    try:
        yield
    except (ChildProcessError, RuntimeError) as error:
        # RPC reads a closed channel as the code kShutdown.
        if isinstance(error, ChildProcessError) or "code=kShutdown" in str(error):
            raise HarnessError("it hung or ended its process") from None
        raise HarnessError(str(error).strip().rpartition("\n")[2]) from None

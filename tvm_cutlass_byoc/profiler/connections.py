"""Reaches native/harness.cu in another process, where a kernel may crash and do no harm."""

import functools
import re
from pathlib import Path
from typing import Any, Protocol

import tvm_ffi
from tvm import rpc
from tvm.support.popen_pool import PopenWorker

from ..errors import CutlassError


class HarnessError(Exception):
    """The harness failed or died. The connection must be made again."""


class Connection(Protocol):
    def upload(self, library: Path) -> str:
        """The path at which the harness finds this library."""

    def call(self, function: str, *arguments: Any) -> Any: ...

    def close(self) -> None: ...


class LocalConnection:
    def __init__(self, harness: Path) -> None:
        self._harness, self._worker = str(harness), PopenWorker()

    def upload(self, library: Path) -> str:
        return str(library)

    def call(self, function: str, *arguments: Any) -> Any:
        self._worker.send(_call_here, (self._harness, function, arguments))
        try:
            return self._worker.recv()
        except ChildProcessError:
            raise HarnessError("it hung or ended its process") from None
        except RuntimeError as error:
            raise HarnessError(_last_line(error)) from None

    def close(self) -> None:
        self._worker.kill()


class RemoteConnection:
    def __init__(self, harness: Path, tracker: str) -> None:
        session, key = _connect(tracker)
        self._session = session.request(key)
        self.upload(harness)
        self._harness = self._session.load_module(harness.name)

    def upload(self, library: Path) -> str:
        self._session.upload(str(library))
        return str(self._session.get_function("tvm.rpc.server.workpath")(library.name))

    def call(self, function: str, *arguments: Any) -> Any:
        try:
            return self._harness[function](*arguments)
        except RuntimeError as error:
            raise HarnessError(_last_line(error)) from None

    def close(self) -> None:
        self._harness = self._session = None


def count_servers(tracker: str) -> int:
    session, key = _connect(tracker)
    count = sum(server["key"] == f"server:{key}" for server in session.summary()["server_info"])
    if not count:
        raise CutlassError(
            f"The tracker {tracker} has no server with the key {key!r}. Start one on the GPU host: "
            f"python -m tvm.exec.rpc_server --tracker HOST:PORT --key {key}"
        )
    return count


def _connect(tracker: str) -> tuple[rpc.TrackerSession, str]:
    if not (parts := re.fullmatch(r"(.+):(\d+)/(.+)", tracker)):
        raise CutlassError(f"Option tracker is {tracker!r}; it must be 'host:port/key'.")
    try:
        return rpc.connect_tracker(parts[1], int(parts[2])), parts[3]
    except (OSError, OverflowError, RuntimeError) as error:
        raise CutlassError(f"Cannot reach the tracker {tracker}: {error}.") from error


_load = functools.cache(tvm_ffi.load_module)


def _call_here(harness: str, function: str, arguments: tuple[Any, ...]) -> Any:
    result = _load(harness)[function](*arguments)
    return str(result) if isinstance(result, str) else result


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]

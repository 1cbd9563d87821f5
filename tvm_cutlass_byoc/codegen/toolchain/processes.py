"""Runs nvcc and the host's tools so that they end with the compile, however that ends.

A tool and its children are in a process group that a shell leads. The shell waits on a pipe from
this process, and kills the group when the pipe closes. That needs no signal handler, so it works
in any program and any thread, and after SIGKILL too.
"""

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

_WATCHDOG = ("/bin/sh", "-c", "read line; kill -s KILL -- -$$")
_thread = threading.local()


class _Group:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def start(self, command: Sequence[str | Path], **options: Any) -> subprocess.Popen[str]:
        with self._lock:
            if self._is_closed:
                raise CancelledError
            self._watchdog = self._watchdog or subprocess.Popen(
                _WATCHDOG, stdin=subprocess.PIPE, process_group=0
            )
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                process_group=self._watchdog.pid,
                **options,
            )

    def close(self) -> None:
        with self._lock:
            watchdog, self._watchdog, self._is_closed = self._watchdog, None, True
        if watchdog:
            # A fork of this process may hold the pipe open, so closing it is not enough.
            with watchdog, suppress(ProcessLookupError):
                os.killpg(watchdog.pid, signal.SIGKILL)


@contextmanager
def _current_group() -> Iterator[_Group]:
    """The group of the pool that this thread works for, or else a new one."""
    if group := getattr(_thread, "group", None):
        yield group
    else:
        with closing(_Group()) as group:
            yield group


def run(command: Sequence[str | Path], **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a tool to its end. `stdout` has both of its streams, and `options` are Popen's."""
    with ExitStack() as reaping, _current_group() as group:
        process = reaping.enter_context(group.start(command, **options))
        output, _ = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, output)


@contextmanager
def tool_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """A pool whose tools are killed when the block ends, so that an interrupt waits for none."""
    with ExitStack() as joining, _current_group() as group:
        pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_thread, "group", group))
        joining.callback(pool.shutdown, cancel_futures=True)
        yield pool


def describe_exit(status: int) -> str:
    """How a tool ended. One that the system kills for a limit prints nothing itself."""
    if status > 0:
        return f"failed with exit status {status}"
    hints = {
        int(signal.SIGKILL): "; the machine may be out of memory, so try fewer `threads`",
        int(signal.SIGXFSZ): "; raise `ulimit -f`",
    }
    return f"was ended by signal {-status} ({signal.strsignal(-status)}{hints.get(-status, '')})"

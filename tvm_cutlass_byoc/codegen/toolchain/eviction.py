"""Holds the cache to its size, and removes nothing that a running compile may need.

Each compile locks a lease, a file whose time is the compile's start. An entry's time is its last
use. So no running compile has used an entry that is older than every locked lease.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

# An entry is a folder, and perhaps a lock beside it. No other name is ever removed.
_ENTRY = re.compile(r"[0-9a-f]{32}(\.lock)?")
_LEASES, _EVICTED = ".leases", ".evicted"


def mark_used(entry: Path) -> None:
    """An entry that is there after this call stays until the caller's lease ends."""
    with suppress(OSError), _taking_turns(entry.parent):
        os.utime(entry)


@contextmanager
def lease(folder: Path, limit: int) -> Iterator[None]:
    """If `folder` gains an entry during the block, it is then trimmed to `limit` bytes."""
    with ExitStack() as stack:
        with suppress(OSError):  # A read-only cache still serves its hits.
            (folder / _LEASES).mkdir(parents=True, exist_ok=True)
            path = folder / _LEASES / os.urandom(8).hex()
            with _taking_turns(folder):
                fcntl.flock(stack.enter_context(path.open("xb")), fcntl.LOCK_EX)
            stack.callback(path.unlink, missing_ok=True)
            stack.callback(trim, folder, limit, path.stat().st_mtime_ns)
        yield


def _taking_turns(folder: Path) -> FileLock:
    # The lock is among the leases, so that taking it leaves the time of `folder` alone.
    return FileLock(folder / _LEASES / "lock")


def sizes(folder: Path) -> dict[Path, int]:
    return {path: _size(path) for path in folder.glob("*") if _ENTRY.fullmatch(path.name)}


def trim(folder: Path, limit: int, start: int = 0) -> None:
    """The caller holds a lease. Nothing goes unless `folder` has changed since `start`."""
    with suppress(OSError):
        if folder.stat().st_mtime_ns < start:
            return
        held = sizes(folder)
        if (excess := sum(held.values()) - limit) > 0:
            (folder / _EVICTED).mkdir(exist_ok=True)
            with _taking_turns(folder):
                for entry in _idle_entries(folder, list(held)):
                    if excess <= 0:
                        break
                    with suppress(OSError):  # Another user may own it.
                        # The rename keeps a kill from leaving half an entry.
                        entry.rename(folder / _EVICTED / os.urandom(8).hex())
                        excess -= held[entry]
                        entry.with_suffix(".lock").unlink(missing_ok=True)
        for evicted in list((folder / _EVICTED).iterdir()):
            shutil.rmtree(evicted, ignore_errors=True)


def _idle_entries(folder: Path, paths: list[Path]) -> list[Path]:
    """The entries that no running compile has used, least recently used first."""
    oldest, last_uses = min(_live_leases(folder), default=0), {}
    for path in paths:
        with suppress(OSError):
            if not path.suffix and (last_use := path.stat().st_mtime_ns) < oldest:
                last_uses[path] = last_use
    return sorted(last_uses, key=last_uses.__getitem__)


def _live_leases(folder: Path) -> Iterator[int]:
    """The start of each running compile. The lease of one that was killed is removed."""
    for path in (folder / _LEASES).glob("[0-9a-f]*"):
        with suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield os.fstat(file.fileno()).st_mtime_ns
            else:
                with suppress(PermissionError):
                    path.unlink()


def _size(entry: Path) -> int:
    total = 0
    for parent, _, names in os.walk(entry):
        for name in names:
            with suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_size
    return total

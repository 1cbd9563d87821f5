"""Writes a file that the user named, so that no failure costs what it held."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import CutlassError

_DRAFT, _LOCK, _DIGITS = ".tvm-cutlass-partial-", "-lock", 16


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields a path with the same suffix, whose file takes the place of `path` on success."""
    path = path.expanduser()
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        yield path
        return
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(target.parent)
        with _draft(target.parent, path.suffix) as draft:
            yield draft
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise CutlassError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Free some space, or choose another file."
        ) from error


@contextmanager
def _draft(folder: Path, suffix: str) -> Iterator[Path]:
    """A lock shows that its writer lives. It is a file apart, since a linker replaces the draft."""
    stem = _DRAFT + os.urandom(_DIGITS // 2).hex()
    draft, lock = folder / f"{stem}{suffix}", folder / f"{stem}{_LOCK}"
    with lock.open("xb") as held:
        try:
            with suppress(OSError):  # On a file system with no locks, nobody removes a draft.
                fcntl.flock(held, fcntl.LOCK_EX)
            yield draft
        finally:
            draft.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A writer that was killed could not remove its own."""
    for lock in list(folder.glob(f"{_DRAFT}{'[0-9a-f]' * _DIGITS}{_LOCK}")):
        with suppress(OSError), lock.open("r+b") as held:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in [*folder.glob(f"{lock.name.removesuffix(_LOCK)}*")]:
                path.unlink(missing_ok=True)

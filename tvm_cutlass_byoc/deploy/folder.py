"""Replaces a compiled folder in one step, so that no failure leaves it half written."""

import ctypes
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import CutlassError
from ..runtime.manifest import MANIFEST

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `folder` if the block succeeds."""
    try:
        if folder.exists() and not (folder / MANIFEST).exists() and any(folder.iterdir()):
            raise CutlassError(
                f"{folder} holds other files and no compiled model. Choose a new or empty folder."
            )
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _scratch_beside(folder) as scratch:
            draft = scratch / "draft"
            draft.mkdir()
            yield draft
            for file in draft.iterdir():
                with _descriptor(file) as descriptor:
                    os.fsync(descriptor)
            # Compiles of one folder take turns here.
            with _descriptor(folder.parent) as parent:
                fcntl.flock(parent, fcntl.LOCK_EX)
                _publish(draft, folder)
    except OSError as error:
        raise CutlassError(
            f"Cannot write {folder}: {error}. Free some space, or choose another folder."
        ) from error


def _publish(draft: Path, folder: Path) -> None:
    if not folder.exists():
        draft.rename(folder)
        return
    for other in folder.iterdir():  # What the user keeps beside the model stays.
        if not (kept := draft / other.name).exists():
            if other.is_dir() and not other.is_symlink():
                shutil.copytree(other, kept, symlinks=True)
            else:
                shutil.copy2(other, kept, follow_symlinks=False)
    if ctypes.CDLL(None).renameat2(
        _AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE
    ):
        # Network file systems cannot exchange. A kill between these leaves the old model whole.
        old = folder.rename(folder.with_name(f"{folder.name}.old-{os.urandom(4).hex()}"))
        draft.rename(folder)
        shutil.rmtree(old, ignore_errors=True)


@contextmanager
def _scratch_beside(folder: Path) -> Iterator[Path]:
    """A scratch folder, locked while it is in use. Those that killed compiles left are removed."""
    prefix = f".{folder.name}.partial-"
    for other in folder.parent.iterdir():
        if other.name.startswith(prefix) and (other / "draft").exists():
            with suppress(OSError), _descriptor(other) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as scratch,
        _descriptor(Path(scratch)) as descriptor,
    ):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield Path(scratch)


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)

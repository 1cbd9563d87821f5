"""Replaces the model in a folder in one step, and touches no other file there.

No system call renames several files at once, so the names go through one symbolic link:

    1. The new files are written to WORK/new, and the old ones are hard-linked into WORK/old.
    2. WORK/current points to old, and each name becomes a link to WORK/current/NAME.
    3. WORK/current is pointed to new. This is the one step.
    4. Each name becomes the plain file that it leads to, and WORK is removed.

Wherever a compile is killed, every name leads to the same model. The next compile does step 4.
"""

import dataclasses
import fcntl
import json
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import CutlassError
from .library import sha256_of
from .manifest import LIBRARY, MANIFEST, TOKENIZER, WEIGHTS, Manifest

_WORK = ".tvm-cutlass-"
_MODEL = (LIBRARY, WEIGHTS, MANIFEST)


@contextmanager
def replacing(folder: Path, files: Mapping[str, bytes] | None = None) -> Iterator[Path]:
    """Yields a draft, whose files replace the model in `folder` if the block succeeds.

    The draft starts with `files`, by relative path. The block adds the model, and any other file.
    """
    try:
        with ExitStack() as stack:
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, folder)
            work = folder / f"{_WORK}{os.urandom(4).hex()}"
            with _taking_turns(folder):
                _require_model_or_nothing(folder)
                (draft := work / "new").mkdir(parents=True)
                fcntl.flock(stack.enter_context(_descriptor(work)), fcntl.LOCK_EX)
                stack.callback(_finish, work)
                for name, content in (files or {}).items():
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).write_bytes(content)
                _plan(folder, draft)  # A refusal should come before the long build.
            yield draft
            with _taking_turns(folder):
                _publish(folder, work)
                _finish(work)
    except OSError as error:
        raise CutlassError(
            f"Cannot write {folder}: {error}. Free some space, or choose another folder."
        ) from error


def _require_model_or_nothing(folder: Path) -> None:
    visible = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    if visible - {"lost+found"} and _manifest_fields(folder) is None:
        raise CutlassError(
            f"{folder} holds other files and no compiled model. Choose a new or empty folder."
        )


def _manifest_fields(folder: Path) -> dict | None:
    """None unless the folder holds a compiled model, which may be damaged."""
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError):
        library = folder / LIBRARY
        is_ours = library.is_file() and b"tvm_cutlass_open_" in library.read_bytes()
        return {} if is_ours else None
    is_ours = isinstance(fields, dict) and {"format_version", "library_sha256"} <= fields.keys()
    return fields if is_ours else None


def _plan(folder: Path, draft: Path) -> tuple[set[str], set[str]]:
    """The files that an earlier compile wrote, and those in the way that it may have written.

    Any other file stays. The draft drops its copy of one, and may not hold other bytes for it.
    """

    def is_inside(name: str) -> bool:
        parent = (folder / name).parent
        return parent.is_relative_to(folder) and parent.resolve() == parent

    def holds(name: str, digest: str) -> bool:
        return (folder / name).is_file() and sha256_of(folder / name) == digest

    fields = _manifest_fields(folder)
    listed = (fields or {}).get("files")
    ours = {name for name in _MODEL if fields is not None and (folder / name).is_file()}
    if isinstance(listed, dict):
        ours |= {name for name, digest in listed.items() if is_inside(name) and holds(name, digest)}
    doubtful = set()
    for name in {*_MODEL, *_names(draft)} - ours:
        if is_inside(name) and not os.path.lexists(folder / name):
            continue
        # The first release saved a tokenizer, and did not list it.
        is_unlisted = fields is not None and listed is None and name.startswith(f"{TOKENIZER}/")
        if is_unlisted and is_inside(name) and (folder / name).is_file():
            doubtful.add(name)
        elif name not in _MODEL and holds(name, sha256_of(draft / name)):
            (draft / name).unlink()
        else:
            raise CutlassError(
                f"{folder / name} is not as a compile wrote it, and this one would replace it. "
                "Move it away, or choose another folder."
            )
    return ours, doubtful


def _publish(folder: Path, work: Path) -> None:
    new, old = work / "new", work / "old"
    ours, doubtful = _plan(folder, new)
    digests = {name: sha256_of(new / name) for name in _names(new) if name not in _MODEL}
    dataclasses.replace(Manifest.read(new), files=digests).write(new)
    _flush([*new.rglob("*"), new])
    for name in doubtful:
        if (digest := sha256_of(folder / name)) != digests[name]:
            kept = shutil.copy2(folder / name, folder / f"{name}.{digest[:8]}.old")
            warnings.warn(f"The earlier {name} may be your own. It is now {kept}.", stacklevel=1)
    replaced = ours | doubtful
    names = sorted({*replaced, *_names(new)})
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        old.mkdir()
        for name in replaced:
            (old / name).parent.mkdir(parents=True, exist_ok=True)
            (old / name).hardlink_to((folder / name).resolve())
        (work / "link").hardlink_to(new / MANIFEST)  # Step 4 needs hard links too.
        _point(work / "current", "old", work)
    except OSError:
        # This file system has no links. `load` refuses a library that its manifest does not name.
        for name in sorted(names, key=lambda name: (name == MANIFEST, name != LIBRARY)):
            if (new / name).exists():
                (new / name).replace(folder / name)
            else:
                (folder / name).unlink()
        return
    _flush([*old.rglob("*"), old, work])
    for name in names:
        if name in replaced:
            _point(folder / name, _target(work, name), work)
        else:  # This fails if another process has taken the name since.
            (folder / name).symlink_to(_target(work, name))
    _flush({(folder / name).parent for name in names})
    _point(work / "current", "new", work)
    _flush([work])


def _finish(work: Path) -> None:
    """Step 4, which also undoes the steps before 3."""
    folder, link = work.parent, work / "link"
    for name in {*_names(work / "old"), *_names(work / "new")}:
        path = folder / name
        if path.is_symlink() and str(path.readlink()) == _target(work, name):
            if path.exists():
                link.unlink(missing_ok=True)
                link.hardlink_to(path.resolve())
                link.replace(path)
            else:
                path.unlink()
        for parent in Path(name).parents[:-1]:
            _remove_if_empty(folder / parent)
    _flush([folder])
    shutil.rmtree(work, ignore_errors=True)


def _names(root: Path) -> list[str]:
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


def _target(work: Path, name: str) -> str:
    return "../" * name.count("/") + f"{work.name}/current/{name}"


def _point(path: Path, target: str, work: Path) -> None:
    (work / "link").unlink(missing_ok=True)
    (work / "link").symlink_to(target)
    (work / "link").replace(path)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _flush(paths: Iterable[Path]) -> None:
    for path in paths:
        with _descriptor(path) as descriptor:
            os.fsync(descriptor)


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """Locks out other compiles, and ends what killed ones left. A live one holds its own lock."""
    with _descriptor(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        for work in list(folder.glob(f"{_WORK}{'[0-9a-f]' * 8}")):
            with suppress(BlockingIOError, FileNotFoundError), _descriptor(work) as other:
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _finish(work)
        yield


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)

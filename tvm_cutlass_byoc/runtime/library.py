"""Opens a compiled library."""

import hashlib
import tempfile
import threading
from pathlib import Path

import tvm
import tvm_ffi

_opened: dict[str, tvm.runtime.Module] = {}
_lock = threading.Lock()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def open_library(path: Path) -> tvm.runtime.Module:
    """The library that is at `path` now. Each distinct one is loaded once and stays loaded."""
    digest = sha256_of(path)
    with _lock:
        if digest not in _opened:
            # dlopen answers a path that it has seen with the old library, even after a rebuild.
            with tempfile.TemporaryDirectory() as scratch:
                alias = Path(scratch) / f"{digest}.so"
                alias.symlink_to(path.absolute())
                _opened[digest] = tvm_ffi.load_module(alias)
        return _opened[digest]

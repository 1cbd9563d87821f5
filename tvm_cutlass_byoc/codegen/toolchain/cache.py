"""The cache of compiled files.

An entry is a folder named by the hash of all that went into it. Its product is named by the hash
of its own bytes and lands by rename, so a torn or corrupt file is never taken for a good one.
"""

import errno
import hashlib
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ...errors import CutlassError
from . import eviction

LAYOUT = "v1"
DEFAULT_GIB = 5
# A tool that runs out of space may leave a short file and still report success.
MIN_FREE_BYTES = 4 << 20
_REFERENCE = "held-by"


def cache_dir() -> Path:
    """The root of the cache: $TVM_CUTLASS_CACHE, else tvm_cutlass_byoc in the user's cache."""
    if override := os.environ.get("TVM_CUTLASS_CACHE"):
        return Path(override).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tvm_cutlass_byoc"


def size_limit() -> int:
    """The bytes that the entries may take: $TVM_CUTLASS_CACHE_GIB, else DEFAULT_GIB."""
    name = "TVM_CUTLASS_CACHE_GIB"
    return gibibytes(os.environ.get(name) or DEFAULT_GIB, name)


def gibibytes(given: str | int, name: str) -> int:
    """The bytes of the setting `name`."""
    with suppress(ValueError):
        if 0 <= (limit := float(given) * 2**30) < math.inf:
            return int(limit)
    raise CutlassError(f"{name} is {given!r}. Set it to a number, such as 20.")


def sizes() -> dict[Path, int]:
    """The bytes of each entry."""
    return {
        path: size for path, size in eviction.sizes(cache_dir() / LAYOUT).items() if path.is_dir()
    }


def prune(limit: int) -> None:
    """Removes entries that no running compile has used, until the rest take `limit` bytes."""
    with using():
        eviction.trim(cache_dir() / LAYOUT, limit)


@contextmanager
def using(*entries: Path) -> Iterator[None]:
    """A block, or as a decorator a function, that reads or stores entries.

    No process evicts `entries`, or any that the block looks up or makes, before it ends. The least
    recently used of the others then go, until the cache is within its size.
    """
    with eviction.lease(cache_dir() / LAYOUT, size_limit()):
        for entry in entries:
            eviction.mark_used(entry)
        yield


def entry_for(ingredients: Sequence[str]) -> Path:
    """The folder for the product of these ingredients. It need not exist."""
    key = hashlib.sha256("\0".join(ingredients).encode()).hexdigest()[:32]
    return cache_dir() / LAYOUT / key


def lookup(entry: Path) -> Path | None:
    """The entry's product, if it is there and whole."""
    eviction.mark_used(entry)
    # Another process may be replacing a corrupt file. `fetch` names any other fault of the folder.
    with suppress(OSError):
        for product in entry.glob("product-*"):
            if product.stem == _product_stem(product):
                return product
    return None


def fetch(entry: Path, build: Callable[[Path], Path]) -> Path:
    """The entry's product. If it is missing, `build` makes it in the scratch folder it is given."""
    if product := lookup(entry):
        return product
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(entry / "lock"):
            return lookup(entry) or _build(entry, build)
    except OSError as error:
        raise CutlassError(
            f"Cannot write to the kernel cache {cache_dir()}: {error.strerror}. "
            "Make it writable with room to spare, or set TVM_CUTLASS_CACHE to another folder."
        ) from error


def refer(entry: Path, holder: Path) -> None:
    """Record that the product of `holder` includes that of `entry`."""
    with suppress(OSError):  # Without the record, the product is only made again.
        entry.mkdir(exist_ok=True)
        (entry / _REFERENCE).write_text(holder.name)


def follow(entry: Path) -> Path:
    """The entry that `entry` refers to, or itself. A torn reference leads to no product."""
    eviction.mark_used(entry)
    with suppress(OSError, ValueError):
        return entry.with_name((entry / _REFERENCE).read_text())
    return entry


def require_space(folder: Path) -> None:
    """Raise the system's own error if the disk that holds `folder` is full."""
    if shutil.disk_usage(folder).free < MIN_FREE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _build(entry: Path, build: Callable[[Path], Path]) -> Path:
    for corrupt in entry.glob("product-*"):
        corrupt.unlink()
    for abandoned in entry.glob("scratch-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # The compiler that a killed process started may still be writing, so the name is not reused.
    scratch = entry / f"scratch-{os.urandom(4).hex()}"
    scratch.mkdir()
    try:
        try:
            built = build(scratch)
        finally:
            require_space(scratch)
        return built.replace(entry / (_product_stem(built) + built.suffix))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _product_stem(path: Path) -> str:
    return "product-" + hashlib.sha256(path.read_bytes()).hexdigest()[:32]

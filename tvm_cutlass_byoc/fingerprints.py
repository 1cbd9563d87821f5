"""Digests of all that goes into a build, so that none is made twice."""

import functools
import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .codegen.toolchain.locate import PACKAGE_ROOT
from .errors import CutlassError
from .runtime.library import check_library, sha256_of
from .runtime.manifest import LIBRARY, WEIGHTS, Manifest
from .runtime.weights import holds_weights


def fingerprint(*facts: Any) -> str:
    """A digest of this package's code, and of the `repr` of each fact."""
    return hashlib.sha256(repr((_package_digest(), facts)).encode()).hexdigest()[:32]


def is_whole(folder: Path) -> bool:
    """Whether `folder` holds a model for this CPU, whose files are as its compile wrote them."""
    with suppress(CutlassError, OSError):
        manifest = Manifest.read(folder)
        check_library(folder / LIBRARY, manifest.library_sha256)
        return all(sha256_of(folder / name) == digest for name, digest in manifest.files.items())
    return False


def is_built(folder: Path, expected: str, weights: Mapping[str, np.ndarray]) -> bool:
    """Whether `folder` holds that build, with these weights."""
    with suppress(CutlassError):
        is_same = Manifest.read(folder).fingerprint == expected
        return is_same and is_whole(folder) and holds_weights(folder / WEIGHTS, weights)
    return False


@functools.cache
def _package_digest() -> str:
    files = (p for p in PACKAGE_ROOT.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(files)))).hexdigest()

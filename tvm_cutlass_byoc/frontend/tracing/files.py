"""Open the files that a user names."""

import gzip
import io
import os
import re
import zlib
from pathlib import Path
from typing import TypeAlias

from ...errors import CutlassError
from . import limits

PathLike: TypeAlias = str | os.PathLike[str]

ONNX_START = b"\x08"  # The tag of its first field, ir_version.
LFS_START = b"version https://git-lfs"

# What users hand over by mistake, by how it starts.
_FOREIGN = {
    LFS_START: "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or an .npz file",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded because it can run code",
    rb"\x7fELF": "a compiled library",
    rb"\xb7\x9c\x04\x05\x4f\x8d\xe5\xf7": "a Relay parameter file",
    rb'(?s).{4}\0{4}\{"': "a safetensors file, which holds weights but no graph",
    rb"\x1f\x8b": "gzipped",
    rb"\s*<": "a web page or XML, perhaps from a failed download",
    rb"\s*\{": "JSON",
    ONNX_START: "an ONNX model",
}


def read(path: PathLike, limit: int) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise CutlassError(f"Pass the path of a file, not a {type(path).__name__} object.")
    file = Path(path).expanduser()
    try:
        if not file.is_file():
            problem = "is not a file" if file.exists() else "does not exist"
            raise CutlassError(f"{file} {problem}. Check the path.")
        limits.check(f"The size of {file} in bytes", file.stat().st_size, limit)
        return file.read_bytes()
    except OSError as error:
        raise CutlassError(f"Cannot read {file}: {error.strerror}. Check the path.") from error


def read_unzipped(path: PathLike, limit: int) -> bytes:
    data = read(path, limit)
    if not data.startswith(b"\x1f\x8b"):
        return data
    limit = min(limit, max(len(data) * limits.GZIP_EXPANSION, limits.GZIP_ANY_EXPANSION_BYTES))
    unzipped = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as stream:
            while unzipped.write(stream.read(2**24)):
                limits.check(f"The unzipped size of {path} in bytes", unzipped.tell(), limit)
    except (OSError, EOFError, zlib.error) as error:
        raise CutlassError(f"{path} is a truncated or damaged gzip file. Copy it again.") from error
    return unzipped.getvalue()


def describe(data: bytes) -> str:
    """What a file that did not parse seems to be."""
    if not data:
        return "empty"
    kinds = (kind for start, kind in _FOREIGN.items() if re.match(start, data))
    return next(kinds, "truncated, damaged or in another format")

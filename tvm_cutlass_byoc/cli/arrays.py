"""The .npz and .npy files that hold a model's inputs and outputs."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import CutlassError
from ..files import replacing_file


def write(arrays: Mapping[str, Any], path: Path) -> None:
    """As `numpy.savez`, which would take an array named `file` for its own argument."""
    import numpy as np

    path = path if path.suffix == ".npz" else path.with_name(f"{path.name}.npz")
    with replacing_file(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def write_rows(chunks: Iterable[Any], path: Path) -> tuple[int, int]:
    """One .npy file of float32 from one or more matrices, as they come. Returns its shape."""
    from numpy.lib import format as npy

    count = 0
    with replacing_file(path) as draft, draft.open("wb") as file:
        for chunk in chunks:
            count += len(chunk)
            # NumPy pads a header so that its first axis can grow in place.
            file.seek(0)
            shape = count, chunk.shape[1]
            npy.write_array_header_1_0(
                file, {**npy.header_data_from_array_1_0(chunk), "shape": shape}
            )
            file.seek(0, os.SEEK_END)
            file.write(chunk.data)
    return shape


def read(path: Path) -> dict[str, Any]:
    import numpy as np

    try:
        with np.load(path.expanduser()) as arrays:
            return dict(arrays)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise CutlassError(
            f"Cannot read {path} as an .npz file of numbers: {error}. "
            "Write it with numpy.savez(path, input_ids=..., ...)."
        ) from error

"""A Relax module from the file that `tvm.ir.save_json` wrote."""

from pathlib import Path

import numpy as np
import tvm

from ...errors import CutlassError
from ...runtime.weights import read_weights
from ..relay.arrays import read_params
from ..tracing import files, limits

_KEY = b'"root_index"'  # No TVM that had Relay wrote it.


def is_relax(path: Path) -> bool:
    return path.is_file() and _KEY in files.read_unzipped(path, limits.RELAY_JSON_BYTES)


def read_module_file(path: Path) -> tvm.IRModule:
    try:
        return tvm.ir.load_json(
            files.read_unzipped(path, limits.RELAY_JSON_BYTES).decode("utf-8-sig")
        )
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[:1]
        raise CutlassError(
            f"TVM cannot read {path}: {''.join(cause)[:200]}. Save it again with this TVM."
        ) from error


def read_params_file(path: Path) -> dict[str, np.ndarray]:
    """From safetensors, or from what `tvm.runtime.save_param_dict` gives."""
    return read_weights(path.expanduser()) if path.suffix == ".safetensors" else read_params(path)

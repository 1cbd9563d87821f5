"""TVM's binary formats for one array and for a dictionary of parameters."""

import math
import struct

import numpy as np

from ...errors import CutlassError
from ..tracing import files, limits

_ARRAY_MAGIC = 0xDD5E40F096B4A13F
_PARAMS_MAGIC = struct.pack("<Q", 0xF7E58D4F05049CB7)
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}  # DLPack's type codes.


def read_array(data: bytes) -> np.ndarray:
    return _Stream(data).array()


def read_params(path: files.PathLike) -> dict[str, np.ndarray]:
    data = files.read_unzipped(path, limits.WEIGHT_BYTES)
    remedy = "Pass the bytes of relay.save_param_dict(params), written to a file in binary mode."
    if not data.startswith(_PARAMS_MAGIC):
        raise CutlassError(
            f"{path} is not a Relay parameter file: it is {files.describe(data)}. {remedy}"
        )
    stream = _Stream(data)
    try:
        _, _, count = stream.unpack("<3Q")
        if count > limits.NODES:
            raise ValueError(f"it claims {count} arrays")
        names = [str(stream.take(*stream.unpack("<Q")), "utf-8") for _ in range(count)]
        if stream.unpack("<Q") != (count,):
            raise ValueError("it holds more or fewer arrays than names")
        return {name: stream.array() for name in names}
    except (ValueError, TypeError) as error:
        raise CutlassError(f"{path} is truncated or damaged: {error}. {remedy}") from error


class _Stream:
    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise ValueError("the data ends too early")
        head, self.rest = self.rest[:size], self.rest[size:]
        return head

    def unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def array(self) -> np.ndarray:
        magic, rank, code, bits, lanes = self.unpack("<Q16xIBBH")  # Skips the device.
        if magic != _ARRAY_MAGIC or rank > limits.RANK:
            raise ValueError("an array has no valid header")
        if code not in _KINDS or lanes != 1:
            raise ValueError(f"an array has the unsupported type code {code}")
        dtype = np.dtype("bool" if bits == 1 else f"{_KINDS[code]}{bits}")
        *shape, size = self.unpack(f"<{rank + 1}Q")
        if size != math.prod(shape) * dtype.itemsize:
            raise ValueError("the size of an array does not suit its shape")
        return np.frombuffer(self.take(size), dtype).reshape(shape).copy()  # The copy is aligned.

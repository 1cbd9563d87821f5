"""tvm_cutlass.h through ctypes, for the tests and the benchmark of the C API."""

import ctypes
import enum
import os
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint8, c_void_p

import numpy as np

Status = enum.IntEnum(
    "Status",
    "OK BAD_ARGUMENT BAD_SHAPE BAD_VALUE OVERFLOW BAD_FOLDER NO_GPU OUT_OF_MEMORY FAILED",
    start=0,
)
HOST, GPU = 1, 2
_DTYPE = [("code", c_uint8), ("bits", c_uint8), ("lanes", ctypes.c_uint16)]
_SIZES = POINTER(c_int64)


class Tensor(ctypes.Structure):
    _fields_ = (
        *[("data", c_void_p), ("device", c_int), ("index", c_int32), ("ndim", c_int32), *_DTYPE],
        *[("shape", _SIZES), ("strides", _SIZES), ("byte_offset", ctypes.c_uint64)],
    )


class Spec(ctypes.Structure):
    _fields_ = (
        *[("name", c_char_p), *_DTYPE, ("ndim", c_int32)],
        *[("min_shape", _SIZES), ("max_shape", _SIZES), ("dimensions", POINTER(c_char_p))],
    )


def sizes(*values):
    return (c_int64 * len(values))(*values)


def described(array):
    """A dense tensor: NumPy's, which is on the host, or any other, which is on the GPU."""
    is_host, name = isinstance(array, np.ndarray), str(array.dtype).removeprefix("torch.")
    data, dtype = array.ctypes.data if is_host else array.data_ptr(), np.dtype(name)
    kind = "iuf".index(dtype.kind), 8 * dtype.itemsize, 1
    return Tensor(data, HOST if is_host else GPU, 0, len(array.shape), *kind, sizes(*array.shape))


def tensors(*arrays):
    return (Tensor * len(arrays))(*map(described, arrays))


class Api:
    """Each function is an attribute, without its prefix."""

    def __init__(self, bundle):
        library = ctypes.CDLL(str(bundle / "lib/libtvm_cutlass.so"))
        model, several = c_void_p, [POINTER(Tensor), c_size_t]
        signatures = {
            "open": (Status, c_char_p, c_int, POINTER(model)),
            "close": (None, model),
            "input_count": (c_size_t, model),
            "output_count": (c_size_t, model),
            "input": (POINTER(Spec), model, c_size_t),
            "output": (POINTER(Spec), model, c_size_t),
            "output_shape": (Status, model, *several, c_size_t, _SIZES),
            "run": (c_int, model, *several, *several, c_void_p),
            "synchronize": (Status, model),
            "last_error": (c_char_p,),
        }
        for name, (result, *parameters) in signatures.items():
            setattr(self, name, function := getattr(library, f"tvm_cutlass_{name}"))
            function.restype, function.argtypes = result, parameters

    def opened(self, folder):
        model = c_void_p()
        assert not self.open(os.fsencode(folder), 0, model), self.last_error()
        return model

    def empty_outputs(self, model, inputs):
        """NumPy arrays for the outputs of these described inputs."""
        arrays = []
        for index in range(self.output_count(model)):
            spec = self.output(model, index).contents
            shape = sizes(*[0] * spec.ndim)
            assert not self.output_shape(model, inputs, len(inputs), index, shape)
            arrays.append(np.zeros(list(shape), f"{'iuf'[spec.code]}{spec.bits // 8}"))
        return arrays

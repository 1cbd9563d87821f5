"""The element types that kernels read and write, by their TVM names."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Dtype:
    numpy: np.dtype
    cuda: str
    is_float: bool

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize


DTYPES = {
    "float64": Dtype(np.dtype(np.float64), "double", True),
    "float32": Dtype(np.dtype(np.float32), "float", True),
    "float16": Dtype(np.dtype(np.float16), "half_t", True),
    "bfloat16": Dtype(np.dtype(ml_dtypes.bfloat16), "bfloat16_t", True),
    "float8_e4m3fn": Dtype(np.dtype(ml_dtypes.float8_e4m3fn), "float_e4m3_t", True),
    "float8_e5m2": Dtype(np.dtype(ml_dtypes.float8_e5m2), "float_e5m2_t", True),
    "int64": Dtype(np.dtype(np.int64), "int64_t", False),
    "int32": Dtype(np.dtype(np.int32), "int32_t", False),
    "int8": Dtype(np.dtype(np.int8), "int8_t", False),
    "uint8": Dtype(np.dtype(np.uint8), "uint8_t", False),
    "bool": Dtype(np.dtype(np.bool_), "bool", False),
}
HALVES = ("float16", "bfloat16")
BYTES = ("int8", "uint8")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")

_HOLDS_EXACTLY = {
    "float16": FLOAT8,
    "bfloat16": FLOAT8,
    "float32": (*FLOAT8, *HALVES),
    "int32": BYTES,
}


def is_exact_cast(source: str, target: str) -> bool:
    """Whether the cast is one that tensor cores do for free on their way to the sum."""
    return source in _HOLDS_EXACTLY.get(target, ())


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """The values as a kernel stores them: fp8 saturates."""
    if dtype in FLOAT8:
        largest = float(ml_dtypes.finfo(DTYPES[dtype].numpy).max)
        values = np.clip(values, -largest, largest)
    return np.asarray(values).astype(DTYPES[dtype].numpy)


def widened(values: np.ndarray, dtype: str) -> np.ndarray:
    """The values in the type that a tree computes in. A broadcast stays one."""
    values = np.asarray(values)
    wide = np.float32 if DTYPES[dtype].is_float and dtype != "float64" else DTYPES[dtype].numpy
    stored = values[tuple(slice(None if stride else 1) for stride in values.strides)]
    return np.broadcast_to(np.asarray(stored, wide), values.shape)


def as_factor(values: np.ndarray) -> np.ndarray:
    """An operand of a product, in the fastest type of BLAS that is much finer than its own."""
    is_coarse = values.dtype.name in (*HALVES, *FLOAT8)
    return values.astype(np.float32 if is_coarse else np.float64)


def shared_array(tensor: Any, dtype: str) -> np.ndarray:
    """The memory of one of TVM's tensors. NumPy's DLPack import knows neither bf16 nor fp8."""
    size = math.prod(tensor.shape) * DTYPES[dtype].bytes
    memory: Any = (ctypes.c_char * size).from_address(tensor.data_ptr()) if size else bytearray()
    return np.frombuffer(memory, DTYPES[dtype].numpy)

"""Serves a program's calls by their NumPy references, to check them without a GPU."""

import ctypes
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from ..program import Program
from ..workloads import Workload
from ..workloads.dtypes import DTYPES
from .calls import with_external_calls


def serve_with_numpy(program: Program) -> tvm.IRModule:
    """The module for `tvm.compile(mod, "llvm")`."""
    mod, workloads = with_external_calls(program)
    register(workloads)
    return mod


def register(workloads: Mapping[str, Workload]) -> None:
    for symbol, workload in workloads.items():
        tvm_ffi.register_global_func(symbol, functools.partial(_serve, workload), override=True)


def _serve(workload: Workload, *arguments: Any) -> None:
    buffers = workload.signature.buffers
    pairs = list(zip(arguments, buffers, strict=True))
    shapes = [tuple(given.shape if buffer.dtype else given) for given, buffer in pairs]
    arrays = [
        shared_array(given, buffer.dtype) if buffer.dtype else np.empty(0)
        for given, buffer in pairs
    ]
    workload.reference(arrays, workload.signature.bind(shapes))


def shared_array(tensor: tvm_ffi.Tensor, dtype: str) -> np.ndarray:
    """The tensor's own memory. NumPy's DLPack import knows neither bf16 nor fp8."""
    size = math.prod(tensor.shape) * DTYPES[dtype].bytes
    memory: Any = (ctypes.c_char * size).from_address(tensor.data_ptr()) if size else bytearray()
    return np.frombuffer(memory, DTYPES[dtype].numpy)

"""Serves a program's calls by their NumPy references, to check them without a GPU."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from ..passes import Program
from ..workloads import Attention, Size, View, Workload
from ..workloads.base import mapped
from ..workloads.dtypes import shared_array
from ..workloads.sizes import ZERO
from ..workloads.views import OUTER, ROW
from .calls import with_external_calls

_MANY_FLOPS = 1 << 28


def serve_with_numpy(program: Program) -> tvm.IRModule:
    """The module for `tvm.compile(mod, "llvm")`."""
    mod, workloads = with_external_calls(program)
    register(workloads)
    return mod


def register(workloads: Mapping[str, Workload]) -> None:
    for symbol, workload in workloads.items():
        tvm_ffi.register_global_func(symbol, functools.partial(serve, workload), override=True)


def serve(workload: Workload, *arguments: Any) -> None:
    buffers = workload.signature.buffers
    pairs = list(zip(arguments, buffers, strict=True))
    shapes = [tuple(given.shape if buffer.dtype else given) for given, buffer in pairs]
    arrays = [
        shared_array(given, buffer.dtype) if buffer.dtype else np.empty(0)
        for given, buffer in pairs
    ]
    values = workload.signature.bind(shapes)
    for part in workload.placed_parts or [workload]:
        _compute_distinct_rows(part.at(values), arrays)


def _compute_distinct_rows(workload: Workload, arrays: Sequence[np.ndarray]) -> None:
    """A sample fills a static batch with copies of a sequence or two, which are computed once."""
    (varying, shared), axis = workload.by_token(), OUTER if isinstance(workload, Attention) else ROW
    count = workload.outputs[0].shape[axis]
    period = count.coefficient
    # An operand that all rows share may have as many of its own, as a GEMM's B does.
    others = {view for view in shared if axis == ROW and view.strides[ROW] != ZERO}
    cut = [view for view in workload.operands if view.shape[axis] == count and view not in others]
    is_large = varying and others.isdisjoint(varying) and workload.flops >= _MANY_FLOPS
    packing = workload.signature.packing
    if is_large and (packing is None or axis == ROW):
        # Rows past the packed tokens hold anything, and nothing reads their results.
        live = period if packing is None else max(int(arrays[packing][0]), 1)
        read = (v.of(arrays, ()).swapaxes(0, axis) for v in cut if v not in workload.written)
        period = _period([each[:live] for each in read if each.strides[0]], live)
    if period == count.coefficient:
        return workload.reference(arrays, ())
    first = {view: view.slice(axis, ZERO, Size(period)) for view in cut}
    mapped(workload, View, lambda view: first.get(view, view)).reference(arrays, ())
    for rows in (view.of(arrays, ()).swapaxes(0, axis) for view in workload.written):
        rows[:] = rows[np.arange(len(rows)) % period]


def _period(tensors: Sequence[np.ndarray], length: int) -> int:
    """The fewest leading rows whose bits the rest of each tensor repeats."""
    bits = [each.view(f"u{each.itemsize}") for each in tensors]
    periods = (n for n in range(1, length // 2 + 1) if length % n == 0)
    likely = (n for n in periods if all((x[n] == x[0]).all() for x in bits))
    return next((n for n in likely if all((x[n:] == x[:-n]).all() for x in bits)), length)

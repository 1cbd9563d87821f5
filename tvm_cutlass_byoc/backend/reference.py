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
    if is_large and workload.signature.packing is None:
        read = [
            view.of(arrays, ()).swapaxes(0, axis) for view in cut if view not in workload.written
        ]
        read = [each.view(f"u{each.itemsize}") for each in read if each.strides[0]]
        periods = (n for n in range(1, period // 2 + 1) if period % n == 0)
        likely = (n for n in periods if all((x[n] == x[0]).all() for x in read))
        period = next((n for n in likely if all((x[n:] == x[:-n]).all() for x in read)), period)
    if period == count.coefficient:
        return workload.reference(arrays, ())
    first = {view: view.slice(axis, ZERO, Size(period)) for view in cut}
    mapped(workload, View, lambda view: first.get(view, view)).reference(arrays, ())
    for rows in (view.of(arrays, ()).swapaxes(0, axis) for view in workload.written):
        rows[period:] = np.concatenate([rows[:period]] * (len(rows) // period - 1))

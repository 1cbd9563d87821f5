"""Launches any config of a static workload on the GPU, and holds it to the workload's reference."""

import ctypes
import math

import numpy as np
import torch

from tvm_cutlass_byoc.codegen.units import unit_for
from tvm_cutlass_byoc.profiler.libraries import Libraries
from tvm_cutlass_byoc.workloads.dtypes import DTYPES

# Relative errors in the L2 norm, by an output's type: about two roundings.
LIMITS = {"bfloat16": 5e-3, "float16": 6e-4, "float32": 2e-5, "int32": 0}


class Operand(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_int64 * 4),
        ("stride", ctypes.c_int64 * 4),
        ("is_early", ctypes.c_bool),
    )


class Call(ctypes.Structure):
    """As in kernels/common/call.h."""

    _fields_ = (
        ("operands", ctypes.POINTER(Operand)),
        ("scalar", ctypes.c_double),
        ("runtime_setting", ctypes.c_int64),
        ("workspace", ctypes.c_void_p),
        ("workspace_bytes", ctypes.c_int64),
        ("packing", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
    )


def random_buffers(workload, seed=0):
    random = np.random.default_rng(seed)
    buffers = workload.signature.buffers
    counts = (math.prod(size.coefficient for size in buffer.shape) for buffer in buffers)
    return [
        random.standard_normal(count).astype(DTYPES[buffer.dtype].numpy)
        for buffer, count in zip(buffers, counts, strict=True)
    ]


def compiled(workload, configs, options):
    """Each config's launch function."""
    libraries, units = Libraries(options), {c: unit_for(workload, c, options) for c in configs}
    libraries.add(units.values())
    return {c: ctypes.CDLL(str(libraries[unit]))[unit.function] for c, unit in units.items()}


def wrong_configs(workload, configs, options, arrays):
    """The error of each config that is over the limit."""
    expected = [array.copy() for array in arrays]
    workload.reference(expected, ())
    wrong = {}
    for config, launch in compiled(workload, configs, options).items():
        for number, found in results(workload, config, launch, arrays).items():
            exact = expected[number].astype(float)
            error = np.linalg.norm(found.astype(float) - exact) / np.linalg.norm(exact)
            if not error <= LIMITS[str(found.dtype)]:
                wrong[str(config)] = error
    return wrong


def results(workload, config, launch, arrays):
    """Each buffer that a launch writes, by its number. They start as NaN."""
    tensors = [torch.from_numpy(array.view(np.uint8)).cuda() for array in arrays]
    written = {view.buffer: DTYPES[view.dtype].numpy for view in workload.written}
    for number in written:
        tensors[number].fill_(0xFF)
    status = launch(ctypes.byref(_call(workload, config, tensors)))
    assert status == 0, f"{config} gave CUDA's error {status}"
    return {number: tensors[number].cpu().numpy().view(dtype) for number, dtype in written.items()}


def chained(gemm, configs, options, x, weight):
    """`x` after a square dense layer for each config. They are queued at once, as a graph."""
    launches, result = compiled(gemm, set(configs), options), gemm.outputs[0].buffer
    tensors = [torch.from_numpy(array.view(np.uint8)).cuda() for array in random_buffers(gemm)]
    for view, array in ((gemm.a, x), (gemm.b, weight)):
        tensors[view.buffer] = torch.from_numpy(array).cuda()
    tensors[result] = torch.empty_like(tensors[gemm.a.buffer])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        for config in configs:
            call = _call(gemm, config, tensors)
            call.stream, call.operands[1].is_early = torch.cuda.current_stream().cuda_stream, True
            assert launches[config](ctypes.byref(call)) == 0
            tensors[gemm.a.buffer], tensors[result] = tensors[result], tensors[gemm.a.buffer]
    graph.replay()
    return tensors[gemm.a.buffer].cpu().numpy()


def _call(workload, config, tensors):
    operands = [
        Operand(
            tensors[view.buffer].data_ptr() + view.offset.coefficient * DTYPES[view.dtype].bytes,
            tuple(size.coefficient for size in view.shape),
            tuple(stride.coefficient for stride in view.strides),
        )
        for view in workload.operands
    ]
    workspace = tensors[-1].data_ptr(), workload.signature.workspace_bytes
    table = workload.signature.packing
    return Call(
        (Operand * len(operands))(*operands),
        workload.scalar,
        config.runtime_setting,
        *workspace,
        None if table is None else tensors[table].data_ptr(),
    )

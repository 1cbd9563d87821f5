"""What a call of the C API adds to the bare CUDA graph of a compiled text model.

Each is a call and a wait for the stream, on the GPU's buffers. A loop in C times the first two.
"""

import argparse
import ctypes
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from tvm_cutlass_byoc import load
from tvm_cutlass_byoc.backend.manifest.samples import random_inputs
from tvm_cutlass_byoc.cli.bench.engines import tvm_in_graph
from tvm_cutlass_byoc.codegen.toolchain.nvcc import run_host_tool
from tvm_cutlass_byoc.exporting import export_bundle
from tvm_cutlass_byoc.runtime.weights import read_weights
from zoo.c_api import Api, tensors

SHAPES, ROUNDS, CALLS = ((1, 16), (8, 128)), 20, 50
DRIVER = ctypes.CDLL("libcuda.so.1") if torch.cuda.is_available() else None
# A function with fewer than six parameters ignores the other registers.
TIMER = """
#include <time.h>
typedef int Function(void*, void*, void*, void*, void*, void*);
double seconds(Function* call, void** x, int (*wait)(void*), void* stream) {
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  if (call(x[0], x[1], x[2], x[3], x[4], x[5]) || wait(stream)) return -1;
  clock_gettime(CLOCK_MONOTONIC, &end);
  return end.tv_sec - start.tv_sec + 1e-9 * (end.tv_nsec - start.tv_nsec);
}
"""


def current_stream():
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


def build_timer(scratch):
    (scratch / "timer.c").write_text(TIMER)
    run_host_tool("gcc", "-O2", "-shared", "-fPIC", scratch / "timer.c", "-o", scratch / "timer.so")
    seconds = ctypes.CDLL(str(scratch / "timer.so")).seconds
    seconds.restype = ctypes.c_double

    def in_c(function, *arguments, keeps):
        words = (ctypes.c_void_p * 6)(*(ctypes.cast(x, ctypes.c_void_p) for x in arguments))
        return lambda _=keeps: seconds(
            function, words, DRIVER.cuStreamSynchronize, current_stream()
        )

    return in_c


def in_python(call):
    stream, start = current_stream(), time.perf_counter()
    call()
    DRIVER.cuStreamSynchronize(stream)
    return time.perf_counter() - start


def engines(api, in_c, folder, batch, seq):
    model, opened = load(folder), api.opened(folder)
    arrays = random_inputs(model.manifest, {"batch": batch, "seq": seq})
    inputs = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
    stored = read_weights(folder / "weights.safetensors")
    weights = (np.array(stored[spec.name]) for spec in model.manifest.weights)
    bare, expected = tvm_in_graph(folder / "model.so", weights, inputs), model(**inputs)
    # PyTorch's own replay would add microseconds to the bare graph's time.
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as replay:
        bare()
    graph = ctypes.c_void_p(replay.call_args[0][0].raw_cuda_graph_exec())
    outputs = list(map(torch.zeros_like, expected))
    stream = current_stream()
    given, made = tensors(*inputs.values()), tensors(*outputs)
    arguments = opened, given, len(given), made, len(made), stream
    assert not api.run(*arguments), api.last_error()
    assert all(map(torch.equal, outputs, expected))
    return {
        "the bare graph": in_c(DRIVER.cuGraphLaunch, graph, stream, keeps=bare),
        "C": in_c(api.run, *arguments, keeps=(arguments, outputs)),
        "Python": lambda: in_python(lambda: model(**inputs)),
    }


def microseconds(runs):
    times = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            times[name] += [run() for _ in range(CALLS)]
    assert min(map(min, times.values())) > 0, "A call failed."
    return {name: 1e6 * statistics.median(each) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as bundle, torch.cuda.stream(torch.cuda.Stream()):
        export_bundle(folder, Path(bundle))
        api, in_c = Api(Path(bundle)), build_timer(Path(bundle))
        for shape in SHAPES:
            times = microseconds(engines(api, in_c, folder, *shape))
            print(shape, ", ".join(f"{name} {us:.1f} us" for name, us in times.items()))


if __name__ == "__main__":
    main()

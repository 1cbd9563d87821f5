"""What a call of the C API adds to the bare CUDA graph of a compiled text model.

Both are a call and a wait for the stream, on the GPU's buffers, from this process through ctypes.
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
from tvm_cutlass_byoc.exporting import export_bundle
from tvm_cutlass_byoc.runtime.weights import read_weights
from zoo.c_api import Api, tensors

SHAPES, ROUNDS, CALLS = ((1, 16), (8, 128)), 20, 50
DRIVER = "libcuda.so.1"


def current_stream():
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


def engines(api, folder, batch, seq):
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
    launch, stream = ctypes.CDLL(DRIVER).cuGraphLaunch, current_stream()
    given, made = tensors(*inputs.values()), tensors(*outputs)
    arguments = opened, given, len(given), made, len(made), stream
    assert not api.run(*arguments), api.last_error()
    assert all(map(torch.equal, outputs, expected))
    return {
        "the bare graph": lambda: (launch(graph, stream), bare),
        "C": lambda: (api.run(*arguments), outputs),
        "Python": lambda: model(**inputs),
    }


def microseconds(runs):
    wait, times = ctypes.CDLL(DRIVER).cuStreamSynchronize, {name: [] for name in runs}
    stream = current_stream()
    for _ in range(ROUNDS):
        for name, run in runs.items():
            for _ in range(CALLS):
                start = time.perf_counter()
                run()
                wait(stream)
                times[name].append(time.perf_counter() - start)
    return {name: 1e6 * statistics.median(each) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as bundle, torch.cuda.stream(torch.cuda.Stream()):
        export_bundle(folder, Path(bundle))
        api = Api(Path(bundle))
        for shape in SHAPES:
            times = microseconds(engines(api, folder, *shape))
            print(shape, ", ".join(f"{name} {us:.1f} us" for name, us in times.items()))


if __name__ == "__main__":
    main()

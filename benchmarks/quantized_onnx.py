"""BERT as onnxruntime's QDQ in int8, against the same ONNX file before it was quantized, in fp16.

    python -m benchmarks.quantized_onnx [--size large] [--shape 8x128] [--profile]

The inputs and weights of every encoder layer's dense layers are quantized.
"""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.builds import build_folder
from benchmarks.models import extents, profile
from benchmarks.random_bert import SIZES, random_bert, request
from benchmarks.reports import MIB, add_common_arguments, row, run_jobs
from tvm_cutlass_byoc import load
from tvm_cutlass_byoc.cli.bench import engines
from tvm_cutlass_byoc.cli.bench.measure import relative_errors, time_interleaved
from tvm_cutlass_byoc.frontend import from_onnx
from zoo import saved_models

KINDS = ("fp16", "int8")
CHECKED_ROWS = 2  # onnxruntime runs these on the CPU.
MOST_ERROR, SPEED_BAR = 1.1, 1.2


def build(settings, kind):
    shape = extents(settings.shape)
    inputs = {name: x[:CHECKED_ROWS] for name, x in request(*shape).items()}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        saved_models.export(random_bert(settings.size), inputs, path, "torchscript")
        if kind == "int8":
            saved_models.quantize_dense_layers(path, request(CHECKED_ROWS, shape[1]))
        theirs = saved_models.onnxruntime_outputs(path, inputs)[0]
        mod, params = from_onnx(path, dict.fromkeys(inputs, shape), "float16")
    build_folder(settings, settings.work / kind, mod, params)
    torch.save(torch.from_numpy(theirs), settings.work / f"{kind}.pt")
    yield row("size of the weights", sum(x.nbytes for x in params.values()) / MIB, "MiB")


def case(settings):
    inputs = engines.on_gpu(request(*extents(settings.shape)))
    yield None
    runs = {kind: functools.partial(load(settings.work / kind), **inputs) for kind in KINDS}
    exact, theirs = (torch.load(settings.work / f"{kind}.pt") for kind in KINDS)
    ours, theirs = relative_errors([runs["int8"]()[0][:CHECKED_ROWS], theirs], [exact] * 2)
    yield row(f"error over onnxruntime's {theirs:.1e}", ours / theirs, "x", at_most=MOST_ERROR)
    times = {kind: each.median_ms for kind, each in time_interleaved(runs).items()}
    yield from (row(kind, median, "ms") for kind, median in times.items())
    yield row("speed of int8 over fp16", times["fp16"] / times["int8"], "x", at_least=SPEED_BAR)
    if settings.profile:
        yield from profile("int8", runs["int8"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=SIZES, default="base")
    parser.add_argument("--shape", default="32x384")
    parser.add_argument("--profile", action="store_true", help="time each kernel too")
    add_common_arguments(parser, "qdq")
    settings = parser.parse_args()
    builds = {f"build {kind}": ("build", kind) for kind in KINDS}
    cases = {settings.shape: ("case",)}
    return run_jobs("benchmarks.quantized_onnx", builds, cases, settings).has_missed()


if __name__ == "__main__":
    sys.exit(main())

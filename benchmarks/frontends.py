"""The latency of one BERT through HuggingFace, ONNX and Relay. They should be within 5%.

python -m benchmarks.frontends --build-only --sm 90    needs no GPU
python -m benchmarks.frontends                         builds, then times
"""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.random_bert import SIZES, random_bert, request
from tvm_cutlass_byoc import compile_model, load
from tvm_cutlass_byoc.cli.bench.engines import on_gpu
from tvm_cutlass_byoc.cli.bench.measure import relative_errors, time_interleaved
from zoo.saved_models import import_by

WAYS = ("huggingface", "onnx-torchscript", "relay-pytorch")
MAX_SPREAD = 0.05
MAX_ERROR = 5e-3


def build(way, args):
    model, inputs = random_bert(args.size, args.layers), request(args.batch, args.seq)
    with tempfile.TemporaryDirectory() as scratch:
        mod, params = import_by(way, model, inputs, Path(scratch))
        # Kernels go by rule, so that only the graphs can differ.
        return compile_model(mod, params, args.out / way, sm=args.sm, tune=False)


def compare(folders, args):
    inputs = on_gpu(request(args.batch, args.seq))
    engines = {way: functools.partial(load(folder), **inputs) for way, folder in folders.items()}
    expected = random_bert(args.size, args.layers).cuda()(**inputs).to_tuple()
    errors = {way: max(relative_errors(engine(), expected)) for way, engine in engines.items()}
    timings = time_interleaved(engines, rounds=300)

    fastest = min(timing.median_ms for timing in timings.values())
    print(f"BERT-{args.size}, {args.batch}x{args.seq}, fp16, {torch.cuda.get_device_name()}\n")
    print("| frontend | median ms | spread ms | over the fastest | error against fp32 |")
    print("|---|---|---|---|---|")
    for way, timing in timings.items():
        times = f"{timing.median_ms:.3f} | {timing.spread_ms:.3f}"
        print(f"| {way} | {times} | {timing.median_ms / fastest - 1:.1%} | {errors[way]:.1e} |")
    is_close = all(t.median_ms <= (1 + MAX_SPREAD) * fastest for t in timings.values())
    return is_close and all(error <= MAX_ERROR for error in errors.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=SIZES, default="base")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq", type=int, default=128)
    parser.add_argument("--sm", type=int, help="by default, that of this machine's GPU")
    parser.add_argument("--out", type=Path, default=Path("out/frontends"))
    parser.add_argument("--build-only", action="store_true")
    args = parser.parse_args()

    workers = min(len(WAYS), max(1, len(os.sched_getaffinity(0)) // 4))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        folders = dict(zip(WAYS, pool.map(functools.partial(build, args=args), WAYS), strict=True))
    if args.build_only:
        print(f"Compiled into {args.out}")
        return 0
    return not compare(folders, args)


if __name__ == "__main__":
    sys.exit(main())

"""One untuned dynamic build against torch.compile, at shapes that are drawn at random.

python -m benchmarks.shapes [--model bert-large] [--count 24] [--seed N]
"""

import argparse
import functools
import secrets
import sys

import numpy as np
import torch

from benchmarks.builds import build_folder
from benchmarks.models import request
from benchmarks.reports import add_common_arguments, row, run_jobs
from tvm_cutlass_byoc import load
from tvm_cutlass_byoc.cli.bench import engines
from tvm_cutlass_byoc.cli.bench.measure import relative_errors, time_interleaved
from tvm_cutlass_byoc.frontend import from_huggingface
from zoo.encoders import CHECKPOINTS, random_encoder

RANGES = (1, 64), (16, 512)
MAX_ERROR, LEAST_SPEED, MEAN_SPEED = 3.5e-3, 1.2, 1.42
SPEED = "speed over torch.compile"


def build(settings):
    mod, params = from_huggingface(random_encoder(settings.model), *RANGES)
    build_folder(settings, settings.work / settings.model, mod, params)
    yield from ()


def case(settings, shape):
    model = random_encoder(settings.model)
    inputs = request(model, shape, is_unpadded=False)
    kept = inputs["attention_mask"].bool()
    expected = engines.torch_eager(model, inputs, "float32")()[0][kept]
    peer = engines.torch_compile(model, inputs, "float16")
    del model
    torch.cuda.empty_cache()
    yield None
    ours = functools.partial(load(settings.work / settings.model), **inputs)
    yield row("error", *relative_errors([ours()[0][kept]], [expected]), at_most=MAX_ERROR)
    times = time_interleaved({"ours": ours, "peer": peer})
    yield row("ours", times["ours"].median_ms, "ms")
    yield row(SPEED, times["peer"].median_ms / times["ours"].median_ms, "x", LEAST_SPEED)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=CHECKPOINTS, default="bert-large")
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    add_common_arguments(parser, "shapes")
    settings = parser.parse_args()
    print(f"The seed is {settings.seed}.")
    random = np.random.default_rng(settings.seed)
    drawn = random.integers(*zip(*RANGES, strict=True), (settings.count, 2), endpoint=True)
    cases = {(shape := f"{batch}x{seq}"): ("case", shape) for batch, seq in drawn}
    report = run_jobs("benchmarks.shapes", {"build": ("build",)}, cases, settings)
    report.add_mean(SPEED, MEAN_SPEED)
    return report.has_missed()


if __name__ == "__main__":
    sys.exit(main())

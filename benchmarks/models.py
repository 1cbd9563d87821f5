"""Encoders with random weights against torch.compile, with freezing, in a CUDA graph.

    python -m benchmarks.models                               the rows of docs/performance.md
    python -m benchmarks.models qwen3:8x512 gemma:4x200:dynamic --profile

A row is `model:BATCHxSEQ`. With `:dynamic`, a build for all sizes is timed too. With `:unpadded`,
lengths are uniform from 16 up, and we drop the padding while the peer computes it. With `:float8`,
we quantize, and `torch._scaled_mm` is a second peer. An image or a clip has no SEQ: write 1.
"""

import argparse
import functools
import sys
import time

import numpy as np
import torch

from benchmarks.builds import build_folder
from benchmarks.reports import MIB, add_common_arguments, gpu_bytes_in_use, guarded, row, run_jobs
from benchmarks.scaled_mm import with_scaled_mm
from tvm_cutlass_byoc import load
from tvm_cutlass_byoc.cli.bench import engines, kernels
from tvm_cutlass_byoc.cli.bench.measure import relative_errors, time_interleaved
from tvm_cutlass_byoc.frontend import from_huggingface
from zoo.encoders import CHECKPOINTS, random_encoder
from zoo.models import sample_inputs

LONG = {"modernbert": 512, "nomic": 512, "qwen3": 512, "gemma": 512, "deberta": 256}
ROWS = [
    *(f"{name}:{shape}:dynamic" for name, seq in LONG.items() for shape in (f"8x{seq}", "1x64")),
    *("modernbert:1x8192", "modernbert:32x512:unpadded", "qwen3:32x512:unpadded"),
    *("minilm:1x32", "minilm:128x128"),
]
VARIANTS = {"unpadded": {"drop_padding": True}, "float8": {"quantize": "float8"}}
DYNAMIC = (1, 32), (1, 512)
MOST_ERROR = 1.5  # Times that of PyTorch in the same type.


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\nmodels: {', '.join(CHECKPOINTS)}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--dtype", choices=("float16", "bfloat16"), default="float16")
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick trial")
    add_model_arguments(parser, "models")
    return parser.parse_args()


def add_model_arguments(parser, *common, **timeouts):
    parser.add_argument("--no-peer", action="store_true", help="leave torch.compile out")
    parser.add_argument("--profile", action="store_true", help="time each kernel too")
    add_common_arguments(parser, *common, **timeouts)


def model_of(settings, name):
    depth = {"num_hidden_layers": settings.layers} if settings.layers else {}
    return random_encoder(name, **depth)


def extents(shape):
    return DYNAMIC if shape == "dynamic" else tuple(map(int, shape.split("x")))


def folder_of(settings, name, shape, variant=None):
    return settings.work / "-".join([name, shape, *[variant] * (variant in VARIANTS)])


def build(settings, name, shape, variant=None):
    folder = folder_of(settings, name, shape, variant)
    model, start = model_of(settings, name), time.perf_counter()
    mod, params = from_huggingface(model, *extents(shape), settings.dtype)
    build_folder(settings, folder, mod, params, **VARIANTS.get(variant, {}))
    yield row("import and compile", time.perf_counter() - start, "s")


def request(model, shape, is_unpadded):
    """Unless lengths are uniform, the last quarter of the last row is padding."""
    batch, seq = extents(shape)
    inputs, lengths = sample_inputs(model, batch, seq), [*[seq] * (batch - 1), seq - seq // 4]
    if "attention_mask" in inputs:
        random = np.random.default_rng(0)
        lengths = random.integers(16, seq + 1, batch) if is_unpadded else np.array(lengths)
        inputs["attention_mask"] = (np.arange(seq) < lengths[:, None]).astype("int64")
        inputs["input_ids"] = random.integers(2, model.config.vocab_size, (batch, seq))
    return engines.on_gpu(inputs)


def case(settings, name, shape, variant=None):
    model, is_unpadded = model_of(settings, name), variant == "unpadded"
    inputs = request(model, shape, is_unpadded)
    kept = inputs["attention_mask"].bool() if "attention_mask" in inputs else ...
    expected, narrow = (
        engines.torch_eager(model, inputs, dtype)()[0][kept]
        for dtype in ("float32", settings.dtype)
    )
    runs = {}
    if not settings.no_peer:
        runs["torch.compile"] = engines.torch_compile(model, inputs, settings.dtype)
        if variant == "float8":
            runs["scaled_mm"] = engines.torch_compile(with_scaled_mm(model), inputs, settings.dtype)
    peers = list(runs)
    torch.cuda.empty_cache()
    yield None

    def engine(folder):
        typed = {k: x.to(narrow.dtype) if x.is_floating_point() else x for k, x in inputs.items()}
        return functools.partial(load(folder), **typed)

    before, folder = gpu_bytes_in_use(), folder_of(settings, name, shape, variant)
    runs["ours"] = engine(folder)
    runs["ours"]()
    memory, weights = gpu_bytes_in_use() - before, (folder / "weights.safetensors").stat().st_size
    yield row("GPU memory beyond the 16-bit weights", (memory - weights) / MIB, "MiB")
    if variant == "dynamic":
        runs["dynamic"] = engine(folder_of(settings, name, "dynamic"))
    (theirs,) = relative_errors([narrow], [expected])
    if "scaled_mm" in runs:
        (theirs,) = relative_errors([runs["scaled_mm"]()[0][kept]], [expected])
    for title in runs.keys() - peers:
        (error,) = relative_errors([runs[title]()[0][kept]], [expected])
        label = f"error of {title} over PyTorch's {theirs:.1e}"
        yield row(label, error / theirs, "x", at_most=MOST_ERROR)

    times = {title: each.median_ms for title, each in time_interleaved(runs).items()}
    yield from (row(title, median, "ms") for title, median in times.items())
    yield from (row(f"speed over {peer}", times[peer] / times["ours"], "x", 1) for peer in peers)
    if "dynamic" in times:
        yield row("dynamic over static", times["dynamic"] / times["ours"], "x", at_most=1.05)
    if settings.profile:  # Last, since CUPTI slows all later launches.
        for title in sorted(runs.keys() - peers):
            yield from guarded(profile(title, runs[title]))


def profile(title, run):
    text = kernels.format_kernels(kernels.profile_kernels(run, []))
    yield {"name": f"{title}, by kernel", "text": text}


def main():
    settings, builds, cases = parse_arguments(), {}, {}
    for title in settings.rows:
        name, shape, *variant = title.split(":")
        cases[title], folder = (
            ("case", name, shape, *variant),
            folder_of(settings, name, shape, *variant),
        )
        builds[f"build {folder.name}"] = "build", name, shape, *variant
        if variant == ["dynamic"]:
            builds[f"build {name}-dynamic"] = "build", name, "dynamic"
    return run_jobs("benchmarks.models", builds, cases, settings).has_missed()


if __name__ == "__main__":
    sys.exit(main())

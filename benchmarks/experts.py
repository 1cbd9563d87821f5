"""Mixtures of experts in bfloat16, untuned, against PyTorch.

    python -m benchmarks.experts [products] [block-scaled] [8x512] [1x64]

Products go through TVM's packed functions, beside `torch._grouped_mm`. A shape is three layers of
Qwen3-30B-A3B, beside the fastest of transformers' experts under torch.compile in a CUDA graph.
"""

import argparse
import functools
import statistics
import sys

import numpy as np
import torch
import transformers
import tvm

from benchmarks.builds import build_folder
from benchmarks.gemm import MAX_ERROR, microseconds, through_tvm
from benchmarks.models import MOST_ERROR, add_model_arguments, extents, request
from benchmarks.reports import row, run_jobs
from tvm_cutlass_byoc import load
from tvm_cutlass_byoc.cli.bench import engines, kernels
from tvm_cutlass_byoc.cli.bench.measure import time_interleaved
from tvm_cutlass_byoc.frontend import from_huggingface

SHAPES = ("8x512", "1x64")
# Each model's experts, the experts of a token, its width, and an expert's.
MODELS = {
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "Mixtral-8x7B": (8, 2, 4096, 14336),
    "gpt-oss-20b": (32, 4, 2880, 2880),
}
# How likely a row is to go to each group, by the groups' numbers.
ROUTINGS = {
    "balanced": np.ones_like,
    "skewed": lambda groups: 1 / (groups + 1),
    "half empty": lambda groups: groups % 2,
}
TOKENS = (4096, 64)
MOST_COPIED_BYTES = 16 << 30  # The experts named "batched_mm" copy a matrix for each row.


def packed(name, shape, *constants):
    """A packed function that takes its other tensors, and returns its result."""
    function = tvm.get_global_func(f"cutlass.{name}")
    run = through_tvm(lambda *tensors: function(*tensors[:-1], *constants, tensors[-1]))
    workspace = torch.empty(4 << 20, dtype=torch.uint8, device="cuda")
    out = torch.empty(shape, dtype=torch.bfloat16, device="cuda")

    def call(*tensors):
        run(*tensors, workspace, out)
        return out

    return call


def products(_):
    yield None
    random, speeds = np.random.default_rng(0), []
    for model, (groups, chosen, width, inner) in MODELS.items():
        for n, k in ((2 * inner, width), (width, inner)):
            weight = torch.randn(groups, n, k, device="cuda", dtype=torch.bfloat16)
            for tokens, routing in ((t, r) for t in TOKENS for r in ROUTINGS):
                odds = ROUTINGS[routing](np.arange(groups))
                ends = random.multinomial(tokens * chosen, odds / odds.sum()).cumsum()
                x, ends = weight.new_empty(tokens * chosen, k).normal_(), torch.tensor(ends).cuda()
                ours = packed("group_gemm", (len(x), n)), [(x, weight, ends)]
                theirs = torch._grouped_mm, [(x, weight.mT, ends.int())]
                found, expected = (run(*sets[0]).float() for run, sets in (ours, theirs))
                assert (found - expected).norm() <= MAX_ERROR * expected.norm()
                own_us, peer_us = microseconds([ours, theirs])
                speeds.append(peer_us / own_us)
                title = f"{model}, {len(x)}x{n}x{k}, {routing}, {own_us:.0f} us"
                yield row(title, speeds[-1], "x", 0.97)
    yield row("geometric mean", statistics.geometric_mean(speeds), "x", 1.1)


def block_scaled(_, m=4096, n=7168, k=16384):
    yield None
    a, b = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))
    scales = [torch.rand(shape, device="cuda") for shape in ((k // 128, m), (n // 128, k // 128))]
    run = packed("groupwise_scaled_gemm_e4m3fn_e4m3fn", (m, n), 128, 128)
    (us,) = microseconds([(run, [(a, b, *scales)])])
    yield row(f"{m}x{n}x{k}", 2e-6 * m * n * k / us, "TFLOP/s", 1250)


def three_layers():
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=3, vocab_size=8192, head_dim=128, norm_topk_prob=True, use_cache=False
    )
    return transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def build(settings, shape):
    module = from_huggingface(three_layers(), *extents(shape), "bfloat16")
    build_folder(settings, settings.work / shape, *module)
    yield from ()


def layers(settings, shape):
    model, runs = three_layers(), {}
    inputs = request(model, shape, False)
    kept, one_layer = inputs["attention_mask"].bool(), model.layers[0].mlp.experts.gate_up_proj
    model.set_experts_implementation("eager")
    expected, narrow = (
        engines.torch_eager(model, inputs, dtype)()[0][kept] for dtype in ("float32", "bfloat16")
    )
    copied = kept.numel() * model.config.num_experts_per_tok * one_layer[0].nbytes
    for name in () if settings.no_peer else ("grouped_mm", "batched_mm"):
        if name == "grouped_mm" or copied <= MOST_COPIED_BYTES:
            model.set_experts_implementation(name)
            runs[name] = engines.torch_compile(model, inputs, "bfloat16")
    torch.cuda.empty_cache()
    yield None

    ours = functools.partial(load(settings.work / shape), **inputs)
    # The median leaves out the tokens that are routed otherwise.
    error, theirs = (
        float(((x - expected).norm(dim=1) / expected.norm(dim=1)).median())
        for x in (ours()[0][kept], narrow)
    )
    yield row(f"error over PyTorch's {theirs:.1e}", error / theirs, "x", at_most=MOST_ERROR)
    if runs:  # A slow peer would tax whichever engine follows it, so only the fastest takes turns.
        trial = time_interleaved(runs, 5)
        fastest = min(runs, key=lambda name: trial[name].median_ms)
        runs = {fastest: runs[fastest]}
    times = {name: x.median_ms for name, x in time_interleaved({**runs, "ours": ours}).items()}
    yield from (row(name, median, "ms") for name, median in times.items())
    if runs:
        yield row("speed over torch.compile", min(map(times.get, runs)) / times["ours"], "x", 1.3)
    if settings.profile:
        yield {
            "name": "by kernel",
            "text": kernels.format_kernels(kernels.profile_kernels(ours, [])),
        }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["products", "block-scaled", *SHAPES])
    add_model_arguments(parser, "experts", case_timeout=600)  # Packed functions compile when used.
    settings = parser.parse_args()
    jobs = {"products": ("products",), "block-scaled": ("block_scaled",)}
    builds = {f"build {each}": ("build", each) for each in settings.rows if each not in jobs}
    cases = {each: jobs.get(each, ("layers", each)) for each in settings.rows}
    return run_jobs("benchmarks.experts", builds, cases, settings).has_missed()


if __name__ == "__main__":
    sys.exit(main())

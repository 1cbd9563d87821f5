"""Networks of every kind, in fp16 and untuned, against torch.compile at its best.

    python -m benchmarks.networks                     the ten of zoo/networks.py
    python -m benchmarks.networks --seed 7            ten more, from timm and transformers
    python -m benchmarks.networks unet timm/resnet50 --profile

The peer has freezing, cuDNN's benchmark mode and a CUDA graph. For images it is built with and
without channels-last, and the faster one counts.
"""

import argparse
import functools
import pickle
import sys
import time

import torch

from benchmarks.builds import build_folder
from benchmarks.models import MOST_ERROR, add_model_arguments
from benchmarks.reports import guarded, row, run_jobs
from tvm_cutlass_byoc import load
from tvm_cutlass_byoc.cli.bench import engines, kernels
from tvm_cutlass_byoc.cli.bench.measure import time_interleaved
from tvm_cutlass_byoc.compiling import as_compiled
from tvm_cutlass_byoc.frontend import from_torch
from tvm_cutlass_byoc.options import Options
from zoo.networks import NETWORKS, draw, network

LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
SPEED = "speed over torch.compile"
MOST_IN_TVM = 5  # Percent of the time.
TOP_KERNELS = 25
CALLS = "calls.pickle"  # The workloads of a build in order, which name its kernels.


class Keywords(torch.nn.Module):
    """The engines call a module as one of transformers."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, return_dict, **inputs):
        return self.module(**inputs)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\nnetworks: {', '.join(NETWORKS)}, timm/NAME, transformers/NAME",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, help="draw ten networks by it")
    parser.add_argument("--layouts", nargs="*", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rounds", type=int, default=50)
    add_model_arguments(parser, "networks", timeout=2400)
    return parser.parse_args()


def folder_of(settings, name):
    return settings.work / name.replace("/", "-")


def build(settings, name):
    folder = folder_of(settings, name)
    (module, inputs), start = network(name), time.perf_counter()
    mod, params = from_torch(module, inputs, dtype="float16")
    build_folder(settings, folder, mod, params, check=False)
    yield row("import and compile", time.perf_counter() - start, "s")
    if settings.profile:
        program = as_compiled(mod, params, Options.parse({"tune": False} | settings.options))
        # The profile tells a GEMM's side kernels by their names.
        counts = ((w, 1 if w.flops else c.launch_count(w)) for w, c in program.launches("main", {}))
        calls = [workload for workload, count in counts for _ in range(count)]
        (folder / CALLS).write_bytes(pickle.dumps(calls))


def peers(settings, module, inputs):
    has_images = any(x.ndim == 4 for x in inputs.values())
    for title in settings.layouts if has_images else ["contiguous"]:
        convert = functools.partial(torch.Tensor.contiguous, memory_format=LAYOUTS[title])
        laid_out = {name: convert(x) if x.ndim == 4 else x for name, x in inputs.items()}
        module.to(memory_format=LAYOUTS[title])
        yield f"torch.compile, {title}", engines.torch_compile(module, laid_out, "float16")


def case(settings, name):
    module, inputs = network(name)
    module, inputs = Keywords(module), {key: x.cuda() for key, x in inputs.items()}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, narrow = (
            engines.torch_eager(module, inputs, dtype)()[0] for dtype in ("float32", "float16")
        )
    runs = {} if settings.no_peer else dict(peers(settings, module, inputs))
    torch.cuda.empty_cache()
    yield None

    typed = {key: x.half() if x.is_floating_point() else x for key, x in inputs.items()}
    ours = functools.partial(load(folder_of(settings, name)), **typed)
    (found,) = torch.utils._pytree.tree_leaves(ours())
    error, theirs = (
        float((torch.from_dlpack(x) - expected).norm() / expected.norm()) for x in (found, narrow)
    )
    yield row(f"error over PyTorch's {theirs:.1e}", error / theirs, "x", at_most=MOST_ERROR)
    timed = time_interleaved({**runs, "ours": ours}, settings.rounds)
    times = {title: each.median_ms for title, each in timed.items()}
    yield from (row(title, median, "ms") for title, median in times.items())
    if runs:
        least = 1.05 if name in NETWORKS else 1
        yield row(SPEED, min(map(times.get, runs)) / times["ours"], "x", least)
    yield from guarded(
        profile(settings, name, ours, times["ours"])
    )  # Last, since CUPTI slows all later launches.


def profile(settings, name, run, call_ms):
    calls = (
        pickle.loads((folder_of(settings, name) / CALLS).read_bytes()) if settings.profile else []
    )
    found = sorted(kernels.profile_kernels(run, calls), key=lambda k: -k.launches * k.costs_us)
    # Our kernels are templates, and TVM's are plain functions.
    in_tvm = (k for k in found if k.name.isidentifier() and "_kernel" in k.name)
    share = 100 * sum(k.launches * k.costs_us for k in in_tvm) / (1e3 * call_ms)
    yield row("time in TVM's kernels", share, "%", at_most=MOST_IN_TVM)
    if settings.profile:
        yield {"name": "costliest kernels", "text": kernels.format_kernels(found[:TOP_KERNELS])}


def main():
    settings = parse_arguments()
    names = settings.names + ([] if settings.seed is None else draw(settings.seed)) or NETWORKS
    builds = {f"build {name}": ("build", name) for name in names}
    cases = {name: ("case", name) for name in names}
    report = run_jobs("benchmarks.networks", builds, cases, settings)
    report.add_mean(SPEED)
    return report.has_missed()


if __name__ == "__main__":
    sys.exit(main())

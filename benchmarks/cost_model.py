"""The cost model's choice against the best of a full search.

python -m benchmarks.cost_model sweep LOG    times every config, and tunes encoders; needs Hopper
python -m benchmarks.cost_model fit LOG      prints each family's constants, from the training set
python -m benchmarks.cost_model check LOG    the untuned choice on the held-out shapes

With `--sm 80`, each step serves the mma.sync GEMM, on any card. Only the kernel's own constants are
fitted: the card's figures come from its driver. Such a log is a proxy, and is for no build.
"""

import argparse
import dataclasses
import functools
import itertools
import statistics
from contextlib import closing
from pathlib import Path

import numpy as np
from scipy import optimize, special
from tvm.relax import op

from benchmarks.models import extents
from tvm_cutlass_byoc.codegen.units import unit_for
from tvm_cutlass_byoc.compiling import as_compiled
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.gpus import GPUS
from tvm_cutlass_byoc.kernels import estimates, kernel_versions
from tvm_cutlass_byoc.kernels.families import FAMILIES
from tvm_cutlass_byoc.kernels.gemm.mma import MmaGemm
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.profiler.libraries import Libraries
from tvm_cutlass_byoc.profiler.log import Entry, Timing, TuningLog, key_of
from tvm_cutlass_byoc.profiler.search import plan_all
from tvm_cutlass_byoc.profiler.timer import KernelTimer
from tvm_cutlass_byoc.runtime.device import gpu_info
from zoo.encoders import random_encoder
from zoo.programs import program, workloads_of

OPTIONS = Options(sm=90)
CYCLES_A_MICROSECOND = 1700
TEMPERATURE = 0.015  # Configs that are predicted this close together count as a toss-up.
EPILOGUES = {
    "bias": lambda r, x, w, b: op.linear(x, w, b),
    "gelu": lambda r, x, w, b: op.nn.gelu(op.linear(x, w, b)),
    "residual": lambda r, x, w, b: op.linear(x, w, b) + r,
}


def encoder_layers(rows, width):
    yield "bias", rows, 3 * width, width
    yield "residual", rows, width, width
    yield "gelu", rows, 4 * width, width
    yield "residual", rows, width, 4 * width


def random_shapes(seed, count):
    """Log-uniform: 1 to 16384 rows, and weights of 256 to 8192 a side."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        n, k = (64 * round(2 ** random.uniform(2, 7)) for _ in range(2))
        yield str(random.choice(list(EPILOGUES))), round(2 ** random.uniform(0, 14)), n, k


TRAINING = [
    *(shape for rows in (128, 1024, 12288) for shape in encoder_layers(rows, 1024)),
    *random_shapes(seed=1, count=12),
    *random_shapes(seed=2, count=30),
]
ATTENTION_SHAPES = (1, 64), (1, 128), (8, 128), (4, 256), (32, 384), (8, 512), (2, 2048), (1, 8192)
# A kernel that is fast alone may delay its neighbours, so these are timed in their chains.
ENCODERS = {
    "bert-large": "1x16 1x128 2x100 6x90 8x128 7x230 13x200 32x128 34x150 24x350 32x384",
    "bert": "1x32 1x128 4x100 8x128 20x50 12x200 30x200 32x384",
    "minilm": "1x32 6x32 16x64 40x100 256x48 128x128",
}
LAYERS = 6
HEADS = 64, 128, 256
HELD_OUT = list(random_shapes(seed=3, count=30))


def dense(epilogue, m, n, k):
    return workloads_of(program(EPILOGUES[epilogue], (m, n), (m, k), (n, k), (n,), num_input=2))[0]


def after_folded_norm(m, n, k):
    def body(x, first, gain, shift, second):
        return op.linear(op.nn.layer_norm(op.linear(x, first), gain, shift, [-1]), second)

    mod = program(body, (m, k), (k, k), (k,), (k,), (n, k), num_input=1)
    params = dict.fromkeys(["x1", "x2", "x3", "x4"])
    return as_compiled(mod, params, OPTIONS, before="choose_kernels").calls("main")[1].workload


def encoders(options, before=None):
    for name, shapes in ENCODERS.items():
        model = random_encoder(name, num_hidden_layers=LAYERS)
        for shape in map(extents, shapes.split()):
            yield as_compiled(*from_huggingface(model, *shape), options, before=before)


def training_set():
    yield from itertools.starmap(dense, TRAINING)
    for rows, width in itertools.product((128, 1024, 12288), (768, 1024)):
        yield from (after_folded_norm(rows, n * width, width) for n in (3, 4))
        yield from workloads_of(
            program(lambda x, g: op.nn.rms_norm(x, g, [-1]), (rows, width), (width,))
        )
    yield from attention_set()


def attention_set():
    for (batch, seq), head, corner in itertools.product(ATTENTION_SHAPES, HEADS, (None, "TopLeft")):
        shapes = *[(batch, seq, 1024 // head, head)] * 3, (batch, 1, 1, seq)
        body = functools.partial(op.nn.attention, causal_mask=corner)
        yield from workloads_of(program(body, *shapes))


def proxy_set():
    yield from itertools.starmap(dense, TRAINING[:24])
    for rows, width in itertools.product((16, 128, 1024, 12288), (384, 1024)):
        yield from (after_folded_norm(rows, n * width, width) for n in (3, 4))


def measured(log, workloads, options):
    """Each workload that the log has, with the microseconds that each of its configs costs."""
    entries = TuningLog(log)
    for workload in workloads:
        if entry := entries.find(
            key_of(workload, options), None, kernel_versions(workload, options)
        ):
            best = min(timing.us for timing in entry.timings)
            yield workload, {timing.config: best * timing.slowdown for timing in entry.timings}


def sweep(log, options):
    held_out = list(itertools.starmap(dense, HELD_OUT))
    if options.gpu.has_wgmma:
        options = dataclasses.replace(options, profile_all=True, log=str(log))
        plan_all([*training_set(), *held_out], options)
        list(encoders(dataclasses.replace(options, profile_all=False)))
    else:
        sweep_by_proxy(TuningLog(log), [*proxy_set(), *held_out], options)


def sweep_by_proxy(log, workloads, options):
    """The search times a build only on a card of its own sm, so this calls its timer."""
    near = {w: [c for c, cost in estimates(w, options).items() if cost < 2] for w in workloads}
    libraries = Libraries(options)
    libraries.add(unit_for(w, c, options) for w, configs in near.items() for c in configs)
    with closing(KernelTimer(options, libraries)) as timer:
        for workload, configs in near.items():
            seconds = timer.time_alone(workload, (), configs)
            timings = [Timing(c, 1e6 * s, s / min(seconds.values())) for c, s in seconds.items()]
            key, kernels = key_of(workload, options), kernel_versions(workload, options)
            log.add(Entry(workload.describe(), key, timer.gpu, tuple(timings), kernels))


def fit(log, options):
    if options.gpu.has_wgmma:
        calls = (c.workload for each in encoders(options, "choose_kernels") for c in each.calls())
        chained = (part for workload in calls for part in workload.parts or [workload])
        workloads, families = dict.fromkeys([*training_set(), *chained]), FAMILIES
    else:
        workloads, families = proxy_set(), [MmaGemm]
    timings = list(measured(log, workloads, options))
    for family in (family for family in families if family.fitted):
        samples = []
        for workload, times in timings:
            limit = 2 * min(times.values())
            if near := {c: us for c, us in times.items() if type(c) is family and us < limit}:
                samples.append((workload, list(near), np.log([*near.values()])))
        print(f"{family.__name__}: {fit_family(family, samples) if samples else 'no timings'}")


@functools.cache
def timed_on():
    """The card at hand, or Hopper's row where there is none."""
    if not (card := gpu_info()):
        return OPTIONS.gpu
    gpu = dataclasses.replace(GPUS[card.sm], multiprocessors=card.multiprocessors)
    return dataclasses.replace(gpu, card=card.speeds)


def fit_family(family, samples):
    """Least squares on the logarithms of the times, then the least regret of the choices."""

    def predictions(logarithms):
        family.fitted = dict(zip(family.fitted, np.exp(logarithms), strict=True))
        for workload, configs, times in samples:
            predicted = family.cycles_of(configs, workload, timed_on())
            yield np.log(predicted) - np.log(CYCLES_A_MICROSECOND), times

    def errors(logarithms):
        pairs = predictions(logarithms)
        return np.concatenate([(p - t) * np.exp(3 * (t.min() - t)) for p, t in pairs])

    def regret(logarithms):
        pairs = predictions(logarithms)
        losses = [special.softmax(-p / TEMPERATURE) @ (t - t.min()) for p, t in pairs]
        drift = np.square(logarithms - closest).mean()
        return np.mean(losses) + 3 * np.mean(np.square(losses)) + 0.01 * drift

    start = np.log(list(family.fitted.values()))
    closest = optimize.least_squares(errors, start, loss="soft_l1", f_scale=0.05, max_nfev=30).x
    best = optimize.minimize(regret, closest, method="L-BFGS-B", options={"maxiter": 40}).x
    return {name: float(f"{x:.3g}") for name, x in zip(family.fitted, np.exp(best), strict=True)}


def check(log, options):
    slowdowns = []
    for workload, times in measured(log, itertools.starmap(dense, HELD_OUT), options):
        chosen, best = next(iter(estimates(workload, options))), min(times, key=times.get)
        slowdowns.append(times[chosen] / times[best])
        print(f"{slowdowns[-1]:.3f}x {workload.describe()}: {chosen}; the best is {best}")
    mean = statistics.geometric_mean(slowdowns)
    print(f"{len(slowdowns)} shapes: geometric mean {mean:.3f}x, worst {max(slowdowns):.3f}x")


if __name__ == "__main__":
    steps = {"sweep": sweep, "fit": fit, "check": check}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("log", type=Path)
    parser.add_argument("--sm", type=int, choices=(80, 90), default=90)
    given = parser.parse_args()
    steps[given.step](given.log, Options(given.sm, multiprocessors=timed_on().multiprocessors))

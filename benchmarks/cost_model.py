"""The cost model's choice against the best of a full search.

python -m benchmarks.cost_model sweep LOG    times every config of every shape; needs a Hopper GPU
python -m benchmarks.cost_model fit LOG      prints HopperClocks fitted on the training shapes
python -m benchmarks.cost_model check LOG    the untuned choice on the held-out shapes
"""

import argparse
import dataclasses
import statistics
from pathlib import Path

import numpy as np
from scipy import optimize
from tvm.relax import op

from tests.support.programs import program, workloads_of
from tvm_cutlass_byoc.configs import HopperGemm
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.profiler import cost
from tvm_cutlass_byoc.profiler.log import TuningLog, key_of
from tvm_cutlass_byoc.profiler.search import plan_all

OPTIONS = Options(sm=90)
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
HELD_OUT = list(random_shapes(seed=3, count=30))


def workload_of(epilogue, m, n, k):
    return workloads_of(program(EPILOGUES[epilogue], (m, n), (m, k), (n, k), (n,), num_input=2))[0]


def measured(log, shapes):
    """Each shape's workload, with the microseconds of each of its configs."""
    entries = TuningLog(log)
    for workload in (workload_of(*shape) for shape in shapes):
        if entry := entries.find(key_of(workload, OPTIONS), None):
            yield workload, {timing.config: timing.us for timing in entry.timings}


def sweep(log):
    options = dataclasses.replace(OPTIONS, profile_all=True, log=str(log))
    plan_all([workload_of(*shape) for shape in TRAINING + HELD_OUT], options)


def fit(log):
    """Least squares on the logarithms, over the configs that are within reach of the best."""
    samples = [
        (config, workload, us, (min(times.values()) / us) ** 3)
        for workload, times in measured(log, TRAINING)
        for config, us in times.items()
        if isinstance(config, HopperGemm) and us < 2 * min(times.values())
    ]
    _, shapes = np.unique([workload.describe() for _, workload, *_ in samples], return_inverse=True)
    weights = np.array([weight for *_, weight in samples])

    def errors(logarithms):
        clocks = cost.HopperClocks(*np.exp(logarithms))
        ratios = np.log([cost.hopper_gemm(c, w, 90, clocks) / 1700 / us for c, w, us, _ in samples])
        # Ranking needs only the differences within one shape.
        means = np.bincount(shapes, ratios * weights) / np.bincount(shapes, weights)
        return weights * (ratios - 0.8 * means[shapes])

    start = np.log(dataclasses.astuple(cost.HopperClocks()))
    best = optimize.least_squares(errors, start, loss="soft_l1", f_scale=0.05, max_nfev=30).x
    print(cost.HopperClocks(*(float(f"{value:.3g}") for value in np.exp(best))))


def check(log, shapes=HELD_OUT):
    slowdowns = []
    for workload, times in measured(log, shapes):
        chosen, best = next(iter(cost.estimates(workload, OPTIONS))), min(times, key=times.get)
        slowdowns.append(times[chosen] / times[best])
        print(f"{slowdowns[-1]:.3f}x {workload.describe()}: {chosen}; the best is {best}")
    mean = statistics.geometric_mean(slowdowns)
    print(f"{len(slowdowns)} shapes: geometric mean {mean:.3f}x, worst {max(slowdowns):.3f}x")


if __name__ == "__main__":
    steps = {"sweep": sweep, "fit": fit, "check": check}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("log", type=Path)
    given = parser.parse_args()
    steps[given.step](given.log)

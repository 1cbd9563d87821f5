"""The cost model's choice against the best of a full search.

python -m benchmarks.cost_model sweep LOG    times every config of every shape; needs a Hopper GPU
python -m benchmarks.cost_model fit LOG      prints the Clocks fitted on the training shapes
python -m benchmarks.cost_model check LOG    the untuned choice on the held-out shapes
"""

import argparse
import dataclasses
import statistics
from pathlib import Path

import numpy as np
from scipy import optimize, special
from tvm.relax import op

from tests.support.programs import program, workloads_of
from tvm_cutlass_byoc.configs import HopperGemm
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.profiler import cost, hopper_cost
from tvm_cutlass_byoc.profiler.log import TuningLog, key_of
from tvm_cutlass_byoc.profiler.search import plan_all

OPTIONS = Options(sm=90)
CLOCKS_A_MICROSECOND = 1700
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
    """Least squares on the logarithms of the times, then the least regret of the choices."""
    shapes = []
    for workload, times in measured(log, TRAINING):
        best = min(times.values())
        near = {c: us for c, us in times.items() if isinstance(c, HopperGemm) and us < 2 * best}
        shapes.append((hopper_cost.Problem.of(workload), list(near), np.log([*near.values()])))

    def predictions(logarithms):
        clocks = hopper_cost.Clocks(*np.exp(logarithms))
        for problem, configs, times in shapes:
            predicted = [hopper_cost.clocks(config, problem, clocks) for config in configs]
            yield np.log(predicted) - np.log(CLOCKS_A_MICROSECOND), times

    def errors(logarithms):
        pairs = predictions(logarithms)
        return np.concatenate([(p - t) * np.exp(3 * (t.min() - t)) for p, t in pairs])

    def regret(logarithms):
        pairs = predictions(logarithms)
        losses = [special.softmax(-p / TEMPERATURE) @ (t - t.min()) for p, t in pairs]
        drift = np.square(logarithms - closest).mean()
        return np.mean(losses) + 3 * np.mean(np.square(losses)) + 0.01 * drift

    start = np.log(dataclasses.astuple(hopper_cost.Clocks()))
    closest = optimize.least_squares(errors, start, loss="soft_l1", f_scale=0.05, max_nfev=30).x
    best = optimize.minimize(regret, closest, method="L-BFGS-B", options={"maxiter": 40}).x
    print(hopper_cost.Clocks(*(float(f"{value:.3g}") for value in np.exp(best))))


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

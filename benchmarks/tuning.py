"""What tuning costs, and whether its times hold in deployment. Needs a Hopper GPU.

It tunes BERT-large at 8x128 from an empty kernel cache, and then again with the log. Then it times
that model beside the builds of the cost model alone and of the shipped log.
"""

import argparse
import functools
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks import gemm
from benchmarks.gemm_cases import all_cases
from benchmarks.random_bert import random_bert, request
from tvm_cutlass_byoc import compile_model, load, partition_for_cutlass
from tvm_cutlass_byoc.backend.outlining import from_partitions
from tvm_cutlass_byoc.cli.bench.engines import on_gpu
from tvm_cutlass_byoc.cli.bench.measure import time_interleaved
from tvm_cutlass_byoc.codegen.units import unit_for
from tvm_cutlass_byoc.compiling import as_compiled
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.profiler import choose_kernels, search
from tvm_cutlass_byoc.profiler.libraries import Libraries
from tvm_cutlass_byoc.profiler.log import SHIPPED
from tvm_cutlass_byoc.profiler.timer import KernelTimer

DEPLOYED = ("fp64 128x128x16384", "8x4096x4096", "128 x 128x128x64", "4096^3")
LOADS = 6
REST_S = 0.5  # Brings a throttled GPU back to its full clock, which the profiler keeps it at.


def tune_twice(mod, params, log, work):
    for title in ("from an empty cache", "again with the log"):
        before, start = set(work.rglob("product-*")), time.perf_counter()
        entries = len(log.read_text().splitlines()) if log.exists() else 0
        as_compiled(mod, params, Options(90, log=str(log)))
        seconds, built = time.perf_counter() - start, set(work.rglob("product-*")) - before
        entries = len(log.read_text().splitlines()) - entries
        print(f"tuning {title}: {seconds:.0f} s, {len(built)} files built, {entries} entries timed")


def compare_logs(mod, params, logs, work):
    folders = {
        name: compile_model(mod, params, work / name, tune=False, log=log)
        for name, log in logs.items()
    }
    inputs = on_gpu(request(8, 128))
    # Two loads of one model differ by as much as tuning gains, with where their memory lies.
    engines = {
        (name, number): functools.partial(load(folder), **inputs)
        for number in range(LOADS)
        for name, folder in folders.items()
    }
    times = time_interleaved(engines, 100, rehearse=True, rest_s=5e-3)
    for name in folders:
        loads = [times[name, number].median_ms for number in range(LOADS)]
        print(f"{name}: {np.mean(loads):.3f} ms; its loads, {min(loads):.3f} to {max(loads):.3f}")


def tune_bert(work):
    mod, params = from_huggingface(random_bert("large"), 8, 128)
    logs = {"tuned": work / "bert.jsonl", "untuned": work / "empty.jsonl", "shipped": SHIPPED}
    tune_twice(mod, params, logs["tuned"], work)
    compare_logs(mod, params, logs, work)


def compare_deployed(log):
    cases = [case for case in all_cases() if case.name in DEPLOYED]
    settings = argparse.Namespace(work=log.parent, options={}, reuse=False, build_only=False)
    functions, options = gemm.build(settings, cases, tune=True, log=log), Options(90, log=str(log))
    libraries = Libraries(options)
    with closing(KernelTimer(options, libraries)) as timer:
        for case in cases:
            program = from_partitions(partition_for_cutlass(gemm.module_of(case)), options)
            (best,) = choose_kernels(program).outcomes()
            libraries.add([unit_for(best.workload, best.config, options)])
            engine, rounds = (functions[case.name], gemm.cold_sets(case)), []
            for _ in range(5):
                time.sleep(REST_S)
                (seconds,) = timer.time_alone(best.workload, (), [best.config]).values()
                time.sleep(REST_S)
                rounds.append([1e6 * seconds, *gemm.microseconds([engine])])
            again, deployed = np.median(rounds, axis=0)
            print(
                f"{case.name}: deployed {deployed:.2f} us, {deployed / best.us - 1:+.1%} from the"
                f" log's {best.us:.2f}, {deployed / again - 1:+.1%} from {again:.2f} in turns"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TVM_CUTLASS_CACHE"] = f"{scratch}/cache"
        search.SHIPPED = Path(scratch, "none.jsonl")  # The untuned build is the cost model's.
        tune_bert(Path(scratch))
        compare_deployed(Path(scratch, "gemm.jsonl"))

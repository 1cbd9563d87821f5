"""BERT-large at 8x128 from one Relay file: AutoTVM beside the `partition_for_cutlass` script.

    python -m benchmarks.autotvm PYTHON                           builds from the kept log
    python -m benchmarks.autotvm PYTHON --log FILE --trials 250   tunes into FILE first

PYTHON is that of a TVM that has Relay. The file is what TVM 0.19's `from_pytorch` made of the
model, with its weights under the names of the `state_dict`. Their values come from a seed.
"""

import argparse
import functools
import gzip
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import tvm

from benchmarks.random_bert import random_bert, request
from benchmarks.reports import add_common_arguments, row, run_jobs
from benchmarks.scripts import script
from tvm_cutlass_byoc import compile_model, load
from tvm_cutlass_byoc.cli.bench import engines
from tvm_cutlass_byoc.cli.bench.autotvm import OldTvm, RelayJob
from tvm_cutlass_byoc.cli.bench.measure import relative_errors, time_interleaved
from tvm_cutlass_byoc.frontend import from_relay
from tvm_cutlass_byoc.runtime.device import gpu_info
from zoo.relay_writer import save_params

MODULE = Path(__file__).parent / "data/bert_large.relay.json.gz"
LOG = MODULE.with_name("autotvm_h100.jsonl.gz")


def compare(settings):
    model, arrays, weights = random_bert("large"), request(8, 128), settings.work / "bert.params"
    save_params({name: x.numpy() for name, x in model.state_dict().items()}, weights)
    inputs = engines.on_gpu(arrays)
    expected = engines.torch_eager(model, inputs, "float32")()
    mod, params = from_relay(MODULE, weights, dtype="float16")
    main = script(mod, params, settings.work / "script.so")
    folder = compile_model(mod, params, settings.work / "folder", tune=False, check=False)
    if (log := settings.log) is None:
        (log := settings.work / LOG.stem).write_bytes(gzip.decompress(LOG.read_bytes()))
    job = RelayJob(settings.python, MODULE, weights, "float16", log, settings.trials)
    with closing(OldTvm(job, settings.work)) as old:
        yield {"name": str(old.build(arrays, f"cuda -arch=sm_{gpu_info().sm}"))}
        runs = {
            "the script": functools.partial(main, *map(tvm.runtime.from_dlpack, inputs.values())),
            "compile_model": functools.partial(load(folder), **inputs),
            "AutoTVM": old,
        }
        yield None
        for name, timing in time_interleaved(runs, rehearse=True).items():
            yield row(name, timing.median_ms, "ms")
            yield row(f"error of {name}", np.max(relative_errors(runs[name](), expected)))
        for name, launches, ms in old.times_by_op():
            yield row(f"{launches} of {name}", ms, "ms")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("python")
    parser.add_argument("--log", type=Path)
    parser.add_argument("--trials", type=int, default=0, help="for each task")
    add_common_arguments(parser, "autotvm", timeout=3600)
    cases = {"large 8x128": ("compare",)}
    return run_jobs("benchmarks.autotvm", {}, cases, parser.parse_args()).has_missed()


if __name__ == "__main__":
    sys.exit(main())

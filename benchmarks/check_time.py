"""What the check adds to a compile of BERT-large, with no GPU and from a full kernel cache."""

import statistics
import tempfile
import time
from unittest import mock

from benchmarks.random_bert import random_bert
from tvm_cutlass_byoc import compile_model
from tvm_cutlass_byoc.frontend import from_huggingface, huggingface

SHAPES = {"1..32 by 1..512": ((1, 32), (1, 512)), "8x128": (8, 128)}
ROUNDS = 2


def seconds(function, *args, **keywords):
    start = time.perf_counter()
    function(*args, **keywords)
    return time.perf_counter() - start


def main():
    model = random_bert("large")
    for title, shape in SHAPES.items():
        with mock.patch.object(huggingface, "sample_of", wraps=huggingface.sample_of) as sample_of:
            imported = from_huggingface(model, *shape)
        sample = seconds(huggingface.sample_of, *sample_of.call_args[0], **sample_of.call_args[1])
        times = {False: [], True: []}
        with tempfile.TemporaryDirectory() as folder:
            for check in (False, *[False, True] * ROUNDS):
                options = {"tune": False, "check": check}
                times[check].append(seconds(compile_model, *imported, folder, 90, **options))
        first, plain, checked = times[False].pop(0), *map(statistics.mean, times.values())
        print(
            f"{title}: {first:.0f} s at first, and then {plain:.1f} s. The check adds "
            f"{checked - plain:.1f} s, and its sample {sample:.1f} s.",
            flush=True,
        )


if __name__ == "__main__":
    main()

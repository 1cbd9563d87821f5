"""What the check of a build of BERT-large costs with no GPU: the source's sample, and the run."""

import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.random_bert import random_bert
from tvm_cutlass_byoc import compile_model, pipeline
from tvm_cutlass_byoc.frontend import from_huggingface, huggingface

SHAPES = {"1..32 by 1..512": ((1, 32), (1, 512)), "8x128": (8, 128)}


def timed(module, name, seconds):
    function = getattr(module, name)

    def run(*args, **keywords):
        start = time.perf_counter()
        result = function(*args, **keywords)
        seconds.append(time.perf_counter() - start)
        return result

    return mock.patch.object(module, name, run)


def main():
    model = random_bert("large")
    for title, shape in SHAPES.items():
        seconds = []
        with (
            tempfile.TemporaryDirectory() as folder,
            timed(huggingface, "sample_of", seconds),
            timed(pipeline, "_check", seconds),
            # The check reads no library where there is no GPU, so none is built.
            mock.patch.object(pipeline, "_build", return_value=mock.Mock(as_text=str)),
            mock.patch.object(pipeline.library, "export", lambda _, path, *__: Path.touch(path)),
        ):
            compile_model(*from_huggingface(model, *shape), folder, 90, tune=False)
        print(f"{title}: the sample takes {seconds[0]:.1f} s, and the run {seconds[1]:.1f} s")


if __name__ == "__main__":
    main()

"""The kernels of every card but Hopper, by proxy: an sm 80 build that runs on a Hopper card.

    python -m benchmarks.mma_sync [ROW ...]     as benchmarks.models, with the peer held to mma.sync

The peer multiplies by Inductor's tuned Triton kernels without wgmma, and has no cuDNN attention.
"""

import os
import sys

import torch

from benchmarks import models
from benchmarks.reports import row, run_jobs
from tvm_cutlass_byoc.gpus import GPUS
from tvm_cutlass_byoc.runtime.device import gpu_info

BARS = {
    "bert-large:1x128": 1.2,
    "bert-large:8x128": 1.1,
    "bert-large:32x384": 1.28,
    "modernbert:8x512": 1.2,
    "qwen3:8x512": 1.2,
    "minilm:128x128": 1.2,
}
PEER = {
    "DISABLE_MMA_V3": "1",
    "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM": "1",
    "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS": "TRITON",
}
build = models.build


def case(settings, name, shape):
    torch.backends.cuda.enable_cudnn_sdp(False)
    for found in models.case(settings, name, shape):
        if found and found["name"] == "speed over torch.compile":
            found = row(found["name"], found["value"], "x", BARS.get(f"{name}:{shape}", 1))
        yield found


def main():
    settings = models.parse_arguments()
    multiprocessors = (gpu_info() or GPUS[90]).multiprocessors
    settings.options = {"sm": 80, "multiprocessors": multiprocessors} | settings.options
    os.environ.update(PEER)
    rows = {t: t.split(":") for t in (BARS if settings.rows == models.ROWS else settings.rows)}
    builds = {f"build {title}": ("build", *parts) for title, parts in rows.items()}
    cases = {title: ("case", *parts) for title, parts in rows.items()}
    return run_jobs("benchmarks.mma_sync", builds, cases, settings).has_missed()


if __name__ == "__main__":
    sys.exit(main())

"""BERT in fp16 against torch.compile and stock TVM: error, speed, memory and dynamic shapes.

    python -m benchmarks.bert                                      everything
    python -m benchmarks.bert --models large --rows profile        ours alone, by kernel
    python -m benchmarks.bert --shapes 8x128 --rows torch-compile --options '{"log": "my.jsonl"}'

Builds and peers are prepared side by side, each in its own process. Then each case has the GPU to
itself. The error and the latency of every static build are always measured.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.reports import add_common_arguments, run_jobs
from tvm_cutlass_byoc.cli.bench.plot import draw_latencies

ROWS = {
    "torch-compile": "speed over torch.compile",
    "other-peers": "speed over its max-autotune mode, and over a chain of cuBLASLt and cuDNN",
    "tvm": "speed over stock TVM, BERT-large at 8x128",
    "tvm-tuned": "the same, after 512 trials of MetaSchedule; the first run takes 10 minutes",
    "dynamic": "one dynamic build of BERT-large: error, speed, the first call at a new shape",
    "soak": "memory over 5,000 calls of that build at random shapes",
    "host": "time that a call adds to the bare graph's replay",
    "padding": "BERT-large at 32x384 with its padding dropped, beside a chain that drops it too",
    "profile": "time by kernel",
}


def parse_arguments():
    rows = "\n".join(f"  {name:14} {meaning}" for name, meaning in ROWS.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\nrows:\n{rows}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=("large", "base"), default=["large", "base"])
    parser.add_argument("--shapes", nargs="*", default=["1x128", "8x128", "32x384"])
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--tune", action="store_true", help="one build at a time, on a quiet GPU")
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick trial")
    parser.add_argument("--plot", type=Path, help="draw BERT-large's latencies, as in the README")
    add_common_arguments(parser, "bert")
    return parser.parse_args()


def plan(settings):
    """The builds and the cases, as {title: (function in bert_jobs, *arguments)}."""
    builds, cases, rows = {}, {}, settings.rows
    for size in settings.models:
        for shape in settings.shapes:
            builds[f"build {size} {shape}"] = "build_ours", size, shape
            cases[f"{size} {shape}"] = "static_case", size, shape
    if "large 8x128" in cases and "tvm" in rows:
        builds["build stock TVM"] = "build_tvm", "large", "8x128"
    if "large 8x128" in cases and "tvm-tuned" in rows:
        builds["build tuned TVM"] = "build_tuned_tvm", "large", "8x128"
    if "large 32x384" in cases and "padding" in rows:
        builds["build large unpadded"] = "build_ours", "large", "32x384", True
    if "large" in settings.models and {"dynamic", "soak"} & set(rows):
        builds["build large dynamic"] = "build_ours", "large", "dynamic"
        cases["large dynamic"] = "dynamic_case", "large"
    return builds, cases


def draw(rows, gpu, path):
    panels = {}
    for row in rows:
        size, _, shape = row["case"].partition(" ")
        if size == "large" and row["name"] in ("ours", "torch.compile", "tuned TVM", "stock TVM"):
            label = "tvm_cutlass_byoc" if row["name"] == "ours" else row["name"]
            panels.setdefault(shape, {})[label] = row["value"]
    draw_latencies(panels, f"BERT-large in fp16 on {gpu}", path)


def main():
    settings = parse_arguments()
    builds, cases = plan(settings)
    # Whatever times kernels needs a quiet GPU.
    timing = ["build_tuned_tvm", *["build_ours"] * settings.tune]
    alone = [title for title, job in builds.items() if job[0] in timing]
    report = run_jobs("benchmarks.bert_jobs", builds, cases, settings, alone)
    if settings.plot and not settings.build_only:
        draw(report.rows, report.header["gpu"], settings.plot)
    return report.has_missed()


if __name__ == "__main__":
    sys.exit(main())

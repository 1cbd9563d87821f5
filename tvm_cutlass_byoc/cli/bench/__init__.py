"""Time a model beside its peers, and check the outputs of each. Needs a GPU and PyTorch."""

import argparse
import dataclasses
import json
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from ... import frontend
from ...files import replacing_file
from ...runtime.device import require_gpu
from .. import source

PEERS = ("tvm", "tvm-tuned", "torch", "torch-compile", "autotvm")
JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_model_arguments(parser)
    source.add_build_arguments(parser)
    parser.add_argument("--against", type=_peers, default=[], metavar=",".join(PEERS))
    parser.add_argument("--profile", action="store_true", help="print the time by kernel")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw them, as PNG or SVG")
    add = parser.add_argument_group("tvm-tuned and autotvm").add_argument
    add("--trials", type=int, default=512, help="in all, or AutoTVM's for each task; default 512")
    add("--old-python", metavar="PATH", help="for autotvm: the Python of a TVM that has Relay")
    add("--autotvm-log", type=Path, metavar="FILE", help="a log to build with, in place of tuning")
    add(
        "--database",
        type=Path,
        default=Path("out/meta_schedule"),
        metavar="FOLDER",
        help="keeps the trials, so that a later run resumes; default out/meta_schedule",
    )


def run(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        old_tvm = None
        if "autotvm" in arguments.against:
            from .autotvm import start_old_tvm

            old_tvm = stack.enter_context(closing(start_old_tvm(arguments, Path(scratch))))
        gpu = require_gpu(0)
        frontend._require_extra("bench", "torch", "matplotlib", "sklearn")
        from . import comparison, kernels, plot

        trial = comparison.Comparison(arguments, Path(scratch), old_tvm)
        results = trial.run(arguments.against)
        shapes = {name: list(tensor.shape) for name, tensor in trial.inputs.items()}
        title = f"{arguments.model} on {gpu.name}"
        print(f"{title}, with inputs {shapes}")
        print(comparison.format_results(results))
        by_kernel = trial.profile() if arguments.profile else []
        if by_kernel:
            print(f"\n{kernels.format_kernels(by_kernel)}")
        if arguments.json:
            report = {"version": JSON_VERSION, "model": arguments.model, "gpu": gpu.name}
            report |= {"inputs": shapes, "engines": results, "kernels": by_kernel}
            with replacing_file(arguments.json) as draft:
                draft.write_text(json.dumps(report, indent=1, default=dataclasses.asdict) + "\n")
        if arguments.plot and results[0].timing:
            medians = {each.engine: each.timing.median_ms for each in results if each.timing}
            size = "x".join(map(str, next(iter(shapes.values()), ())))
            plot.draw_latencies({size: medians}, title, arguments.plot)
        # AutoTVM's profile comes last, since a TVM that was built with no profiler refuses it.
        if arguments.profile and old_tvm and "autotvm" in trial.engines:
            print("\nlaunches  ms in all  AutoTVM's op")
            for name, launches, ms in old_tvm.times_by_op():
                print(f"{launches:8} {ms:10.3f}  {name}")
    return int(any(result.failure for result in results))


def _peers(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if unknown := [name for name in names if name not in PEERS]:
        raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is not among {', '.join(PEERS)}")
    return list(dict.fromkeys(names))

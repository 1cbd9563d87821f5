"""Time a model's kernels on a GPU, and keep the results in a log for later builds."""

import argparse
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..runtime.device import require_gpu
from . import calibration, source

if TYPE_CHECKING:
    from ..profiler import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_model_arguments(parser)
    source.add_build_arguments(parser)
    calibration.add_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..compiling import as_compiled, calibrated
    from ..options import Options
    from ..profiler import choose_kernels
    from ..profiler.log import path_of

    options, typical = Options.parse(source.build_options(arguments)), calibration.read(arguments)
    if options.tune and not options.tracker:
        require_gpu(0, options.sm)
    model = source.import_model(arguments)
    start = time.monotonic()
    batches = calibration.batches(typical, arguments, model)
    recipe = calibrated(model.mod, model.params, options, batches).recipe
    program = as_compiled(model.mod, model.params, options, before="choose_kernels", recipe=recipe)
    print(_table(choose_kernels(program).outcomes()))
    print(f"Took {time.monotonic() - start:.0f} s. The log is {path_of(options)}.")


def _table(outcomes: Sequence["Outcome"]) -> str:
    rows = [("workload", "config", "us", "TFLOP/s", "gain")]
    for outcome in outcomes:
        us, flops = outcome.us, outcome.workload.flops
        rows.append(
            (
                outcome.workload.describe(),
                str(outcome.config),
                f"{us:.1f}" if us else "untimed",
                f"{flops / us / 1e6:.0f}" if us and flops else "",
                f"{outcome.gain:.2f}x" if outcome.gain else "",
            )
        )
    workloads, configs = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(
        f"{w:{workloads}}  {c:{configs}} {t:>8} {f:>8} {g:>6}" for w, c, t, f, g in rows
    )

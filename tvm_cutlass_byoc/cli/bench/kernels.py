"""Where a call's time goes, kernel by kernel.

Dependent launches overlap, so the kernels' own times add up to more than the call. What a kernel
costs is the time from the end of the one before it to its own end.
"""

import itertools
import json
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from ...errors import CutlassError
from ...workloads import Workload
from .engines import Engine
from .floor import Peaks

CALLS = 5
_NAME_WIDTH = 80
# A generated kernel's name holds its unit's, which codegen/units.py makes from the label.
_OURS = re.compile(r"kernel<(?:\w+::)*(\w+)<[\w:<]*_[0-9a-f]{12}::Config")
_SIDE_KERNELS = ("SumSlices", "MomentsKernel")  # After and before a GEMM's own.


@dataclass(frozen=True)
class KernelTime:
    """The medians over one kernel's launches, in microseconds."""

    name: str
    launches: float  # In a call.
    runs_us: float
    costs_us: float
    floor_us: float | None


def profile_kernels(engine: Engine, calls: Sequence[Workload]) -> list[KernelTime]:
    """`calls` are the static workloads that the engine launches, in order."""
    peaks = Peaks.measure()
    engine()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(CALLS):
            engine()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(f"{scratch}/trace.json")
        events = json.loads(Path(scratch, "trace.json").read_bytes())["traceEvents"]
    return summarize([event for event in events if event.get("cat") == "kernel"], calls, peaks)


def summarize(
    events: Sequence[dict[str, Any]], calls: Sequence[Workload], peaks: Peaks
) -> list[KernelTime]:
    """The kernels in a Chrome trace of `CALLS` calls, in the order of their first launch."""
    if not events:
        raise CutlassError("The profiler saw no kernel. Check that CUPTI is allowed on this GPU.")
    events = sorted(events, key=lambda event: event["ts"])
    found = [_OURS.search(event["name"]) for event in events]
    ours = [n for n, match in enumerate(found) if match and match[1] not in _SIDE_KERNELS]
    # If the trace lost a launch, names would land on the wrong kernels.
    is_whole = len(ours) == CALLS * len(calls)
    workloads = dict(zip(ours, itertools.cycle(calls))) if is_whole else {}

    samples = defaultdict(list)
    previous_end = events[0]["ts"]
    for number, event in enumerate(events):
        end = max(event["ts"] + event["dur"], previous_end)
        if workload := workloads.get(number):
            key: tuple[str, float | None] = workload.describe(), peaks.floor_us(workload)
        else:
            key = re.sub(r"^void |\w+::|\([^()]*\)$", "", event["name"])[:_NAME_WIDTH], None
        samples[key].append((event["dur"], end - previous_end))
        previous_end = end
    kernels = []
    for (name, floor), rows in samples.items():
        runs, costs = map(statistics.median, zip(*rows, strict=True))
        kernels.append(KernelTime(name, len(rows) / CALLS, runs, costs, floor))
    return kernels


def format_kernels(kernels: Sequence[KernelTime]) -> str:
    total = sum(kernel.launches * kernel.costs_us for kernel in kernels)
    lines = ["launches  runs us  costs us  floor us  share  kernel"]
    for k in kernels:
        floor = "" if k.floor_us is None else f"{k.floor_us:.1f}"
        lines.append(
            f"{k.launches:8.3g} {k.runs_us:8.1f} {k.costs_us:9.1f} {floor:>9} "
            f"{k.launches * k.costs_us / total:6.1%}  {k.name}"
        )
    least = sum(kernel.launches * (kernel.floor_us or 0) for kernel in kernels)
    return "\n".join([*lines, f"in all: {total:.0f} us, over a floor of {least:.0f} us"])

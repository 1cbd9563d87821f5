"""Where a call's time goes, kernel by kernel.

Dependent launches overlap, so the kernels' own times add up to more than the call. What a kernel
costs is the time from the end of the one before it to its own end.
"""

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

from ..errors import CutlassError
from .engines import Engine

CALLS = 5
_NAME_WIDTH = 110


@dataclass(frozen=True)
class KernelTime:
    """The medians, in microseconds, of one kernel's launches with one grid after one neighbour."""

    name: str
    grid: str
    launches: float
    runs_us: float
    start_to_start_us: float
    end_to_end_us: float


def profile_kernels(engine: Engine) -> list[KernelTime]:
    engine()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(CALLS):
            engine()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(f"{scratch}/trace.json")
        events = json.loads(Path(scratch, "trace.json").read_bytes())["traceEvents"]
    return summarize([event for event in events if event.get("cat") == "kernel"], CALLS)


def summarize(events: Sequence[dict[str, Any]], calls: int) -> list[KernelTime]:
    """The kernels of a Chrome trace of several calls, in the order of their first launch."""
    if not events:
        raise CutlassError("The profiler saw no kernel. Check that CUPTI is allowed on this GPU.")
    events = sorted(events, key=lambda event: event["ts"])
    samples = defaultdict(list)
    for index, event in enumerate(events):
        before, after = events[index - 1], events[(index + 1) % len(events)]
        start, end = event["ts"], event["ts"] + event["dur"]
        gap = (after["ts"] if index + 1 < len(events) else end) - start
        cost = end - (before["ts"] + before["dur"] if index else start)
        grid = "x".join(map(str, event["args"].get("grid", ())))
        samples[event["name"], grid, before["name"]].append((event["dur"], gap, cost))
    return [
        KernelTime(
            name, grid, len(times) / calls, *map(statistics.median, zip(*times, strict=True))
        )
        for (name, grid, _), times in samples.items()
    ]


def format_kernels(kernels: Sequence[KernelTime]) -> str:
    total = sum(kernel.launches * kernel.end_to_end_us for kernel in kernels)
    lines = [f"launches  runs us  start-start  end-end  share  {'grid':12} kernel"]
    for k in kernels:
        name = re.sub(r"^void |\w+::|\([^()]*\)$", "", k.name)[:_NAME_WIDTH]
        share = k.launches * k.end_to_end_us / total
        lines.append(
            f"{k.launches:8.3g} {k.runs_us:8.1f} {k.start_to_start_us:12.1f} "
            f"{k.end_to_end_us:8.1f} {share:6.1%}  {k.grid:12} {name}"
        )
    return "\n".join([*lines, f"in all: {total:.0f} us"])

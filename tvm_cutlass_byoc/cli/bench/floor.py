"""The least time in which this GPU could do a kernel's arithmetic, and fetch its operands."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import tvm

from ...compiling import Params, as_compiled
from ...options import Options
from ...runtime.manifest import Recipe
from ...workloads import View, Workload
from ...workloads.dtypes import DTYPES
from ...workloads.sizes import ZERO

_SIDE = 8192


@dataclass(frozen=True)
class Peaks:
    flops: float  # The rate is for 16-bit operands, in a second.
    bytes: float  # From memory, a second.
    l2_bytes: int

    @classmethod
    def measure(cls) -> "Peaks":
        """On zeros, which draw the least power, and so run at the highest clock."""
        matrix = torch.zeros(_SIDE, _SIDE, dtype=torch.float16, device="cuda")
        return cls(
            2 * _SIDE**3 / _seconds(lambda: matrix @ matrix.T),
            2 * matrix.nbytes / _seconds(matrix.clone),
            torch.cuda.get_device_properties().L2_cache_size,
        )

    def floor_us(self, workload: Workload) -> float:
        """Weights come from memory. So do activations, as far as L2 cannot hold them."""
        buffers = workload.signature.buffers
        tables = {s.view for tree in workload.trees.values() for s in tree.sources if s.indices}
        views = {*workload.inputs, *workload.written} - tables
        weights = sum(_bytes(view) for view in views if buffers[view.buffer].constant)
        spilled = max(sum(map(_bytes, views)) - weights - self.l2_bytes, 0)
        rate = self.flops * 2 / DTYPES[workload.inputs[0].dtype].bytes
        return 1e6 * max(workload.flops / rate, (weights + spilled) / self.bytes)


def calls_of(
    mod: tvm.IRModule,
    params: Params,
    options: Mapping[str, Any],
    sizes: Mapping[str, int],
    recipe: Recipe | None = None,
) -> list[Workload]:
    """What a compiled model launches, in order, when its dynamic dimensions have these sizes."""
    program = as_compiled(mod, params, Options.parse({**options, "tune": False}), recipe=recipe)
    symbols = (symbol for call in program.calls() for symbol in call.workload.signature.symbols)
    if any(symbol.name not in sizes for symbol in symbols):
        return []  # A size such as `n + 1` has no value here.
    return [workload for workload, _ in program.launches("main", sizes)]


def _bytes(view: View) -> int:
    axes = zip(view.shape, view.strides, strict=True)
    count = math.prod(size.coefficient for size, stride in axes if stride != ZERO)
    return count * DTYPES[view.dtype].bytes


def _seconds(work: Callable[[], object]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for event in events:
        work()
        event.record()
    torch.cuda.synchronize()
    return 1e-3 * min(map(torch.cuda.Event.elapsed_time, events, events[1:]))

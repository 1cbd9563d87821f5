"""TVM's own CUDA pipeline, for whatever is not offloaded."""

from typing import Any

import tvm
from tvm.relax.backend.cuda import pipeline
from tvm.s_tir import dlight


def without_gemv(target: tvm.target.Target) -> tvm.transform.Pass:
    """DLight's GEMV rule is left out, and its rules for reductions take those loops.

    It writes past the end of a result whose rows do not fill a block, and crashes on a running sum.
    """
    *fusion, scheduling = pipeline.legalize_passes(target)
    rules = (_Yielding(r) for r in scheduling.rules if not isinstance(r, dlight.gpu.GEMV))
    return tvm.transform.Sequential(
        [
            *pipeline.library_dispatch_passes(target),
            *fusion,
            dlight.ApplyDefaultSchedule(*rules),
            *pipeline.dataflow_lower_passes(target),
            *pipeline.finalize_passes(target),
        ]
    )


class _Yielding(dlight.ScheduleRule):
    """DLight's rules assert on loops that they do not expect. The next rule then takes those."""

    def __init__(self, rule: dlight.ScheduleRule) -> None:
        self._rule = rule

    def apply(self, function: Any, target: tvm.target.Target, tunable: bool) -> Any:
        try:
            return self._rule.apply(function, target, tunable)
        except (AssertionError, tvm.s_tir.ScheduleError):
            return None

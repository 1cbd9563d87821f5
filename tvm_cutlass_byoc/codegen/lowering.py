"""TVM's own CUDA pipeline, for whatever is not offloaded."""

from typing import Any

import tvm
from tvm.relax.backend.cuda import pipeline
from tvm.s_tir import dlight


class _Declining(dlight.ScheduleRule):
    """DLight's rules fail on some loops that they accept, as GEMV does on a running sum.

    The next rule then gets its turn, down to the fallback that schedules anything.
    """

    def __init__(self, rule: dlight.ScheduleRule) -> None:
        self._rule = rule

    def apply(self, func: Any, target: tvm.target.Target, tunable: bool) -> Any:
        try:
            return self._rule.apply(func, target, tunable)
        except (ValueError, AssertionError, RuntimeError):
            return None


def fusion_passes(target: tvm.target.Target) -> list[tvm.transform.Pass]:
    return [*pipeline.library_dispatch_passes(target), *pipeline.legalize_passes(target)[:-1]]


def scheduling_pass(target: tvm.target.Target) -> Any:
    *rules, fallback = pipeline.legalize_passes(target)[-1].rules
    return dlight.ApplyDefaultSchedule(*map(_Declining, rules), fallback)


def whole_pipeline(target: tvm.target.Target) -> tvm.transform.Pass:
    lowering = [*pipeline.dataflow_lower_passes(target), *pipeline.finalize_passes(target)]
    return tvm.transform.Sequential([*fusion_passes(target), scheduling_pass(target), *lowering])

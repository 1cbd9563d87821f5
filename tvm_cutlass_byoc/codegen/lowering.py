"""TVM's own CUDA pipeline, for whatever is not offloaded."""

import tvm
from tvm.relax.backend.cuda import pipeline
from tvm.s_tir import dlight


def without_gemv(target: tvm.target.Target) -> tvm.transform.Pass:
    """DLight's GEMV rule is left out, and its rules for reductions take those loops.

    It writes past the end of a result whose rows do not fill a block, and crashes on a running sum.
    """
    *fusion, scheduling = pipeline.legalize_passes(target)
    rules = (rule for rule in scheduling.rules if not isinstance(rule, dlight.gpu.GEMV))
    return tvm.transform.Sequential(
        [
            *pipeline.library_dispatch_passes(target),
            *fusion,
            dlight.ApplyDefaultSchedule(*rules),
            *pipeline.dataflow_lower_passes(target),
            *pipeline.finalize_passes(target),
        ]
    )

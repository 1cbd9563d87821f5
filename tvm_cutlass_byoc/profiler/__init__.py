"""Chooses each call's kernels: from a log, by timing, or by the cost model."""

from ..passes import Program
from .search import Outcome, Search, plan_all


def choose_kernels(program: Program) -> Search:
    """Gives each workload its plan."""
    workloads = list(dict.fromkeys(call.workload for call in program.calls()))
    search = Search(workloads, program.options)
    # What runs once at load must not sway the choice for what runs at every call.
    # Nor do the calls of several functions run one after the other.
    if "main" in program.functions:
        search.run(program.calls("main"))
    else:
        search.run(program.calls() if len(program.functions) == 1 else [])
    program.plans = {workload: search.plan(workload) for workload in workloads}
    return search

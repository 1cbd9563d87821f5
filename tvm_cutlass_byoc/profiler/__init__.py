"""Chooses each partition's kernels: from a log, by timing, or by the cost model."""

import tvm

from ..options import Options
from ..patterns import num_cutlass_partitions, partitions, read_workload
from ..patterns.partitions import CONFIG
from .chain import chain_of
from .search import Outcome, Search

__all__ = ["Outcome", "tune", "tune_with_outcomes"]


def tune(mod: tvm.IRModule, options: Options) -> tuple[tvm.IRModule, int]:
    """The module with a plan on each partition, and the number of offloaded calls."""
    return tune_with_outcomes(mod, options)[0], num_cutlass_partitions(mod)


def tune_with_outcomes(mod: tvm.IRModule, options: Options) -> tuple[tvm.IRModule, list[Outcome]]:
    workloads = {name: read_workload(function) for name, function in partitions(mod)}
    search = Search(list(workloads.values()), options)
    search.run(chain_of(mod, workloads))
    tuned = mod.clone()
    for name, workload in workloads.items():
        tuned[name] = mod[name].with_attr(CONFIG, search.plan(workload).to_text())
    return tuned, search.outcomes()

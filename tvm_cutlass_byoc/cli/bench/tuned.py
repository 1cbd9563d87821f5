"""A static model as TVM builds it with MetaSchedule, and with DLight wherever that is faster."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm.relax.backend.cuda.pipeline import legalize_passes
from tvm.s_tir import meta_schedule as ms

from ...backend import library
from ...backend.patches import import_tensor_cores
from ...passes.lifting import with_weights_lifted
from .learned_cost import learned_cost_model
from .stock import with_wide_sums
from .trials import Builder, agree, local_runner, mean_seconds, time_each, without_storage_rewrite

_TRIALS_A_ROUND, _POPULATION = 32, 256
_FAILED = 1e9  # MetaSchedule records a failure as more seconds than this.
_LEAST_SHARE = 0.02  # A kernel with less of the model's time under DLight gets no trials.


@dataclass(frozen=True)
class Tuning:
    trials: int  # The count covers this model's kernels, with earlier runs.
    trials_run: int  # The others did not build, or crashed.
    minutes: float  # The time is this run's alone.
    cost_model: str
    kernels_tuned: int
    kernels_won: int  # These kernels have a right schedule that beat DLight's.

    def __str__(self) -> str:
        return (
            f"{self.trials} trials of MetaSchedule, of which {self.trials_run} ran, guided by "
            f"{self.cost_model}; this run took {self.minutes:.1f} minutes; it beat DLight on "
            f"{self.kernels_won} of {self.kernels_tuned} kernels"
        )


def build_tuned(mod: tvm.IRModule, sm: int, path: Path, database: Path, trials: int) -> Tuning:
    """Tunes until `database` holds `trials` of this model's kernels. Equal layers are one task."""
    start, target = time.monotonic(), library.cuda_target(sm)
    import_tensor_cores()
    *fuse, dlight = legalize_passes(target)
    with target:
        mod = tvm.transform.Sequential(fuse)(with_weights_lifted(with_wide_sums(mod)))
        served = mod.clone()
        del served["prepare_weights"]
        served = tvm.relax.transform.DeadCodeElimination()(served)
        tasks = ms.relax_integration.extract_tasks(served, target)
        defaults = {task: dlight(task.dispatched[0].clone()) for task in tasks}

    builder, runner = Builder(sm), local_runner()
    timed = time_each(list(defaults.values()), target, builder, runner)
    seconds = dict(zip(tasks, timed, strict=True))
    total = sum(task.weight * each for task, each in seconds.items() if each < math.inf)
    tasks = [task for task in tasks if task.weight * seconds[task] >= _LEAST_SHARE * total]

    database.mkdir(parents=True, exist_ok=True)
    records = ms.database.JSONDatabase(work_dir=str(database))
    name, cost_model = learned_cost_model()
    own = [records.commit_workload(task.dispatched[0]) for task in tasks]

    def own_records() -> list[Any]:
        """Other models may share the database."""
        return [r for r in records.get_all_tuning_records() if any(map(r.workload.same_as, own))]

    if (missing := trials - len(own_records())) > 0:
        strategy = ms.search_strategy.EvolutionarySearch(population_size=_POPULATION)
        contexts, weights = ms.relax_integration.extracted_tasks_to_tune_contexts(
            tasks, str(database), strategy=strategy, num_threads="logical"
        )
        _recall(cost_model, contexts, records)
        ms.tune.tune_tasks(
            tasks=contexts,
            task_weights=weights,
            work_dir=str(database),
            max_trials_global=missing,
            num_trials_per_iter=min(_TRIALS_A_ROUND, math.ceil(missing / len(tasks))),
            builder=builder,
            runner=runner,
            database=records,
            cost_model=cost_model,
        )

    winners = ms.database.MemoryDatabase()
    for task in tasks:
        for record in _fastest_first(records, task.dispatched[0]):
            if mean_seconds(record) >= min(seconds[task], _FAILED):
                break
            schedule = record.as_measure_candidate().sch.mod
            # Where DLight has no schedule that runs, only the model's outputs can be checked.
            if seconds[task] >= _FAILED or agree(schedule, defaults[task], target, builder):
                winners.commit_workload(task.dispatched[0])
                winners.commit_tuning_record(record)
                break
    with target, winners:
        mod = tvm.relax.transform.MetaScheduleApplyDatabase()(mod)
    with without_storage_rewrite():
        library.export(library.build_executable(mod, sm, stock=True), path)
    ran = sum(mean_seconds(record) < _FAILED for record in own_records())
    minutes = (time.monotonic() - start) / 60
    return Tuning(len(own_records()), ran, minutes, name, len(tasks), len(winners))


def _fastest_first(records: Any, mod: tvm.IRModule) -> Sequence[Any]:
    return records.get_top_k(records.commit_workload(mod), len(records))


def _recall(cost_model: Any, contexts: Sequence[Any], records: Any) -> None:
    """A resumed search starts with what the earlier trials taught."""
    for context in contexts:
        if known := _fastest_first(records, context.mod):
            results = [ms.runner.RunnerResult(record.run_secs, None) for record in known]
            cost_model.update(context, [r.as_measure_candidate() for r in known], results)

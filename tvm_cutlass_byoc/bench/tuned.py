"""A static model as TVM builds it with MetaSchedule, and with DLight wherever that is faster."""

import functools
import math
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.relax.backend.cuda.pipeline import legalize_passes
from tvm.s_tir import meta_schedule as ms

from ..codegen import library
from ..codegen.tvm_kernels import as_machine_code
from ..deploy.lifting import lift_weights
from ..runtime.device import load_tvm_cuda
from .learned_cost import learned_cost_model
from .stock import register_tensor_cores, with_wide_sums

_TRIALS_A_ROUND, _POPULATION = 32, 256
_FAILED = 1e9  # MetaSchedule records a failure as more seconds than this.
_LEAST_SHARE = 0.02  # Of the model's time under DLight. Smaller kernels get no trials.


@dataclass(frozen=True)
class Tuning:
    trials: int  # In the database, earlier runs' included.
    trials_run: int  # The others did not build, or crashed.
    minutes: float  # Of this run.
    cost_model: str
    kernels_tuned: int
    kernels_won: int  # Those whose best schedule beat DLight's.

    def __str__(self) -> str:
        return (
            f"{self.trials} trials of MetaSchedule, of which {self.trials_run} ran, guided by "
            f"{self.cost_model}; this run took {self.minutes:.1f} minutes; it beat DLight on "
            f"{self.kernels_won} of {self.kernels_tuned} kernels"
        )


def build_tuned(mod: tvm.IRModule, sm: int, path: Path, database: Path, trials: int) -> Tuning:
    """Tunes until the folder `database` holds `trials`. Equal layers are one task."""
    start, target = time.monotonic(), library.cuda_target(sm)
    register_tensor_cores()
    *fuse, dlight = legalize_passes(target)
    with target:
        mod = tvm.transform.Sequential(fuse)(lift_weights(with_wide_sums(mod), transpose=False))
        served = tvm.relax.transform.DeadCodeElimination()(_without(mod, "prepare_weights"))
        tasks = ms.relax_integration.extract_tasks(served, target)
        defaults = [dlight(task.dispatched[0].clone()) for task in tasks]

    builder, runner = _Builder(sm), _runner()
    seconds = dict(zip(tasks, _time(defaults, target, builder, runner), strict=True))
    total = sum(task.weight * each for task, each in seconds.items() if each < math.inf)
    tasks = [task for task in tasks if task.weight * seconds[task] >= _LEAST_SHARE * total]

    database.mkdir(parents=True, exist_ok=True)
    records = ms.database.JSONDatabase(work_dir=str(database))
    name, cost_model = learned_cost_model()
    if (missing := trials - len(records)) > 0:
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
        best = records.query_tuning_record(task.dispatched[0], target, task.task_name)
        if best and _mean(best) < seconds[task]:
            winners.commit_workload(task.dispatched[0])
            winners.commit_tuning_record(best)
    with target, winners:
        mod = tvm.relax.transform.MetaScheduleApplyDatabase()(mod)
    with _without_storage_rewrite():
        library.export(library.build_executable(mod, sm, stock=True), path)
    ran = sum(_mean(record) < _FAILED for record in records.get_all_tuning_records())
    minutes = (time.monotonic() - start) / 60
    return Tuning(len(records), ran, minutes, name, len(tasks), len(winners))


def _without_storage_rewrite() -> tvm.transform.PassContext:
    """That pass gives an fp16 tile's memory to fp32 sums, and the schedule then fails to lower.

    A later pass still shares the memory. `tirx.merge_static_smem` would break every reduction.
    """
    return tvm.transform.PassContext(opt_level=3, config={"tirx.disable_storage_rewrite": True})


def _without(mod: tvm.IRModule, name: str) -> tvm.IRModule:
    mod = mod.clone()
    del mod[name]
    return mod


def _recall(cost_model: Any, contexts: Sequence[Any], records: Any) -> None:
    """A resumed search starts with what the earlier trials taught."""
    for context in contexts:
        if known := records.get_top_k(records.commit_workload(context.mod), len(records)):
            results = [ms.runner.RunnerResult(record.run_secs, None) for record in known]
            cost_model.update(context, [r.as_measure_candidate() for r in known], results)


@derived_object
class _Builder(ms.builder.PyBuilder):
    """In threads. TVM's own builder starts processes at each round, which import for a minute."""

    def __init__(self, sm: int) -> None:
        super().__init__()
        self._sm = sm

    def build(self, inputs: Sequence[Any]) -> list[Any]:
        def build_one(given: Any) -> Any:
            local = ms.builder.local_builder
            try:
                with _without_storage_rewrite():
                    built = local.default_build(given.mod, given.target, None)
                # Linked here, in parallel, and not by the runner. MetaSchedule removes the folder.
                built.export_library(path := f"{tempfile.mkdtemp()}/trial.so")
                return ms.builder.BuilderResult(path, None)
            except Exception as error:  # Random schedules break the compiler in many ways.
                return ms.builder.BuilderResult(None, str(error))

        with as_machine_code(self._sm), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(build_one, inputs))


def _runner() -> Any:
    return ms.runner.LocalRunner(
        evaluator_config=ms.runner.EvaluatorConfig(number=3, repeat=1, min_repeat_ms=10),
        f_alloc_argument=_arguments,
        initializer=load_tvm_cuda,
    )


def _arguments(device: Any, described: Sequence[Any], _repeats: int) -> list[list[Any]]:
    pairs = ((dtype, tuple(shape)) for _, dtype, shape in described)
    return [[tvm.runtime.tensor(_random_array(*pair), device) for pair in pairs]]


@functools.cache
def _random_array(dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """Integers are zeros, because they may be indices."""
    return np.asarray(np.random.default_rng(0).random(shape, "float32") * ("float" in dtype), dtype)


def _time(mods: Sequence[tvm.IRModule], target: Any, builder: Any, runner: Any) -> list[float]:
    built = builder.build([ms.builder.BuilderInput(mod, target) for mod in mods])
    seconds = []
    for mod, result in zip(mods, built, strict=True):
        if result.artifact_path is None:
            seconds.append(math.inf)
            continue
        arguments = ms.arg_info.ArgInfo.from_entry_func(mod)
        (timed,) = runner.run([ms.runner.RunnerInput(result.artifact_path, "cuda", arguments)])
        ms.utils.remove_build_dir(result.artifact_path)
        seconds.append(_mean(timed.result()))
    return seconds


def _mean(timed: Any) -> float:
    return float(np.mean([float(each) for each in timed.run_secs or [math.inf]]))

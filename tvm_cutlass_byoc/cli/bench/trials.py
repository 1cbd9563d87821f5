"""Builds, times and checks the schedules that MetaSchedule tries."""

import functools
import math
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ...backend.patches import import_tensor_cores
from ...backend.tvm_kernels import as_machine_code
from ...codegen.toolchain.processes import tool_pool
from ...runtime.device import load_tvm_cuda

_TOLERANCE = 2e-2  # Relative, in the L2 norm. Sums in another order stay well within it.


def without_storage_rewrite() -> tvm.transform.PassContext:
    """StorageRewrite gives an fp16 tile's memory to fp32 sums, which then fail to lower.

    A later pass still shares the memory. `tirx.merge_static_smem` would break every reduction.
    """
    return tvm.transform.PassContext(opt_level=3, config={"tirx.disable_storage_rewrite": True})


@derived_object
class Builder(ms.builder.PyBuilder):
    """In threads. TVM's own builder starts processes at each round, which import for a minute."""

    def __init__(self, sm: int) -> None:
        super().__init__()
        import_tensor_cores()
        self._sm = sm

    def build(self, inputs: Sequence[Any]) -> list[Any]:
        def build_one(given: Any) -> Any:
            local = ms.builder.local_builder
            try:
                with without_storage_rewrite():
                    built = local.default_build(given.mod, given.target, None)
                # Linked here, in parallel, and not by the runner. MetaSchedule removes the folder.
                built.export_library(path := f"{tempfile.mkdtemp()}/trial.so")
                return ms.builder.BuilderResult(path, None)
            except Exception as error:  # Random schedules break the compiler in many ways.
                return ms.builder.BuilderResult(None, str(error))

        with as_machine_code(self._sm), tool_pool(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(build_one, inputs))


def local_runner() -> Any:
    return ms.runner.LocalRunner(
        evaluator_config=ms.runner.EvaluatorConfig(number=3, repeat=1, min_repeat_ms=10),
        f_alloc_argument=_arguments,
        initializer=load_tvm_cuda,
    )


def time_each(mods: Sequence[tvm.IRModule], target: Any, builder: Any, runner: Any) -> list[float]:
    built = builder.build([ms.builder.BuilderInput(mod, target) for mod in mods])
    seconds = []
    for mod, result in zip(mods, built, strict=True):
        if result.artifact_path is None:
            seconds.append(math.inf)
            continue
        arguments = ms.arg_info.ArgInfo.from_entry_func(mod)
        (timed,) = runner.run([ms.runner.RunnerInput(result.artifact_path, "cuda", arguments)])
        ms.utils.remove_build_dir(result.artifact_path)
        seconds.append(mean_seconds(timed.result()))
    return seconds


def mean_seconds(timed: Any) -> float:
    return float(np.mean([float(each) for each in timed.run_secs or [math.inf]]))


def agree(tried: tvm.IRModule, trusted: tvm.IRModule, target: Any, builder: Any) -> bool:
    """MetaSchedule never looks at a result, and some of its schedules compute a wrong one."""
    load_tvm_cuda()
    described = [each.as_json() for each in ms.arg_info.ArgInfo.from_entry_func(trusted)]
    results = []
    for built in builder.build([ms.builder.BuilderInput(mod, target) for mod in (tried, trusted)]):
        if built.artifact_path is None:
            return False
        (arguments,) = _arguments(tvm.cuda(), described, 1)
        tvm.runtime.load_module(built.artifact_path)(*arguments)
        ms.utils.remove_build_dir(built.artifact_path)
        results.append([np.nan_to_num(x.numpy().astype("float32")) for x in arguments])
    return all(
        np.linalg.norm(found - expected) <= _TOLERANCE * np.linalg.norm(expected)
        for found, expected in zip(*results, strict=True)
    )


def _arguments(device: Any, described: Sequence[Any], _repeats: int) -> list[list[Any]]:
    pairs = ((dtype, tuple(map(int, shape))) for _, dtype, shape in described)
    return [[tvm.runtime.tensor(_random_array(*pair), device) for pair in pairs]]


@functools.cache
def _random_array(dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """Floats are centered, or all long sums would look alike. Integers may be indices: zeros."""
    centered = np.random.default_rng(0).random(shape, "float32") - 0.5
    return np.asarray(centered * ("float" in dtype), dtype)

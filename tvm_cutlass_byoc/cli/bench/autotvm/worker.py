"""Tunes, builds and runs a Relay model. This is a script for the Python of an old TVM.

It imports nothing of ours, and keeps to Python 3.7. Each request is a line of JSON on its standard
input: a method of `Session`, and its arguments. Each reply is a line on its standard output:
"autotvm", then "result", "error" or "progress", and a value.
"""

from __future__ import annotations

import contextlib
import gzip
import importlib
import json
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any, Callable, Iterator  # noqa: UP035

LAST_TRIALS, OP_RUNS = 100, 20
BUILD_SECONDS, RUN_SECONDS, SAMPLE_MS = 120, 20, 30
TYPES = ("float16", "bfloat16", "float32", "float64", "int32")


def old(name: str) -> Any:
    """A module of the old TVM's Python, which the new one's type checker cannot know."""
    return importlib.import_module(name)


def rename_htanh(scope: Any = None) -> None:
    """TVM defines a function of that name, and so does CUDA 13."""

    def renamed(code: str, *_: Any) -> str:
        return code.replace("htanh", "tvm_htanh")

    old("tvm").register_func("tvm_callback_cuda_postproc", renamed, override=True)
    if scope is not None:  # As AutoTVM's own builders start.
        old("tvm.autotvm.env").reset_global_scope(scope)


def rewritten(mod: Any, pattern: Any, callback: Callable[[Any, Any, Any], Any]) -> Any:
    patterns = old("tvm.relay.dataflow_pattern")
    rule = patterns.DFPatternCallback(require_type=True, rewrite_once=True)
    rule.pattern, rule.callback = pattern, callback
    return old("tvm").IRModule.from_expr(patterns.rewrite(rule, mod["main"]))


def with_single_matrices(mod: Any) -> Any:
    """PyTorch's frontend repeats a weight for each sequence, and folding would store them all."""
    relay, pattern = old("tvm.relay"), old("tvm.relay.dataflow_pattern")

    def single(before: Any, call: Any, _: Any) -> Any:
        a, b = before.args
        given, repeated = b.args[0].args[0].checked_type.shape, b.checked_type.shape
        if list(map(str, given)) != list(map(str, repeated))[1:]:
            return call
        if str(a.checked_type.shape[0]) != str(repeated[0]):
            return call
        matrix = relay.expand_dims(call.args[1].args[0].args[0], 0)
        return relay.Call(call.op, [call.args[0], matrix], call.attrs)

    repeats = pattern.is_op("reshape")(pattern.is_op("broadcast_to")(pattern.wildcard()))
    return rewritten(mod, pattern.is_op("nn.batch_matmul")(pattern.wildcard(), repeats), single)


def for_tensor_cores(mod: Any) -> Any:
    """Spells each batched product as the tensor-core templates need it: B as [N, K], and a dense
    layer where all matrices of B are one weight."""
    relay, pattern = old("tvm.relay"), old("tvm.relay.dataflow_pattern")

    def respelt(before: Any, call: Any, _: Any) -> Any:
        (a, b), attrs = call.args, call.attrs
        weight = b.data.numpy() if isinstance(b, relay.Constant) else None
        a = relay.transpose(a, [0, 2, 1]) if attrs.transpose_a else a
        batch, rows, _ = shape = [int(size) for size in before.checked_type.shape]
        if weight is not None and len(weight) in (1, batch) and (weight == weight[:1]).all():
            matrix = relay.const((weight[0] if attrs.transpose_b else weight[0].T).copy())
            if int(before.args[0].checked_type.shape[0]) == batch:
                flat = relay.reshape(a, [batch * rows, -1])
                return relay.reshape(relay.nn.dense(flat, matrix, out_dtype=attrs.out_dtype), shape)
        b = b if attrs.transpose_b else relay.transpose(b, [0, 2, 1])
        return relay.nn.batch_matmul(a, b, attrs.out_dtype)

    product = pattern.is_op("nn.batch_matmul")(pattern.wildcard(), pattern.wildcard())
    return rewritten(mod, product, respelt)


def records_in(log: str) -> Iterator[Any]:
    """Ctrl-C may have torn a line."""
    lines = Path(log).read_text(encoding="utf-8-sig").splitlines() if Path(log).exists() else []
    for line in lines:
        with contextlib.suppress(ValueError, KeyError):
            yield from filter(None, [old("tvm.autotvm.record").decode(line)])


def least_seconds(records: list[Any]) -> float:
    costs = (result.costs for _, result in records if result.error_no == 0)
    return min((sum(each) / len(each) for each in costs), default=float("inf"))


def process_pool(size: int | None, timeout: int) -> Any:
    scope = old("tvm.autotvm").GLOBAL_SCOPE
    return old("tvm.contrib.popen_pool").PopenPoolExecutor(size, timeout, rename_htanh, (scope,))


def time_library(path: str, tensors: Any, kind: str) -> list[float]:
    """The seconds that a built trial takes, on random values."""
    tvm, random = old("tvm"), old("numpy").random.default_rng(0)
    library, device = tvm.runtime.load_module(path), tvm.device(kind, 0)
    arrays = (random.random(shape, "float32").astype(dtype) for shape, dtype in tensors)
    timer = library.time_evaluator(library.entry_name, device, 4, min_repeat_ms=SAMPLE_MS)
    return list(timer(*(tvm.nd.array(array, device) for array in arrays)).results)


class Runner:
    """Times AutoTVM's trials in one process, until a trial fails there.

    AutoTVM's own local runner listens on every interface, and starts CUDA anew for each trial.
    """

    def __init__(self) -> None:
        self._pool = process_pool(1, RUN_SECONDS)

    def set_task(self, task: Any) -> None:
        self._target = task.target

    def get_build_kwargs(self) -> dict[str, Any]:
        if "cuda" not in self._target.keys:
            return {"checks": {}}
        device = old("tvm").cuda()
        limits = {f"max_thread_{a}": n for a, n in zip("xyz", device.max_thread_dimensions)}  # noqa: B905
        for name in ("max_shared_memory_per_block", "max_threads_per_block"):
            limits[name] = getattr(device, name)
        return {"checks": {"gpu": limits}}

    def run(self, _: Any, builds: list[Any]) -> list[Any]:
        """A build that failed is its own result."""
        return [self._time(each) if hasattr(each, "filename") else each for each in builds]

    def _time(self, build: Any) -> Any:
        measure, start = old("tvm.autotvm.measure"), time.time()
        arguments = build.filename, build.arg_info, self._target.kind.name
        job = self._pool.submit(time_library, *arguments)
        try:
            costs, error = job.result(), measure.MeasureErrorNo.NO_ERROR
        except Exception as failure:  # CUDA's errors outlast a trial, so the process goes too.
            costs, error = (traceback.format_exc(), failure), measure.MeasureErrorNo.RUNTIME_DEVICE
            self._pool = process_pool(1, RUN_SECONDS)
        end = time.time()
        return measure.MeasureResult(costs, error, end - start + build.time_cost, end)


class Session:
    def __init__(self, progress: Callable[[int], None]) -> None:
        self._progress = progress

    def version(self) -> str:
        old("tvm.relay"), old("tvm.autotvm")
        return str(old("tvm").__version__)

    def read(
        self,
        module: str,
        params: str | None,
        inputs: str,
        names: list[str],
        dtype: str | None,
        target: str,
    ) -> int:
        """Makes the model static at the inputs' shapes. Returns the number of its tasks."""
        tvm, relay = old("tvm"), old("tvm.relay")
        rename_htanh()
        saved = Path(module).read_bytes()
        loaded = tvm.ir.load_json(
            (gzip.decompress(saved) if saved[:2] == b"\x1f\x8b" else saved).decode("utf-8-sig")
        )
        mod = loaded if isinstance(loaded, tvm.IRModule) else tvm.IRModule.from_expr(loaded)
        main = relay.transform.InferType()(mod)["main"]
        weights = dict(relay.load_param_dict(Path(params).read_bytes())) if params else {}
        arrays, bound = dict(zip(names, old("numpy").load(inputs).values())), {}  # noqa: B905
        self._inputs = {}
        for var in main.params:
            name, kind = var.name_hint, var.checked_type.dtype
            if name in arrays:
                self._inputs[name] = arrays[name].astype(kind)
                bound[var] = relay.var(name, shape=arrays[name].shape, dtype=kind)
            elif name in weights:
                bound[var] = relay.const(weights[name])
        body = relay.bind(main.body, bound)
        mod["main"] = relay.Function(relay.analysis.free_vars(body), body)
        passes = relay.transform
        steps = [passes.InferType(), passes.DynamicToStatic(), passes.FoldConstant()]
        if dtype in ("float16", "bfloat16"):
            steps += [
                passes.SimplifyInference(),
                passes.ToMixedPrecision(dtype),
                passes.FoldConstant(),
            ]
        with tvm.transform.PassContext(opt_level=3):
            self._mod = for_tensor_cores(tvm.transform.Sequential(steps)(with_single_matrices(mod)))
        self._target = tvm.target.Target(target, host="llvm")
        tasks = old("tvm.autotvm").task.extract_from_program(self._mod, {}, self._target)
        # Where a product has a template for tensor cores, its others cannot win.
        fast = [task.args for task in tasks if "tensorcore" in task.name]
        self._tasks = [task for task in tasks if "tensorcore" in task.name or task.args not in fast]
        return len(self._tasks)

    def tune(self, log: str, trials: int) -> None:
        """Until the log holds that many trials of each task."""
        autotvm = old("tvm.autotvm")
        builder = autotvm.LocalBuilder(BUILD_SECONDS, do_fork=True)
        builder.executor = process_pool(os.cpu_count(), BUILD_SECONDS)
        measure = {"builder": builder, "runner": Runner()}
        with Path(log).open("a", buffering=1) as file:
            file.write("\n")  # Ends any torn line.
            for task, records in self._by_task(log):
                self._progress(min(len(records), trials))
                if len(records) >= min(trials, len(task.config_space)):
                    continue
                # Its default features lower each config that annealing visits, which is most.
                tuner = autotvm.tuner.XGBTuner(task, feature_type="knob")
                earlier = [
                    autotvm.MeasureInput(task.target, task, each.config) for each, _ in records
                ]
                autotvm.GLOBAL_SCOPE.in_tuning = True
                tuner.update(earlier, [result for _, result in records])
                callbacks = [
                    autotvm.callback.log_to_file(file),
                    lambda _, done, __: self._progress(len(done)),
                ]
                tuner.tune(trials - len(records), measure, callbacks=callbacks)

    def build(self, log: str) -> dict[str, Any]:
        tvm, found = old("tvm"), self._by_task(log)
        history = old("tvm.autotvm").apply_history_best(list(records_in(log)))
        with history, tvm.transform.PassContext(opt_level=3):
            self._library = old("tvm.relay").build(self._mod, self._target)
        self._device = tvm.device(self._target.kind.name, 0)
        has_graph = "cuda" in self._target.keys and bool(
            tvm.get_global_func("tvm.graph_executor_cuda_graph.create", True)
        )
        executor = "cuda_graph.cuda_graph_executor" if has_graph else "graph_executor"
        self._model = self._loaded(executor)
        self._model.run()  # With a CUDA graph, the first call captures it.

        pairs = [(least_seconds(each[:-LAST_TRIALS]), least_seconds(each)) for _, each in found]
        tuned = [pair for pair in pairs if pair[0] < float("inf")]
        before, after = (sum(pair[n] for pair in tuned) for n in (0, 1))
        return {
            "fewest_trials": min((len(records) for _, records in found), default=0),
            "untuned_tasks": sum(best == float("inf") for _, best in pairs),
            "last_gain": before / after - 1 if tuned else None,
            "sums": sorted({str(x) for task in self._tasks for x in task.args if str(x) in TYPES}),
            "has_cuda_graph": has_graph,
        }

    def time_ms(self) -> float:
        start = time.perf_counter()
        self._model.run()
        self._device.sync()
        return 1e3 * (time.perf_counter() - start)

    def save_outputs(self, path: str) -> None:
        self.time_ms()
        outputs = map(self._model.get_output, range(self._model.get_num_outputs()))
        old("numpy").savez(path, *(each.numpy() for each in outputs))

    def times_by_op(self) -> list[tuple[str, int, float]]:
        """Each fused op's name, launches and milliseconds in all, when it is timed alone."""
        seconds = self._loaded("debugger.debug_executor").run_individual(OP_RUNS)
        times: dict[str, list[float]] = {}
        for node, (each,) in zip(json.loads(self._library.get_graph_json())["nodes"], seconds):  # noqa: B905
            if node["op"] == "tvm_op" and node["attrs"]["func_name"] != "__nop":
                name = node["attrs"]["func_name"].partition("fused_")[2]
                times.setdefault(name, []).append(1e3 * each)
        return sorted(((k, len(ms), sum(ms)) for k, ms in times.items()), key=lambda op: -op[2])

    def _loaded(self, executor: str) -> Any:
        graph, code = self._library.get_graph_json(), self._library.get_lib()
        model = old(f"tvm.contrib.{executor}").create(graph, code, self._device)
        model.set_input(**self._library.get_params())
        read = {var.name_hint for var in self._mod["main"].params}
        model.set_input(**{name: x for name, x in self._inputs.items() if name in read})
        return model

    def _by_task(self, log: str) -> list[tuple[Any, list[Any]]]:
        kind = self._target.kind.name
        records = [each for each in records_in(log) if each[0].target.kind.name == kind]
        return [
            (task, [r for r in records if r[0].task.workload == task.workload])
            for task in self._tasks
        ]


def serve(make_session: Callable[[Callable[[int], None]], Any] = Session) -> None:
    # TVM, xgboost and nvcc all print. That goes to the standard error.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def reply(kind: str, value: Any) -> None:
        replies.write("\n" + json.dumps(["autotvm", kind, value]) + "\n")

    session = make_session(lambda count: reply("progress", count))
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply("result", getattr(session, method)(**arguments))
        except Exception as error:
            traceback.print_exc()
            last = str(error).strip().rpartition("\n")[2].strip()
            reply("error", f"{type(error).__name__}: {last}")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        serve()

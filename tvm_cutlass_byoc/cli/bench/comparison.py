"""Builds any imported model with each engine, and compares them on one random request."""

import argparse
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ...backend import library
from ...backend.manifest import signature
from ...backend.manifest.samples import modest_sizes, random_inputs
from ...backend.widening import widen
from ...checking.comparison import FLOAT8_LIMIT
from ...errors import CutlassError
from ...options import Options
from ...passes.lifting import with_weights_lifted
from ...pipeline import compile_model
from ...runtime.manifest import Manifest
from ...runtime.model import load
from .. import source
from . import engines, stock
from .autotvm import AutoTvmTuning, OldTvm
from .engines import Engine
from .floor import calls_of
from .kernels import KernelTime, profile_kernels
from .measure import Latency, relative_errors, time_interleaved
from .tuned import Tuning, build_tuned

OURS = "cutlass"
# Rounding leaves a deep model in bfloat16 an error of a few per cent.
MAX_ERROR = 0.1


@dataclass(frozen=True)
class Result:
    engine: str
    build_seconds: float | None = None
    timing: Latency | None = None
    # The worst relative L2 error of an output.
    error: float | None = None
    failure: str | None = None
    tuning: Tuning | AutoTvmTuning | None = None

    def checked(self, limit: float = MAX_ERROR) -> "Result":
        """A wrong engine fails, and its time does not count. A NaN is wrong too."""
        if self.error is None or self.error <= limit:
            return self
        return replace(self, timing=None, failure=f"its outputs have an error of {self.error:.1e}")


class Comparison:
    """A dynamic model is run at its upper bounds, for which the peers get a static build."""

    def __init__(self, arguments: argparse.Namespace, work: Path, old_tvm: OldTvm | None) -> None:
        """Every build goes into `work`."""
        options, model = source.build_options(arguments), source.import_model(arguments)
        self._trials, self._database, self._old_tvm = arguments.trials, arguments.database, old_tvm
        self._tunings: dict[str, Tuning | AutoTvmTuning] = {}
        self._mod, self._params, self._module = model.mod, model.params, model.module
        self._options, self._work, self._sm = options, work, Options.parse(options).sm
        main = signature.inputs_first(model.mod["main"], model.params)
        self._manifest = manifest = signature.describe(main, model.params, self._sm)
        self._sizes = sizes = {name: high for name, (_, high) in manifest.dimensions.items()}
        self._static = model.mod.clone()
        self._static["main"] = main.bind_symbolic_vars(sizes)
        self.inputs = engines.on_gpu(random_inputs(manifest, sizes))
        self.engines: dict[str, Engine] = {}

    def run(self, peers: Sequence[str]) -> list[Result]:
        if self._module is None and {"torch", "torch-compile"} & set(peers):
            raise CutlassError("PyTorch runs HuggingFace models only. Use --against tvm.")
        seconds, failures = {}, {}
        for name in (progress := tqdm([OURS, *peers], unit="engine", leave=False, disable=None)):
            progress.set_description(f"build {name}")
            start = time.perf_counter()
            try:
                self.engines[name] = self._build(name)
            except Exception as error:  # A peer may fail in any way, and must not lose the others.
                if name == OURS:
                    raise
                failures[name] = f"{type(error).__name__}: {error}".partition("\n")[0]
            seconds[name] = time.perf_counter() - start
        expected, timings = self._reference()(), time_interleaved(self.engines, rehearse=True)
        errors = {n: np.max(relative_errors(run(), expected)) for n, run in self.engines.items()}
        results = [
            Result(name, seconds[name], timings[name], float(error), None, self._tunings.get(name))
            for name, error in errors.items()
        ]
        results += [Result(name, failure=failure) for name, failure in failures.items()]
        limits = {OURS: FLOAT8_LIMIT} if self._options.get("quantize") else {}
        return [result.checked(limits.get(result.engine, MAX_ERROR)) for result in results]

    def profile(self) -> list[KernelTime]:
        recipe = Manifest.read(self._work / OURS).float8_recipe
        calls = calls_of(self._mod, self._params, self._options, self._sizes, recipe)
        return profile_kernels(self.engines[OURS], calls)

    def _build(self, name: str) -> Engine:
        if name == OURS:
            options = {"check": False, **self._options}  # Every engine's outputs are checked later.
            if options.get("quantize"):
                typical = random_inputs(self._manifest, modest_sizes(self._manifest))
                options["calibration"] = [typical]
            folder = compile_model(self._mod, self._params, self._work / name, **options)
            return functools.partial(load(folder), **self.inputs)
        if name == "tvm":
            stock.build_stock(self._static, self._sm, path := self._work / f"{name}.so")
            return self._on_plain_vm(path)
        if name == "tvm-tuned":
            path, search = self._work / f"{name}.so", (self._database, self._trials)
            self._tunings[name] = build_tuned(self._static, self._sm, path, *search)
            return self._on_plain_vm(path)
        if name == "autotvm" and self._old_tvm:
            inputs = random_inputs(self._manifest, self._sizes)
            self._tunings[name] = self._old_tvm.build(inputs, f"cuda -arch=sm_{self._sm}")
            return self._old_tvm
        build = {"torch": engines.torch_eager, "torch-compile": engines.torch_compile}[name]
        return build(self._module, self.inputs, self._manifest.outputs[0].dtype)

    def _reference(self) -> Engine:
        """PyTorch in fp32. Without a module, TVM's own kernels with every sum in fp32."""
        if self._module is not None:
            return engines.torch_eager(self._module, self.inputs, "float32")
        widened = with_weights_lifted(widen(self._static))
        library.export(library.build_executable(widened, self._sm), self._work / "reference.so")
        return self._on_plain_vm(self._work / "reference.so")

    def _on_plain_vm(self, path: Path) -> Engine:
        weights = [self._params[spec.name] for spec in self._manifest.weights]
        return engines.tvm_in_graph(path, weights, self.inputs)


def format_results(results: Sequence[Result]) -> str:
    ours = results[0].timing
    lines = [f"{'engine':14} median ms  spread ms  time/ours     error  build s"]
    for result in results:
        if (timing := result.timing) is None:
            lines.append(f"{result.engine:14} failed: {result.failure}")
            continue
        ratio = f"{timing.median_ms / ours.median_ms:.2f}" if ours else ""
        lines.append(
            f"{result.engine:14} {timing.median_ms:9.3f} {timing.spread_ms:10.3f} "
            f"{ratio:>10} {result.error:9.1e} {result.build_seconds:8.1f}"
        )
    lines += [f"{result.engine}: {result.tuning}" for result in results if result.tuning]
    return "\n".join(lines)

"""A Relay model under AutoTVM, in the user's own old TVM. worker.py runs there."""

import argparse
import json
import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ....errors import CutlassError
from ... import source

WORKER = Path(__file__).with_name("worker.py")
NEEDED = "Name with --old-python the Python of a TVM that has Relay, which is 0.19 or earlier."
_SECONDS_TO_EXIT = 10


@dataclass(frozen=True)
class RelayJob:
    python: str
    module: Path
    params: Path | None
    dtype: str | None  # What the model is converted to, if anything.
    log: Path
    trials: int  # For each task. With none, the log is only read.


@dataclass(frozen=True)
class AutoTvmTuning:
    version: str
    tasks: int
    fewest_trials: int  # The count is the least of any task, with earlier runs.
    untuned_tasks: int  # No schedule of these tasks ran.
    last_gain: float | None  # How much faster the last 100 trials made the tasks, as a share.
    sums: list[str]  # The types that its products sum in.
    has_cuda_graph: bool
    minutes: float  # The time is this run's alone.

    def __str__(self) -> str:
        gain = "" if self.last_gain is None else f", whose last 100 gained {self.last_gain:.1%}"
        graph = "in a" if self.has_cuda_graph else "with no"
        facts = (
            f"TVM {self.version}, {self.tasks} tasks of at least {self.fewest_trials} trials{gain}",
            f"{self.untuned_tasks} have no tuned schedule",
            f"it sums in {' and '.join(self.sums) or 'no product'}, {graph} CUDA graph",
            f"this run took {self.minutes:.1f} minutes",
        )
        return "; ".join(facts)


class OldTvm:
    """An engine in another process. Starting it checks that the Python has Relay."""

    def __init__(self, job: RelayJob, work: Path) -> None:
        self._job, self._work, self._errors = job, work, work / "autotvm.stderr"
        # Our own PYTHONPATH may lead to the new TVM. The old one would download logs.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        try:
            with self._errors.open("wb") as errors:
                self._process = subprocess.Popen(
                    [Path(job.python).expanduser(), WORKER],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    env=environment | {"TOPHUB_LOCATION": "NONE"},
                )
        except OSError as error:
            raise CutlassError(f"Cannot run {job.python}: {error.strerror}. {NEEDED}") from None
        try:
            self._version = self._ask("version")
        except CutlassError as error:
            self.close()
            raise CutlassError(f"{job.python} cannot import Relay. {error} {NEEDED}") from None

    def build(self, inputs: dict[str, np.ndarray], target: str) -> AutoTvmTuning:
        job, start = self._job, time.monotonic()
        np.savez(path := self._work / "inputs.npz", *inputs.values())
        files = {"module": str(job.module), "params": job.params and str(job.params)}
        tasks = self._ask(
            "read", **files, inputs=str(path), names=list(inputs), dtype=job.dtype, target=target
        )
        if job.trials:
            job.log.parent.mkdir(parents=True, exist_ok=True)
            with tqdm(desc="AutoTVM", total=tasks * job.trials, unit="trial", disable=None) as bar:
                self._ask("tune", bar, log=str(job.log), trials=job.trials)
        facts = self._ask("build", log=str(job.log))
        return AutoTvmTuning(self._version, tasks, **facts, minutes=(time.monotonic() - start) / 60)

    def __call__(self) -> list[np.ndarray]:
        self._ask("save_outputs", path=str(path := self._work / "outputs.npz"))
        with np.load(path) as arrays:
            return list(arrays.values())

    def time_ms(self) -> float:
        """The time of a call and a synchronize, by the worker's clock: without the pipe."""
        return float(self._ask("time_ms"))

    def times_by_op(self) -> list[tuple[str, int, float]]:
        """Each fused op's name, launches and milliseconds in all, slowest first."""
        return list(map(tuple, self._ask("times_by_op")))

    def close(self) -> None:
        try:
            self._process.communicate(timeout=_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _ask(self, method: str, bar: Any = None, /, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{json.dumps([method, arguments])}\n".encode())
        # A wrapper script, or Python's own start, may print before the worker takes the pipe over.
        for line in (line for line in self._process.stdout if line.startswith(b'["autotvm", ')):
            _, kind, value = json.loads(line)
            if kind == "result":
                return value
            if kind == "error":
                raise CutlassError(f"The old TVM says: {value}.")
            bar.update(value)
        last = self._errors.read_text(errors="replace").strip().rpartition("\n")[2]
        raise CutlassError(
            f"The old TVM ended with status {self._process.wait()}: {last or 'no message'}."
        )


def start_old_tvm(arguments: argparse.Namespace, work: Path) -> OldTvm:
    if source.kind_of(arguments) != source.RELAY:
        raise CutlassError("AutoTVM runs Relay alone. Name a Relay .json file, and its --params.")
    if not arguments.old_python:
        raise CutlassError(f"No TVM that installs today has AutoTVM. {NEEDED}")
    given = arguments.autotvm_log and arguments.autotvm_log.expanduser()
    if given and not given.is_file():
        raise CutlassError(f"There is no log {given}. Without --autotvm-log, one is tuned.")
    log, trials = (given, 0) if given else (arguments.database / "autotvm.log", arguments.trials)
    files = Path(arguments.model).expanduser(), arguments.params and arguments.params.expanduser()
    return OldTvm(RelayJob(arguments.old_python, *files, arguments.dtype, log, trials), work)

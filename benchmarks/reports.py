"""The rows of a benchmark, and the running of the jobs that yield them."""

import json
import os
import statistics
import sys
import time
import traceback
from pathlib import Path

import torch

from benchmarks.workers import Failure, Worker
from tvm_cutlass_byoc.runtime.device import gpu_info

MIB = 1 << 20


def row(name, value, unit="", at_least=None, at_most=None, **details):
    fields = {"name": name, "value": float(value), "unit": unit, **details}
    if at_least is not None:
        fields |= {"bar": f"at least {at_least}", "passed": bool(value >= at_least)}
    if at_most is not None:
        fields |= {"bar": f"at most {at_most}", "passed": bool(value <= at_most)}
    return fields


def add_common_arguments(parser, work, timeout=1200, case_timeout=150):
    parser.add_argument("--options", type=json.loads, default={}, help="JSON for our builds")
    parser.add_argument("--build-only", action="store_true", help="stop there; needs no GPU")
    parser.add_argument("--reuse", action="store_true", help="keep our builds of an earlier run")
    parser.add_argument("--work", type=Path, default=Path("out", work), help="holds every build")
    parser.add_argument("--json", type=Path, default=Path("out", f"{work}.json"))
    parser.add_argument("--wave", type=int, default=12, help="the cases to prepare at once")
    parser.add_argument("--timeout", type=float, default=timeout, help="seconds to prepare")
    parser.add_argument(
        "--case-timeout", type=float, default=case_timeout, help="seconds for one case"
    )


def guarded(rows):
    """A group of rows whose failure does not lose the others."""
    try:
        yield from rows
    except Exception:
        text = traceback.format_exc(limit=-4)
        yield {"name": f"{rows.__name__} FAILED", "passed": False, "text": text}


def gpu_bytes_in_use():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


class Report:
    def __init__(self, settings):
        gpu = gpu_info()
        self.path, self.start, self.rows = settings.json, time.monotonic(), []
        self.header = {"version": 1, "gpu": gpu and gpu.name, "command": sys.argv}
        self.measures = not settings.build_only
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def collect(self, title, worker, seconds):
        """Print and save each row as it comes. Returns whether the worker got through."""
        try:
            self.add_case(title, worker.results(seconds))
        except Failure as failure:
            self.add({"case": title, "name": "FAILED", "passed": False, "text": str(failure)})
            return False
        return True

    def add(self, row):
        line = f"[{time.monotonic() - self.start:4.0f} s] {row['case']:20} {row['name']}"
        if "value" in row:
            line += f": {row['value']:.4g} {row['unit']}"
        if "bar" in row:
            line += f" ({row['bar']}: {'ok' if row['passed'] else 'MISSED'})"
        print("\n".join(filter(None, [line, row.pop("text", None)])), flush=True)
        self.rows.append(row)
        self.save()

    def add_case(self, title, rows):
        for each in rows:
            self.add({"case": title, **each})

    def add_mean(self, name, at_least=None, group=""):
        """The geometric mean of the rows of this name, in the cases that start so."""
        rows = (row for row in self.rows if row["name"] == name and row["case"].startswith(group))
        if values := [each["value"] for each in rows]:
            mean = row(name, statistics.geometric_mean(values), "x", at_least)
            self.add_case("geometric mean" + f" of {group}" * bool(group), [mean])

    def save(self, **more):
        self.path.write_text(json.dumps({**self.header, **more, "rows": self.rows}, indent=1))

    def has_missed(self):
        """Ends the run."""
        self.save(is_whole=self.measures)
        missed = [f"{r['case']}: {r['name']}" for r in self.rows if r.get("passed") is False]
        print(f"Failed or missed: {'; '.join(missed) or 'nothing'}. Every row is in {self.path}.")
        return bool(missed)


def run_jobs(module, builds, cases, settings, alone=()):
    """Prepares jobs side by side, but for the builds `alone`. Then each case has the GPU to itself.

    A job is a title, with the name of a function in `module` and its arguments. A prepared case
    holds gigabytes of the GPU, so they come in waves, and the builds go with the first.
    """
    cases = {} if settings.build_only else cases
    if cases and gpu_info() is None:
        sys.exit("This needs an NVIDIA GPU. --build-only does not.")
    settings.work.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(settings.work.absolute() / "inductor"))
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="2")
    report, workers = Report(settings), {}

    def prepare(jobs):
        """Returns the titles of those that succeed."""
        for title, (function, *arguments) in jobs.items():
            workers[title] = Worker(module, function, settings, *arguments)
        deadline = time.monotonic() + settings.timeout
        return [t for t in jobs if report.collect(t, workers[t], deadline - time.monotonic())]

    try:
        if settings.build_only:  # Such a machine may have the memory for only one model.
            alone = list(builds)
        for title in alone:
            prepare({title: builds[title]})
        together = {title: job for title, job in builds.items() if title not in alone}
        for first in range(0, len(cases) or 1, settings.wave):
            wave = dict(list(cases.items())[first : first + settings.wave])
            for title in filter(wave.__contains__, prepare(wave if first else together | wave)):
                workers[title].resume()
                report.collect(title, workers[title], settings.case_timeout)
    finally:
        for worker in workers.values():
            worker.stop()
    return report

"""The tuning log: a line of JSON for each timed workload. docs/formats.md has the format."""

import hashlib
import json
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from ..codegen.toolchain.cache import cache_dir
from ..errors import CutlassError
from ..kernels import FAMILIES, Config, config_from_json
from ..options import Options
from ..workloads import Workload
from ..workloads.dtypes import FLOAT8

FORMAT_VERSION = 2
SHIPPED = Path(__file__).with_name("hopper.jsonl")
_ELSEWHERE = "Name another with the option log, or set TVM_CUTLASS_CACHE to another folder."


@dataclass(frozen=True)
class Timing:
    config: Config
    us: float  # Alone, with cold weights.
    slowdown: float  # Against the entry's best, in the whole model if it was timed there.


@dataclass(frozen=True)
class Entry:
    workload: str
    key: str
    gpu: str
    timings: tuple[Timing, ...]  # The best first.
    kernels: Mapping[str, int]  # The version of each family that could have been timed.
    in_model: bool = False

    def to_line(self) -> str:
        timings = [
            {"us": _number(t.us, 2), "slowdown": _number(t.slowdown, 4), **t.config.to_json()}
            for t in self.timings
        ]
        return json.dumps({"version": FORMAT_VERSION, **vars(self), "timings": timings})

    @classmethod
    def from_line(cls, line: str) -> "Entry":
        fields = json.loads(line)
        if (version := fields.pop("version")) not in (1, FORMAT_VERSION):
            raise ValueError(f"format version {version}")
        kernels = fields.pop("kernels", 1)
        if version == 1:
            kernels = {family.stored_name: kernels for family in FAMILIES}
        timings = []
        for timing in fields.pop("timings"):
            us, slowdown = (float(timing.pop(name) or math.inf) for name in ("us", "slowdown"))
            timings.append(Timing(config_from_json(timing), us, slowdown))
        return cls(timings=tuple(timings), kernels=dict(kernels), **fields)


def _number(value: float, digits: int) -> float | None:
    """JSON has no infinity, which is the time of a config that was dropped."""
    return round(value, digits) if value < math.inf else None


def path_of(options: Options) -> Path:
    return Path(options.log or cache_dir() / "tuning.jsonl").expanduser()


def key_of(workload: Workload, options: Options) -> str:
    """A digest of all that decides a static workload's speed, whatever its buffers' shapes are."""
    buffers = workload.signature.buffers
    operands = [
        [view.dtype, buffers[view.buffer].constant, view.offset.coefficient % 16]
        + [
            (size.coefficient, stride.coefficient * (size.coefficient > 1))
            for size, stride in zip(view.shape, view.strides, strict=True)
        ]
        for view in workload.operands
    ]
    trees = [
        [(step.op, step.dtype, step.arguments) for step in t.steps] for t in workload.trees.values()
    ]
    numerics = [options.sm, options.float32, options.use_fast_math]
    if options.quantize and any(view.dtype in FLOAT8 for view in workload.inputs):
        numerics.append(options.quantize)  # It decides where sums of fp8 products are kept.
    facts = json.dumps([workload.stored_name, operands, trees, workload.stored_variant, numerics])
    return hashlib.sha256(facts.encode()).hexdigest()[:16]


class TuningLog:
    """Lines are only ever appended, and a later line overrides an earlier one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        for entry in self._read():
            self._entries[entry.key].append(entry)

    def find(self, key: str, gpu: str | None, kernels: Mapping[str, int] = {}) -> Entry | None:
        """The newest entry for this GPU and these versions of the kernels.

        With no GPU named, any of the key's own sm will do.
        """
        entries = self._entries.get(key, [])[::-1]
        own = [entry for entry in entries if gpu in (None, entry.gpu)]
        for other in () if own else dict.fromkeys(entry.gpu for entry in entries):
            message = f"{self.path} has timings from {other}. They are not used for {gpu}."
            warnings.warn(f"{message} Tune again.", stacklevel=1)
        return next((entry for entry in own if kernels.items() <= entry.kernels.items()), None)

    def add(self, entry: Entry) -> None:
        entry = replace(entry, timings=tuple(sorted(entry.timings, key=lambda t: t.slowdown)))
        self._entries[entry.key].append(entry)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.path}.lock"), self.path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                is_torn = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * is_torn + entry.to_line().encode() + b"\n")
        except OSError as error:
            raise CutlassError(
                f"Cannot write the tuning log {self.path}: {error.strerror}. {_ELSEWHERE}"
            ) from error

    def _read(self) -> Iterator[Entry]:
        try:
            text = self.path.read_text(encoding="utf-8-sig", errors="replace")
        except FileNotFoundError:
            return
        except OSError as error:
            raise CutlassError(
                f"Cannot read the tuning log {self.path}: {error.strerror}. {_ELSEWHERE}"
            ) from error
        lines = text.split("\n")
        if not _is_log([line for line in map(str.strip, lines) if line]):
            raise CutlassError(f"{self.path} is not a tuning log in UTF-8. Name another file.")
        for number, line in enumerate(lines, start=1):
            try:
                if line.strip():
                    yield Entry.from_line(line)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                message = f"Line {number} of {self.path} is torn or of another release ({error})."
                warnings.warn(f"{message} It is kept, and not used.", stacklevel=1)


def _is_log(lines: Sequence[str]) -> bool:
    """Whether one line is an entry, or all are torn ones. Appending would spoil any other file."""

    def is_entry(line: str) -> bool:
        try:
            return {"version", "key", "timings"} <= json.loads(line).keys()
        except (ValueError, AttributeError, RecursionError):
            return False

    starts = [f'{{"version": {version}, "workload"' for version in (1, FORMAT_VERSION)]
    # A crash can leave zeros where a line was to be.
    torn = (any(s.startswith(line.strip("\0")[: len(s)]) for s in starts) for line in lines)
    return any(map(is_entry, lines)) or all(torn)

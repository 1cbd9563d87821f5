"""A call's choice among the configs, by its sizes."""

import itertools
import json
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ..options import Options
from ..workloads import Size, Workload
from .config import Config
from .families import config_from_json
from .parts import RunParts

Values = tuple[int, ...]  # One for each of a workload's symbols.


def measures(workload: Workload) -> tuple[Size, ...]:
    """What a call is dispatched by: its work or, where both vary, its length and the rest."""
    if (length := workload.length) and length.coefficient == len(length.symbols) == 1:
        rest = workload.work.divided_by(length)
        if rest and rest.symbols:
            return length, rest
    return (workload.work,)


@dataclass(frozen=True)
class Plan:
    """A call runs the first of these that applies to it.

    1. The config of `timed` for exactly its sizes.
    2. One of `conditionals` that expects to win at its sizes.
    3. The first of `configs` whose limits it is within. The last has none.
    """

    configs: tuple[Config, ...]
    limits: tuple[tuple[int, ...], ...]  # One for each of `measures`.
    options: Options  # Only those that change what a kernel computes, or where it runs.
    timed: tuple[tuple[Values, Config], ...] = ()
    conditionals: tuple[Config, ...] = ()
    parts: tuple["Plan", ...] = ()  # A fused workload has a plan for each part.

    def config_at(self, workload: Workload, values: Sequence[int]) -> Config:
        if config := dict(self.timed).get(tuple(values)):
            return config
        for config in self.conditionals:
            if config.cycles(workload.at(values), self.options.gpu) < 1:  # The parts cost 1.
                return config
        sizes = [measure.at(values) for measure in measures(workload)]
        fits = (all(map(operator.le, sizes, limits)) for limits in self.limits)
        return next(itertools.compress(self.configs, fits), self.configs[-1])

    def launches(self, workload: Workload, values: Sequence[int]) -> list[tuple[Workload, Config]]:
        """The static workloads that run, each with its kernel."""
        if (config := self.config_at(workload, values)) != RunParts():
            return [(workload.at(values), config)]
        parts = zip(self.parts, workload.parts, strict=True)
        return [launch for plan, part in parts for launch in plan.launches(part, values)]

    def to_text(self) -> str:
        """For a partition's attribute."""
        fields = {
            "configs": [config.to_json() for config in self.configs],
            "limits": self.limits,
            "timed": [(values, config.to_json()) for values, config in self.timed],
            "conditionals": [config.to_json() for config in self.conditionals],
            "parts": [part.to_text() for part in self.parts],
        }
        return json.dumps(fields | self.options.to_dict())

    @classmethod
    def from_text(cls, text: str) -> "Plan":
        """An earlier release stored only the configs and their limits."""
        fields = json.loads(text)
        configs, limits = map(config_from_json, fields.pop("configs")), fields.pop("limits")
        timed = [(tuple(values), config_from_json(c)) for values, c in fields.pop("timed", ())]
        conditionals = tuple(map(config_from_json, fields.pop("conditionals", ())))
        parts = tuple(map(cls.from_text, fields.pop("parts", ())))
        options = Options.parse(fields).numerics()
        return cls(
            tuple(configs), tuple(map(tuple, limits)), options, tuple(timed), conditionals, parts
        )

"""The search: rank by the cost model, time the best alone, then time them in the model."""

import functools
import itertools
import math
import queue
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from tqdm import tqdm

from ..codegen.toolchain import cache
from ..codegen.units import Unit, unit_for
from ..errors import CutlassError
from ..kernels import (
    Config,
    Plan,
    RunParts,
    Values,
    best_of_each_family,
    estimates,
    fallback,
    kernel_versions,
    measures,
    on_trial,
)
from ..options import Options
from ..passes import Call
from ..runtime.device import gpu_info
from ..workloads import Workload
from . import dispatch
from .connections import HarnessError
from .descent import NOISE, descend
from .dispatch import Slowdowns
from .libraries import Libraries
from .log import SHIPPED, Entry, Timing, TuningLog, key_of, path_of
from .servers import Servers
from .timer import KernelTimer

_SHORTLIST = 20  # Configs that are timed alone.
_OLD_FAVOURITES = 3  # Configs that join those, as the best of an entry for older kernels.
_FINALISTS = 8  # Configs that are timed in the model.
_MOST_KERNELS, _CLOSE_ENOUGH = 12, 0.02  # For a dynamic shape.
_LEAST_SHARE = 0.03  # Noise would hide the gain of a workload with less of the model's time.
_UNTIMED_PENALTY = 1.15
_HOPELESS = 3  # A config that should be this many times slower is not timed.


@dataclass(frozen=True)
class Outcome:
    workload: Workload  # Static.
    config: Config
    us: float | None  # None if it was never timed.
    gain: float | None  # Over the cost model's choice.


def plan_all(workloads: Sequence[Workload], options: Options) -> dict[Workload, Plan]:
    search = Search(workloads, options)
    search.run([])
    return {workload: search.plan(workload) for workload in workloads}


class Search:
    def __init__(self, workloads: Sequence[Workload], options: Options) -> None:
        _check_names(workloads, options)
        self._options, self._unsized = options, replace(options, sizes=())
        self._sizes = {w: dispatch.sample_sizes(w, options.sizes) for w in _with_parts(workloads)}
        self._log = TuningLog(path_of(options))
        self._shipped = TuningLog(SHIPPED)
        local = None if options.tracker else gpu_info()
        self._gpu = local.name if local and local.sm == options.sm else None
        self._deadline = time.monotonic() + (math.inf if options.budget is None else options.budget)
        self._static = functools.cache(Workload.at)
        self._key = functools.cache(key_of)
        self._libraries = Libraries(options)

    def run(self, calls: Sequence[Call]) -> None:
        """Time whatever the log lacks, if there is a GPU to do it on."""
        options = self._options
        if not options.tune or not (options.tracker or (self._gpu and self._has_work(calls))):
            return
        with cache.using(), ExitStack() as stack:
            servers = Servers(options.tracker) if options.tracker else None
            timers: list[KernelTimer] = []
            # Two clients that each queued for every server could wait for each other for ever.
            while not timers or (servers and servers.any_free()):
                timer = KernelTimer(options, self._libraries, servers)
                timers.append(stack.enter_context(closing(timer)))
            if {(timer.gpu, timer.sm) for timer in timers} != {(timers[0].gpu, options.sm)}:
                found = ", ".join(f"{timer.gpu} (sm {timer.sm})" for timer in timers)
                raise CutlassError(
                    f"Tuning needs equal GPUs of sm {options.sm}, and found {found}."
                )
            self._gpu = timers[0].gpu
            try:
                # A fused workload is timed against the best of its parts, so they come first.
                for is_fused in (False, True):
                    workloads = [w for w in self._sizes if bool(w.parts) == is_fused]
                    self._time_all_alone(timers, workloads)
                for values in self._untimed_in_model(calls):
                    self._time_in_model(timers[0], calls, values)
            except HarnessError as error:
                raise CutlassError(
                    f"Timing failed: {error}. tune=False builds without it."
                ) from None

    def plan(self, workload: Workload) -> Plan:
        sizes, options = self._sizes[workload], self._options.numerics()
        samples = dispatch.dispatch_paths(workload, sizes)
        paths = [{v: dict(self._expected(workload, v)) for v in path} for path in samples]
        tables = [at for path in paths for at in path.values()]
        configs = dict.fromkeys(c for at in tables for c in at if workload.signature.symbols)
        conditionals = tuple(c for c in configs if c.condition(workload, options))
        for at, config in itertools.product(tables, conditionals):
            at.pop(config, None)

        kept = dispatch.keep_few(tables, _MOST_KERNELS, _CLOSE_ENOUGH * len(measures(workload)))
        entries = {v: entry for v in sizes if (entry := self._any_entry(workload, v))}
        important = [*self._named(workload), *(v for v, entry in entries.items() if entry.in_model)]
        kept += [self._best(workload, values) for values in important]
        plan = Plan(*dispatch.thresholds(workload, paths, kept), options)
        plan = replace(plan, conditionals=conditionals, parts=tuple(map(self.plan, workload.parts)))
        # Where a timing contradicts a condition, or lies off the paths, it wins.
        decided = entries if conditionals else important
        best = {values: self._best(workload, values) for values in decided}
        timed = [(v, config) for v, config in best.items() if config != plan.config_at(workload, v)]
        return replace(plan, timed=tuple(timed))

    def outcomes(self) -> list[Outcome]:
        """Where a fused workload has no timing of its own, those of its parts stand for it."""
        outcomes = []
        for workload, sizes in self._sizes.items():
            for values in self._named(workload) or sizes[-1:]:
                static, best = self._static(workload, values), self._best(workload, values)
                timings = {timing.config: timing for timing in self._timings(workload, values)}
                chosen = timings.get(best)
                untuned = timings.get(next(iter(self._estimates(workload, values))))
                gain = untuned.slowdown / chosen.slowdown if chosen and untuned else None
                if timings or not workload.parts:
                    outcomes.append(Outcome(static, best, chosen.us if chosen else None, gain))
        return outcomes

    def _named(self, workload: Workload) -> list[Values]:
        return dispatch.named_sizes(workload, self._options.sizes)

    def _estimates(self, workload: Workload, values: Values) -> Slowdowns:
        return estimates(self._static(workload, values), self._unsized)

    def _entry(self, workload: Workload, values: Values) -> Entry | None:
        """The user's timings of today's kernels."""
        key = self._key(self._static(workload, values), self._unsized)
        return self._log.find(key, self._gpu, kernel_versions(workload, self._options))

    def _old_entry(self, workload: Workload, values: Values) -> Entry | None:
        """The user's timings of any kernels. Format 1 left `quantize` out of its keys."""
        static, plain = self._static(workload, values), replace(self._unsized, quantize=None)
        key, old_key = self._key(static, self._unsized), self._key(static, plain)
        return self._log.find(key, self._gpu) or self._log.find(old_key, self._gpu)

    def _any_entry(self, workload: Workload, values: Values) -> Entry | None:
        """Timings of older kernels count only where there are none of today's."""
        key = self._key(self._static(workload, values), self._unsized)
        return (
            self._entry(workload, values)
            or self._shipped.find(key, None, kernel_versions(workload, self._options))
            or self._old_entry(workload, values)
        )

    def _timings(self, workload: Workload, values: Values) -> list[Timing]:
        """The legal configs that have been timed."""
        static, entry = self._static(workload, values), self._any_entry(workload, values)
        if entry is None:
            return []
        legal = {*self._estimates(workload, values), fallback(static, self._options)}
        legal |= self._proven(workload, values)
        return [timing for timing in entry.timings if timing.config in legal]

    def _on_trial(self, workload: Workload, values: Values) -> list[Config]:
        return on_trial(self._static(workload, values), self._unsized)

    def _proven(self, workload: Workload, values: Values) -> set[Config]:
        """The configs on trial that were checked here on this card, and failed at no size."""
        configs, own = set(self._on_trial(workload, values)), self._entry(workload, values)
        if not (configs and own):
            return set()
        sizes = (*self._sizes[workload], *self._named(workload))
        entries = filter(None, (self._entry(workload, each) for each in sizes))
        failed = {t.config for entry in entries for t in entry.timings if t.slowdown == math.inf}
        return (configs & {timing.config for timing in own.timings}) - failed

    def _slowdowns(self, workload: Workload, values: Values) -> Slowdowns:
        estimated = self._estimates(workload, values)
        timings, parts = self._timings(workload, values), workload.parts
        if not timings and not (parts and all(self._any_entry(part, values) for part in parts)):
            return estimated
        untimed = {config: _UNTIMED_PENALTY * slowdown for config, slowdown in estimated.items()}
        if not timings:  # A fused kernel that was never timed must promise more than timed parts.
            return untimed | {RunParts(): estimated[RunParts()]}
        least = min(timing.slowdown for timing in timings)
        slowdowns = untimed | {timing.config: timing.slowdown / least for timing in timings}
        return {config: slowdown for config, slowdown in slowdowns.items() if slowdown < math.inf}

    def _expected(self, workload: Workload, values: Values) -> Slowdowns:
        """Off the samples, estimates are corrected by the timings of the nearest sample."""
        samples, work = self._sizes[workload], workload.work.at(values)
        if values in samples:
            return self._slowdowns(workload, values)
        near = min(samples, key=lambda sample: abs(workload.work.at(sample) - work))
        timed, estimated = self._slowdowns(workload, near), self._estimates(workload, near)
        own = self._estimates(workload, values)
        scaled = {c: own[c] * timed[c] / estimated[c] for c in timed if c in own and c in estimated}
        least = min(scaled.values(), default=1)
        return {config: slowdown / least for config, slowdown in scaled.items()}

    def _best(self, workload: Workload, values: Values) -> Config:
        slowdowns = self._slowdowns(workload, values)
        return min(slowdowns, key=slowdowns.__getitem__)

    def _untimed(self, workload: Workload) -> list[Values]:
        if not workload.can_be_timed:
            return []
        sizes = dict.fromkeys([*self._sizes[workload], *self._named(workload)])
        has_output = (v for v in sizes if all(size.at(v) for size in workload.outputs[0].shape))
        has_choice = (v for v in has_output if not workload.parts or self._rivals(workload, v))
        return [values for values in has_choice if not self._entry(workload, values)]

    def _rivals(self, workload: Workload, values: Values) -> list[Config]:
        """The kernels that can do a fused workload at these sizes."""
        return [c for c in self._estimates(workload, values) if c != RunParts()]

    def _runnable(self, workload: Workload, values: Values, config: Config) -> Config:
        """Running the parts means running the best kernel of each."""
        if config != RunParts():
            return config
        return RunParts(tuple(self._best(part, values) for part in workload.parts))

    def _untimed_in_model(self, calls: Sequence[Call]) -> Iterator[dict[Workload, Values]]:
        workloads = _with_parts(call.workload for call in calls)
        if len(calls) < 2 or self._options.find_first_valid:
            return
        for sizes in self._options.sizes or ({},):
            values = {w: at for w in workloads if (at := dispatch.values_of(w, sizes)) is not None}
            entries = [
                self._entry(w, at) for w, at in values.items() if not w.parts or self._rivals(w, at)
            ]
            is_timed = len(values) == len(workloads) and all(entries)
            if is_timed and not all(entry and entry.in_model for entry in entries):
                yield values

    def _has_work(self, calls: Sequence[Call]) -> bool:
        return any(map(self._untimed, self._sizes)) or any(self._untimed_in_model(calls))

    def _shortlist(self, workload: Workload) -> list[Config]:
        estimated = [self._estimates(workload, v) for v in self._sizes[workload]]
        trials = [c for v in self._sizes[workload] for c in self._on_trial(workload, v)]
        if self._options.profile_all:
            return list(dict.fromkeys(itertools.chain(*estimated, trials)))
        count = 3 if self._options.find_first_valid else _SHORTLIST
        shortlist = dispatch.keep_few(estimated, count, 0) + trials
        for values, at in zip(self._sizes[workload], estimated, strict=True):
            if old := self._old_entry(workload, values):
                shortlist += [t.config for t in old.timings if t.config in at][:_OLD_FAVOURITES]
        if workload.parts:  # Either may win where the cost model expects the other to.
            best_fused = (c for v in self._sizes[workload] for c in self._rivals(workload, v)[:1])
            shortlist += [RunParts(), *best_fused]
        for values in self._named(workload):
            shortlist += [self._best(workload, values)]
            ranked = list(self._estimates(workload, values))
            shortlist += ranked[:count]
            if not (self._options.gpu.has_wgmma or self._options.find_first_valid):
                # Costs were fitted on Hopper, and another card may rank the families otherwise.
                shortlist += best_of_each_family(ranked)
        return list(dict.fromkeys(shortlist))

    def _units(self, workload: Workload, configs: Sequence[Config]) -> list[Unit]:
        plainest = fallback(self._static(workload, self._sizes[workload][0]), self._options)
        units = [
            unit_for(workload, c, self._options) for c in (*configs, plainest) if c != RunParts()
        ]
        for part in workload.parts:
            sizes = (*self._sizes[workload], *self._named(workload))
            units += self._units(part, [self._best(part, values) for values in sizes])
        return units

    def _compiled_shortlists(
        self, workloads: Sequence[Workload]
    ) -> Iterator[tuple[Workload, list[Config]]]:
        """Several workloads compile together, so that every core has work."""
        pending = [workload for workload in workloads if self._untimed(workload)]
        group: dict[Workload, list[Config]] = {}
        units: list[Unit] = []
        for workload in pending:
            if time.monotonic() >= self._deadline:
                return
            group[workload] = self._shortlist(workload)
            units = self._libraries.missing([*units, *self._units(workload, group[workload])])
            if not 0 < len(units) < self._libraries.batch_size or workload == pending[-1]:
                self._libraries.add(units)
                yield from group.items()
                group = {}

    def _time_all_alone(self, timers: Sequence[KernelTimer], workloads: Sequence[Workload]) -> None:
        """While the GPUs time some workloads, the next ones compile."""
        idle: queue.Queue[KernelTimer] = queue.Queue()
        for timer in timers:
            idle.put(timer)

        def time_workload(workload: Workload, configs: Sequence[Config]) -> None:
            timer = idle.get()
            try:
                for values in self._untimed(workload):
                    if time.monotonic() < self._deadline:
                        self._time_alone(timer, workload, values, configs)
            finally:
                idle.put(timer)

        with ThreadPoolExecutor(len(timers)) as pool:
            try:
                jobs = [
                    pool.submit(time_workload, *job) for job in self._compiled_shortlists(workloads)
                ]
                for job in tqdm(jobs, "time", unit="workload", leave=False, disable=None):
                    job.result()
            except BaseException:
                self._deadline = 0  # After Ctrl-C, only the timings in flight are finished.
                raise

    def _time_alone(
        self, timer: KernelTimer, workload: Workload, values: Values, shortlist: Sequence[Config]
    ) -> None:
        static, options = self._static(workload, values), self._options
        estimated = self._estimates(workload, values)
        plainest = self._runnable(workload, values, fallback(static, options))
        configs = [
            self._runnable(workload, values, config)
            for config, slowdown in estimated.items()
            if config in shortlist and (slowdown <= _HOPELESS or options.profile_all)
        ]
        trials = [config for config in self._on_trial(workload, values) if config in shortlist]
        configs += trials
        faults = timer.faults(workload, values, configs, plainest)
        # A dynamic plan also uses a kernel between its samples, where tiles are ragged.
        for ragged in dispatch.ragged_sizes(workload, values) if trials else ():
            able = [config for config in self._on_trial(workload, ragged) if config in trials]
            faults |= timer.faults(workload, ragged, able, plainest)
        for config, fault in faults.items():
            warnings.warn(f"Dropped {config} for {static.describe()}: {fault}.", stacklevel=1)
        sound = [config for config in configs if config not in faults] or [plainest]
        seconds = timer.time_alone(
            workload, values, sound[: 1 if options.find_first_valid else None]
        )
        timings = [Timing(c, 1e6 * s, s / min(seconds.values())) for c, s in seconds.items()]
        timings += [Timing(config, math.inf, math.inf) for config in faults]
        key, kernels = key_of(static, options), kernel_versions(workload, self._options)
        self._log.add(Entry(static.describe(), key, timer.gpu, tuple(timings), kernels))

    def _time_in_model(
        self, timer: KernelTimer, calls: Sequence[Call], values: Mapping[Workload, Values]
    ) -> None:
        if time.monotonic() >= self._deadline:
            return
        counts = Counter(w for call in calls for w in (call.workload, *call.workload.parts))
        timings = {w: self._timings(w, at) for w, at in values.items()}
        us = {w: counts[w] * min((t.us for t in timings[w]), default=0) for w in values}
        total_us = sum(us[w] for w in values if not w.parts)
        major = [w for w in values if timings[w] and us[w] >= _LEAST_SHARE * total_us]
        finalists = {workload: [self._best(workload, at)] for workload, at in values.items()}
        for workload in major:
            sound = [t.config for t in timings[workload] if t.slowdown < math.inf]
            # Starting from the untuned choice, the model can only get faster.
            estimated = self._estimates(workload, values[workload])
            untuned = [config for config in estimated if config in sound][:1]
            finalists[workload] = list(
                dict.fromkeys(untuned + sound[:_FINALISTS] + finalists[workload])
            )
        self._libraries.add(u for w, configs in finalists.items() for u in self._units(w, configs))
        losses = descend(finalists, major, timer.model_timer(calls, values))
        for workload, at in values.items():
            if entry := self._entry(workload, at):
                behind = {c: s / counts[workload] for c, s in losses.get(workload, {}).items()}
                self._log.add(_settled(entry, behind))


def _with_parts(workloads: Iterable[Workload]) -> list[Workload]:
    """Each workload once, after its parts."""
    return list(dict.fromkeys(each for w in workloads for each in (*w.parts, w)))


def _settled(entry: Entry, behind: Mapping[Config, float]) -> Entry:
    """`behind` has the seconds that each finalist loses at a call. The others rank after them."""
    best_us = min(timing.us for timing in entry.timings)
    slowdowns = {config: 1 + 1e6 * seconds / best_us for config, seconds in behind.items()}
    last = max(slowdowns.values(), default=0) + NOISE
    timings = [
        replace(timing, slowdown=slowdowns.get(timing.config, max(timing.slowdown, last)))
        for timing in entry.timings
    ]
    return replace(entry, timings=tuple(timings), in_model=True)


def _check_names(workloads: Sequence[Workload], options: Options) -> None:
    symbols = {s.name: s for workload in workloads for s in workload.signature.symbols}
    for name, size in (item for sizes in options.sizes for item in sizes.items() if workloads):
        if (symbol := symbols.get(name)) is None:
            known = ", ".join(sorted(symbols)) or "none"
            raise CutlassError(f"Option sizes names {name!r}; the dynamic dimensions are: {known}.")
        if size < symbol.low or (symbol.high is not None and size > symbol.high):
            raise CutlassError(
                f"Option sizes gives {name}={size}, outside {symbol.low}..{symbol.high}."
            )

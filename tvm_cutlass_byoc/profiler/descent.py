"""Chooses among each workload's finalists by the time of the whole model."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from tqdm import tqdm

from ..kernels import Config, RunParts
from ..workloads import Workload

NOISE = 0.002  # A rival must beat the whole model's time by more than this.
_PAIRS = 16  # Changes of two workloads at once that are timed.

Choice = Mapping[Workload, Config]
Losses = dict[Workload, dict[Config, float]]  # The seconds that each finalist adds to the model.


def descend(
    finalists: Mapping[Workload, Sequence[Config]],
    major: Sequence[Workload],
    time_model: Callable[[Sequence[Choice]], list[float]],
) -> Losses:
    """Starts from each first finalist, and keeps each change to `major` that gains.

    Kernels overlap their neighbours, so two changes may gain together where each alone loses.
    """
    # Parts are compared while they run, and so before their fused workload is.
    fused = [workload for workload in major if workload.parts]
    choice = {w: RunParts() if w in fused else configs[0] for w, configs in finalists.items()}
    losses: Losses = {}

    def runs(workload: Workload) -> bool:
        return all(choice[each] == RunParts() for each in fused if workload in each.parts)

    def keep_the_best(changes: Sequence[Choice]) -> list[float]:
        """Returns how much slower each change is than the one that was kept."""
        tried = [{**choice, **change} for change in changes]
        times = time_model(list(map(_with_parts_chosen, tried)))
        times[tried.index(choice)] *= 1 - NOISE
        choice.update(tried[times.index(min(times))])
        return [seconds - min(times) for seconds in times]

    def change_each() -> None:
        for workload in tqdm(major, "in model", unit="workload", leave=False, disable=None):
            if runs(workload):
                rivals = finalists[workload]
                behind = keep_the_best([{workload: config} for config in rivals])
                losses[workload] = dict(zip(rivals, behind, strict=True))

    change_each()
    rivals = [(w, c) for w in filter(runs, losses) for c in losses[w] if c != choice[w]]
    pairs = [dict(pair) for pair in itertools.combinations(rivals, 2) if pair[0][0] != pair[1][0]]
    pairs.sort(key=lambda pair: sum(losses[w][config] for w, config in pair.items()))
    if pairs:
        keep_the_best([{}, *pairs[:_PAIRS]])
    change_each()
    return losses


def _with_parts_chosen(choice: Choice) -> Choice:
    return {
        w: RunParts(tuple(map(choice.__getitem__, w.parts))) if config == RunParts() else config
        for w, config in choice.items()
    }

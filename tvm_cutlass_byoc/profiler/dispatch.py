"""Dynamic shapes: the sizes at which kernels are compared, and the few that are kept."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..kernels import Config, Values, measures
from ..kernels.config import ceil_div
from ..workloads import Gemm, Size, Workload

# How many times slower than the best each config is, at one size.
Slowdowns = Mapping[Config, float]

_MOST_WORK = 1 << 27  # Past this, the choice no longer changes.
_UNBOUNDED, _NO_LIMIT = 16384, 2**63 - 1
_ALIGNED = 16  # Elements. Any other size runs on the fallback, which needs no choosing.
_WITHOUT_A_KERNEL = 100.0
# Where ranges of lengths end: at each multiple of a tile at first, since a ragged tile then shows.
_LENGTHS = (*range(64, 513, 64), 768, 1024, 2048, 4096)
# A row of tiles may start a wave, so a GEMM's best config changes more often than it is timed.
_TILE_EDGES = (*range(128, 4096, 128), *range(4096, 8192, 256), *range(8192, 16384, 512))


def sample_sizes(workload: Workload, named: Sequence[Mapping[str, int]]) -> list[Values]:
    """A path from the smallest call to the largest, by rising work, through the named sizes."""
    steps, values, highs = _steps(workload), [], []
    for symbol, step in zip(workload.signature.symbols, steps, strict=True):
        low = max(symbol.low, step)
        high = max(_UNBOUNDED if symbol.high is None else symbol.high, low)
        values.append(min(ceil_div(low, step) * step, high))
        highs.append(high)
    path = [tuple(values)]
    while values != highs and workload.work.at(values) < _MOST_WORK:
        behind = max(range(len(values)), key=lambda symbol: highs[symbol] / values[symbol])
        start = values[behind]
        for quarters in (5, 6, 7, 8):
            values[behind] = min(start * quarters // 4, highs[behind])
            if values[behind] % steps[behind] == 0 or quarters == 8:
                path.append(tuple(values))
    return _by_rising_work(workload, [*path, *named_sizes(workload, named)])


def dispatch_paths(workload: Workload, samples: Sequence[Values]) -> list[Sequence[Values]]:
    """The samples, with sizes between them. Two measures have a path for each range of lengths."""
    length, *rest = measures(workload)
    if not rest:
        return [_by_rising_work(workload, [*_at_tile_edges(workload, samples), *samples])]
    (number,), symbols = length.symbols, list(workload.signature.symbols)
    low, high = symbols[number].low, samples[-1][number]
    paths: list[Sequence[Values]] = []
    for longest in (*(each for each in _LENGTHS if low <= each < high), high):
        symbols[number] = replace(symbols[number], low=longest, high=longest)
        paths.append(sample_sizes(workload.with_signature(symbols=tuple(symbols)), ()))
    return paths


def _by_rising_work(workload: Workload, sizes: Sequence[Values]) -> list[Values]:
    """A later size replaces an earlier one of equal work."""
    by_work = {workload.work.at(values): values for values in sizes}
    return [by_work[work] for work in sorted(by_work)]


def _at_tile_edges(workload: Workload, samples: Sequence[Values]) -> Iterator[Values]:
    """Sizes for a dense layer in which only the rows vary. They stand for any with as many rows."""
    gemm, count = (*workload.parts, workload)[0], len(workload.signature.symbols)
    if type(gemm) is not Gemm or max(_steps(workload), default=0) != 1:
        return
    if sorted(gemm.m.symbols) == sorted(gemm.work.symbols) == [*range(count)]:
        for rows in (n for n in _TILE_EDGES if gemm.m.at(samples[0]) < n < gemm.m.at(samples[-1])):
            yield (*[1] * (count - 1), max(rows // gemm.m.coefficient, 1))


def named_sizes(workload: Workload, named: Sequence[Mapping[str, int]]) -> list[Values]:
    """The sizes that matter most: a static workload's only one, or those that the user named."""
    if not workload.signature.symbols:
        return [()]
    return [values for sizes in named if (values := values_of(workload, sizes)) is not None]


def ragged_sizes(workload: Workload, values: Values) -> list[Values]:
    """Sizes a little under and over these, within the ranges. A static workload has none."""

    def moved(by: int) -> Iterator[int]:
        symbols = workload.signature.symbols
        for value, step, symbol in zip(values, _steps(workload), symbols, strict=True):
            size = value + by * step
            yield size if max(symbol.low, 1) <= size <= (symbol.high or size) else value

    return [each for by in (-1, 3) if (each := tuple(moved(by))) != values]


def values_of(workload: Workload, sizes: Mapping[str, int]) -> Values | None:
    symbols = workload.signature.symbols
    if any(symbol.name not in sizes for symbol in symbols):
        return None
    pairs = zip(symbols, _steps(workload), strict=True)
    return tuple(ceil_div(sizes[symbol.name], step) * step for symbol, step in pairs)


def _steps(workload: Workload) -> list[int]:
    """A symbol that sets a tensor's alignment is sampled at multiples of `_ALIGNED`."""
    strides = {stride for view in workload.operands for stride in view.strides}
    return [
        _ALIGNED if any(Size(n, (symbol,)) in strides for n in range(1, 8)) else 1
        for symbol in range(len(workload.signature.symbols))
    ]


def keep_few(sizes: Sequence[Slowdowns], most: int, tolerance: float) -> list[Config]:
    """Adds the config that helps most, until every size is within `tolerance` of its best."""
    configs = list(dict.fromkeys(itertools.chain(*sizes)))
    table = np.array([[at.get(config, _WITHOUT_A_KERNEL) for at in sizes] for config in configs])
    kept: list[Config] = []
    reached = np.full(len(sizes), np.inf)
    while reached.max() > 1 + tolerance and (
        len(kept) < most or reached.max() == _WITHOUT_A_KERNEL
    ):
        # Squared, so that one bad size counts for more than many that are nearly right.
        best = int(np.square(np.log(np.minimum(table, reached))).sum(axis=1).argmin())
        kept.append(configs[best])
        reached = np.minimum(reached, table[best])
    return kept


def thresholds(
    workload: Workload, paths: Sequence[Mapping[Values, Slowdowns]], kept: Sequence[Config]
) -> tuple[tuple[Config, ...], tuple[tuple[int, ...], ...]]:
    """The best kept config at each size, and the largest measures that each run of them serves."""
    cases: list[tuple[Config, tuple[int, ...]]] = []
    for path in paths:
        best = {v: min(kept, key=lambda c: at.get(c, _WITHOUT_A_KERNEL)) for v, at in path.items()}
        for config, (*_, last) in itertools.groupby(best, best.__getitem__):
            cases.append((config, tuple(measure.at(last) for measure in measures(workload))))
        config, limits = cases.pop()
        cases.append((config, (*limits[:-1], _NO_LIMIT)))
    configs, all_limits = zip(*cases, strict=True)
    return configs, all_limits[:-1]

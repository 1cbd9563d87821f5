"""The cycles that the attention kernels should take."""

import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...gpus import Gpu
from ...workloads import Attention
from ..config import ceil_div, longest

_GROUP = 64  # The queries of a warpgroup.
_FEW_KEYS = 512
# Times are in cycles. A step is one block of keys.
TILED: dict[str, float] = {"launch": 1000, "block": 3700, "step": 1400, "rate": 740, "lookup": 60}
HOPPER = {
    "launch": 1490,
    "block": 2200,  # To start and to end a block of queries, which other warpgroups may hide.
    "block_shown": 0.242,  # For each value that a warpgroup writes.
    "products": 1.14,  # For each cycle at the tensor cores' peak.
    "softmax": 7.88,  # For each key, on the special function units.
    "issue": 141,  # For each step of a warpgroup.
    "step": 293,  # From here on, what one warpgroup waits for in turn.
    "softmax_latency": 7.47,
    "unhidden": 0.425,  # The share of its own products that an overlapped softmax still waits for.
    "overlap_step": 522,
    "pingpong": 0.783,
    "pingpong_skip": 1090,  # Where warpgroups skip different blocks, and so wait for their turns.
    "brief": 1.2,
    "load_latency": 2570,
    "lookup": 20.6,  # For each key and table.
    "dram": 0.000565,  # For each value of Q, K, V and the output.
}


@dataclass(frozen=True)
class Steps:
    """The steps that the blocks of queries of one head make."""

    mean: float
    most: int
    of_groups: float  # The mean, of the steps that a block's warpgroups do not skip, added up.
    groups: float  # The mean number that have queries.


@functools.lru_cache(maxsize=4096)
def _steps(sight: tuple[int, int], queries: int, keys: int, tile: tuple[int, int]) -> Steps:
    (before, after), (height, width) = sight, tile
    firsts = np.arange(0, max(queries, 1), _GROUP)
    begins = np.maximum(firsts // height * height - before, 0)
    ends = np.minimum(firsts + _GROUP + after, keys)
    reached = -((begins - ends) // width)
    skipped = (np.maximum(firsts - before, 0) - begins) // width
    of_blocks = np.maximum.reduceat(reached, np.arange(0, firsts.size, height // _GROUP))
    count = of_blocks.size
    return Steps(
        of_blocks.mean(), of_blocks.max(), (reached - skipped).sum() / count, firsts.size / count
    )


def _work(attention: Attention, tile: tuple[int, int]) -> tuple[int, int, Steps]:
    """The number of heads in all sequences, and the blocks of queries of each, with their steps."""
    batch, heads, queries, keys, _ = (s.coefficient for s in attention.dimensions().values())
    sight = attention.mask.sight(max(queries, keys))
    steps = _steps(sight, queries, keys, (max(tile[0], _GROUP), tile[1]))
    return batch * heads, ceil_div(queries, tile[0]), steps


def _tables(attention: Attention) -> int:
    """The lookups that are too large to stay in L1."""
    return sum(each.has_rows for each in attention.mask.lookups)


def tiled_cycles(config: Any, attention: Attention, gpu: Gpu) -> float:
    c, (head, _) = SimpleNamespace(**config.fitted), attention.head_sizes
    heads, blocks, steps = _work(attention, (config.queries, config.keys))
    waves = ceil_div(heads * blocks, gpu.multiprocessors)
    count = steps.mean if waves > 1 else steps.most
    busy = count * config.keys * (config.queries + 32) * (head + 64) / c.rate
    busy += count * config.keys * config.queries / _GROUP * c.lookup * _tables(attention)
    waiting = c.block + c.step * count
    return c.launch + waves * busy + waiting * ceil_div(waves, config.blocks_per_sm)


def hopper_cycles(config: Any, attention: Attention, gpu: Gpu) -> float:
    c, head = SimpleNamespace(**config.fitted), max(*attention.head_sizes, 64)
    heads, blocks, steps = _work(attention, (config.queries, config.keys))
    waves: float = ceil_div(heads * blocks, gpu.multiprocessors)
    is_small = (config.queries, config.keys, config.stages, head) == (64, 64, 2, 64)
    fits_three = is_small and not attention.mask.lookups
    together = min(waves, 3 if fits_three else config.blocks_per_sm)
    rounds: float = math.ceil(waves / together)
    if rounds > 1 and attention.mask.is_triangular:  # Blocks go in pairs.
        pairs = heads * ceil_div(blocks, 2)
        in_a_pair = blocks / ceil_div(blocks, 2)
        waves = ceil_div(pairs, gpu.multiprocessors) * in_a_pair
        rounds = math.ceil(pairs / gpu.multiprocessors / together) * in_a_pair
    count = steps.mean if rounds > 1 else steps.most

    products = config.keys * head / 16
    lookups = c.lookup * config.keys * _tables(attention)
    step = c.issue + longest(c.products * products, c.softmax * config.keys + lookups)
    busy = waves * steps.of_groups * step * (c.pingpong if config.pingpong else 1)
    own = c.overlap_step + c.unhidden * products if config.overlaps else c.step + products
    own += c.softmax_latency * config.keys + lookups
    if config.pingpong:
        own += c.pingpong_skip * (1 - steps.of_groups / (count * config.queries / _GROUP))
    # With wide heads, overlapping gains less than a block's first and last product then cost.
    has_few_keys = count * config.keys <= _FEW_KEYS and not attention.mask.is_triangular
    is_brief = config.overlaps and head > 64 and has_few_keys
    waiting = rounds * (count * own + c.block)
    stages = config.stages - config.overlaps / 2
    loading = rounds * count * c.load_latency / stages
    memory = c.dram * 4 * heads * attention.dimensions()["queries"].coefficient * head
    shown = waves * steps.groups * c.block_shown * _GROUP * head
    return c.launch + longest(busy + shown, waiting, loading, memory) * (c.brief if is_brief else 1)

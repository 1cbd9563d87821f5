"""The clocks that Hopper's GEMM should take.

`python -m benchmarks.cost_model fit` prints the constants, from a sweep. That has no moments, whose
constants were fitted on the timings of BERT's folded layers.
"""

import functools
from dataclasses import dataclass

from ..configs import HopperGemm
from ..configs.base import ceil_div
from ..configs.hopper_gemm import ROW_BYTES
from ..workloads import Gemm
from ..workloads.dtypes import DTYPES

# The multiprocessors that clusters of each size can fill. A cluster cannot span two GPCs.
_MULTIPROCESSORS = {1: 132, 2: 132, 4: 120, 8: 120}
_LIGHT_OPS = ("bias", "residual", "relu", "astype", "add", "subtract", "multiply")


@dataclass(frozen=True)
class Clocks:
    """Times are in clocks, and bandwidths in bytes a clock."""

    sm_bandwidth: float = 188
    l2_bandwidth: float = 8000
    dram_bandwidth: float = 2120
    load_latency: float = 1420
    shortest_step: float = 227
    step: float = 3.37
    multicast_step: float = 34.4
    ragged: float = 0.0143  # Where a cluster reaches past the edge by whole tiles.
    launch: float = 1510
    start: float = 2420  # Hidden where the previous kernel leaves room.
    cluster_start: float = 1320
    crowding: float = 0.0826  # Where blocks may pair up, and leave other multiprocessors idle.
    roomy: float = 361  # Lost where a block leaves no room for the next kernel's.
    exchange: float = 926
    exchange_value: float = 0.187
    epilogue: float = 0.0278  # For each value of a tile.
    activation: float = 0.101
    unhidden: float = 0.432  # The share of an overlapped epilogue that still shows.
    moments_row: float = 2.86  # Where the main loop finds them.
    moments_step: float = 284
    moments_launch: float = 2840  # Where a kernel of their own does.
    moments_bandwidth: float = 420


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k_bytes: int
    batch: int
    is_heavy: bool
    has_moments: bool

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(gemm: Gemm) -> "Problem":
        m, n, k, batch = (max(size.coefficient, 1) for size in (gemm.m, gemm.n, gemm.k, gemm.batch))
        is_heavy = any(op not in _LIGHT_OPS for op in gemm.epilogue.ops)
        return Problem(m, n, k * DTYPES[gemm.a.dtype].bytes, batch, is_heavy, bool(gemm.moments))


def _longest(*clocks: float) -> float:
    """Limits that are close together also delay each other."""
    return sum(each**5 for each in clocks) ** 0.2


def clocks(config: HopperGemm, p: Problem, c: Clocks = Clocks()) -> float:
    cluster = config.cluster_m * config.cluster_n * config.split_k
    down = ceil_div(p.m, config.tile_m * config.cluster_m)
    blocks = p.batch * down * ceil_div(p.n, config.tile_n * config.cluster_n) * cluster
    multiprocessors = _MULTIPROCESSORS[cluster]
    waves = ceil_div(blocks, multiprocessors)
    together = min(waves, config.blocks_per_sm)
    steps = ceil_div(p.k_bytes, ROW_BYTES * config.split_k)
    is_admitted_early = 2 * blocks <= multiprocessors * config.blocks_per_sm

    rows = min(config.tile_m, p.m)
    filled = (config.tile_m + config.tile_n) * ROW_BYTES
    through_l2 = (rows / config.cluster_n + config.tile_n / config.cluster_m) * ROW_BYTES
    # A wgmma waits for shared memory where its tile is under 64 wide.
    products = config.tile_m / 16 * max(config.tile_n / 2, 16 + config.tile_n / 4)
    step = _longest(
        products + c.step + config.fuses_moments * config.tile_m * c.moments_row,
        (c.shortest_step + config.fuses_moments * config.atoms * c.moments_step) / together,
        filled / c.sm_bandwidth,
        through_l2 * blocks / waves / c.l2_bandwidth,
        c.load_latency / (config.stages - 1) / together,
    )
    step += (cluster > config.split_k) * c.multicast_step
    is_ragged = ceil_div(p.m, config.tile_m) % config.cluster_m or (
        ceil_div(p.n, config.tile_n) % config.cluster_n
    )
    step *= 1 + c.ragged * bool(is_ragged)
    main_loop = waves * steps * step

    values = config.tile_m * config.tile_n / config.split_k
    epilogue = values * (c.epilogue + c.activation * p.is_heavy)
    shown = epilogue
    if config.schedule == "pingpong" or together > 1:
        shown = max(c.unhidden * epilogue, epilogue - steps * step)
    busy = main_loop + epilogue + (waves - 1) * shown
    if config.split_k > 1:
        busy += waves * (c.exchange + c.exchange_value * values * (config.split_k - 1))
        busy += (ceil_div(waves, together) - 1) * c.start
    busy *= 1 + c.crowding * (config.blocks_per_sm > 1)

    start = (not is_admitted_early) * (c.start + (cluster > 1) * c.cluster_start)
    busy += c.roomy * (config.blocks_per_sm == 1)
    if p.has_moments and not config.fuses_moments:
        busy += c.moments_launch + p.batch * p.m * p.k_bytes / c.moments_bandwidth
    weights = p.batch * p.n * p.k_bytes / c.dram_bandwidth
    if is_admitted_early:
        return _longest(c.launch + busy, weights)
    return c.launch + start + _longest(busy, weights)

"""The table of kernel families, and their ranking for a workload with no timing."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from ..options import Options
from ..workloads import Concatenation, Declined, Norm, QuantizedGemm, Workload
from .attention.configs import HopperAttention, TiledAttention
from .attention.projected import HopperProjectedAttention
from .config import Config
from .convolution.configs import StripDepthwise
from .gemm.collective import CollectiveGemm
from .gemm.hopper import HopperGemm
from .gemm.mma import MmaGemm
from .gemm.quantized import AmpereQuantizedGemm
from .gemm.tiled import AmpereGemm, AnyGemm
from .parts import RunParts
from .reduction.configs import RowNorm, StreamingReduction
from .rotary.configs import HopperRotaryGemm, MmaRotaryGemm, WarpRotary
from .routing.configs import BlockRouter, CountingSort, WarpPacking, WarpTopK

# The last family that serves a workload takes any size and alignment.
FAMILIES: tuple[type[Config], ...] = (
    HopperGemm,
    CollectiveGemm,
    MmaGemm,
    AmpereGemm,
    AnyGemm,
    AmpereQuantizedGemm,
    HopperAttention,
    TiledAttention,
    RowNorm,
    StreamingReduction,
    StripDepthwise,
    WarpRotary,
    WarpTopK,
    CountingSort,
    WarpPacking,
    BlockRouter,
    HopperProjectedAttention,
    HopperRotaryGemm,
    MmaRotaryGemm,
    RunParts,
)


def families_for(workload: Workload, options: Options) -> list[type[Config]]:
    if isinstance(workload, QuantizedGemm):  # No other GEMM's main loop can read its B.
        return [AmpereQuantizedGemm]
    if isinstance(workload, Norm):  # It may skip padded tokens, which no other reduction does.
        return [RowNorm]
    if isinstance(workload, Concatenation):
        return [RunParts]
    return [f for f in FAMILIES if isinstance(workload, f.serves) and f.is_offered(options)]


def kernel_versions(workload: Workload, options: Options) -> dict[str, int]:
    """The version of each family that can run a workload or one of its parts."""
    families = (f for each in (workload, *workload.parts) for f in families_for(each, options))
    return {family.stored_name: family.version for family in families}


def fallback(workload: Workload, options: Options) -> Config:
    """The plainest config."""
    return families_for(workload, options)[-1].plainest(workload, options)


@functools.lru_cache(maxsize=1024)
def estimates(workload: Workload, options: Options) -> dict[Config, float]:
    """How many times slower than the best each config should be, best first. Sizes are static."""
    costs: list[tuple[Config, float]] = []
    for family in families_for(workload, options):
        if not family.needs_trial and (configs := list(family.candidates(workload, options))):
            costs += zip(configs, family.cycles_of(configs, workload, options.gpu), strict=True)
    costs.sort(key=operator.itemgetter(1))
    return {config: cycles / costs[0][1] for config, cycles in costs}


def best_of_each_family(ranked: Iterable[Config]) -> list[Config]:
    return [*{type(config): config for config in reversed([*ranked])}.values()]


def on_trial(workload: Workload, options: Options) -> list[Config]:
    """The configs of a static workload that `estimates` leaves out."""
    families = (family for family in families_for(workload, options) if family.needs_trial)
    return [config for family in families for config in family.candidates(workload, options)]


def require_fused_kernel(workload: Workload, options: Options) -> None:
    """Raises Declined unless one kernel can do both parts, at some of their sizes."""
    reasons = [family.refusal(workload, options) for family in families_for(workload, options)[:-1]]
    if all(reasons):
        raise Declined(reasons[0])


def config_from_json(fields: Mapping[str, Any]) -> Config:
    return {family.stored_name: family for family in FAMILIES}[fields["family"]].from_json(fields)

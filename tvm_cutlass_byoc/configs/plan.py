"""The table of kernel families, and a partition's choice among them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..options import Options
from ..workloads import Gemm, Norm, Workload
from .attention import AttentionConfig, HopperAttention
from .base import Config
from .hopper_gemm import HopperGemm
from .norm import NormConfig
from .tiled_gemm import AmpereGemm, AnyGemm

FAMILIES: tuple[type[Config], ...] = (
    HopperGemm,
    AmpereGemm,
    AnyGemm,
    HopperAttention,
    AttentionConfig,
    NormConfig,
)


def candidates(workload: Workload, options: Options) -> list[Config]:
    """Every config that takes a static workload."""
    families = [family for family in FAMILIES if isinstance(workload, family.serves)]
    return [config for family in families for config in family.candidates(workload, options)]


def fallback(workload: Workload, options: Options) -> Config:
    """The plainest kernel, which takes any size and alignment."""
    if isinstance(workload, Gemm):
        return AnyGemm()
    first = candidates(workload, replace(options, sm=86))[0]
    return replace(first, vector=1) if isinstance(workload, Norm) else first  # type: ignore[call-arg]


def config_from_json(fields: Mapping[str, Any]) -> Config:
    family = {family.__name__: family for family in FAMILIES}[fields["family"]]
    return family(**{name: value for name, value in fields.items() if name != "family"})


@dataclass(frozen=True)
class Plan:
    """A call runs `configs[i]`, where i is the number of `limits` that its work exceeds."""

    configs: tuple[Config, ...]
    limits: tuple[int, ...]
    options: Options  # Only those that change what a kernel computes, or where it runs.

    def to_text(self) -> str:
        configs = [config.to_json() for config in self.configs]
        return json.dumps({"configs": configs, "limits": self.limits, **self.options.to_dict()})

    @classmethod
    def from_text(cls, text: str) -> "Plan":
        fields = json.loads(text)
        configs, limits = map(config_from_json, fields.pop("configs")), fields.pop("limits")
        return cls(tuple(configs), tuple(limits), Options.parse(fields))

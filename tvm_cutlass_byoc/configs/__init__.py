"""How to compute: one class for each kernel template. Nothing here imports TVM."""

from .attention import AttentionConfig, HopperAttention
from .base import Config
from .hopper_gemm import HopperGemm
from .norm import NormConfig
from .plan import Plan, candidates, config_from_json, fallback
from .projected import HopperProjectedAttention
from .tiled_gemm import AmpereGemm, AnyGemm

__all__ = [
    "AmpereGemm",
    "AnyGemm",
    "AttentionConfig",
    "Config",
    "HopperAttention",
    "HopperGemm",
    "HopperProjectedAttention",
    "NormConfig",
    "Plan",
    "candidates",
    "config_from_json",
    "fallback",
]

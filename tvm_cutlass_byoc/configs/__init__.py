"""How to compute: one class for each kernel template, with its cost. Nothing here imports TVM."""

from .attention import HopperAttention, TiledAttention
from .base import Config
from .families import (
    FAMILIES,
    candidates,
    config_from_json,
    estimates,
    fallback,
    kernel_versions,
    require_fused_kernel,
)
from .fused import RunParts
from .hopper_gemm import HopperGemm
from .norm import RowNorm
from .plan import Plan, Values, measures
from .projected import HopperProjectedAttention
from .tiled_gemm import AmpereGemm, AnyGemm

"""How to compute: one class for each kernel template, with its cost. Nothing here imports TVM."""

from .attention.configs import HopperAttention, TiledAttention
from .attention.projected import HopperProjectedAttention
from .config import Config
from .families import (
    FAMILIES,
    candidates,
    config_from_json,
    estimates,
    fallback,
    kernel_versions,
    require_fused_kernel,
)
from .gemm.hopper import HopperGemm
from .gemm.tiled import AmpereGemm, AnyGemm
from .norm.configs import RowNorm
from .parts import RunParts
from .plan import Plan, Values, measures

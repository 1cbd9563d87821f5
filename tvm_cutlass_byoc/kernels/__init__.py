"""How to compute: one class for each kernel template, with its cost. Nothing here imports TVM."""

from .config import Config
from .families import (
    FAMILIES,
    best_of_each_family,
    config_from_json,
    estimates,
    fallback,
    kernel_versions,
    on_trial,
    require_fused_kernel,
)
from .parts import RunParts
from .plan import Plan, Values, measures

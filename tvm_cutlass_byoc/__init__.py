"""A CUTLASS backend for Apache TVM.

Each name loads when it is first used, so that `load` works with TVM's runtime alone.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .errors import CutlassError

if TYPE_CHECKING:
    from .integrations import call_stats, optimize
    from .pipeline import (
        build_cutlass_kernels,
        compile_model,
        has_cutlass,
        num_cutlass_partitions,
        partition_for_cutlass,
        tune_cutlass_kernels,
    )
    from .report import explain
    from .runtime.model import load

__version__ = "0.2.0"
__all__ = [
    "CutlassError",
    "build_cutlass_kernels",
    "call_stats",
    "compile_model",
    "explain",
    "has_cutlass",
    "load",
    "num_cutlass_partitions",
    "optimize",
    "partition_for_cutlass",
    "tune_cutlass_kernels",
]
_HOMES = {
    "load": ".runtime.model",
    "explain": ".report",
    "optimize": ".integrations",
    "call_stats": ".integrations",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, ".pipeline"), __name__), name)


def _register_hook() -> None:
    """TVM calls this on import, as a `tvm.backends` entry point."""
    from .backend import patches

    patches.install(replaces_tvms_own=False)


# A checkout that is not installed has no entry point.
if "tvm" in sys.modules:
    _register_hook()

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
    """Register `relax.ext.cutlass`. TVM calls this on import, as a `tvm.backends` entry point."""
    import tvm_ffi

    def generate(*arguments: Any) -> Any:
        from .backend import hook

        return hook.generate(*arguments)

    def review(mod: Any, _: Any) -> Any:
        from .backend import upstream

        return upstream.review_partitions(mod)

    def preprocess_weight(packed: Any, _sm: int, _is_int4: bool) -> Any:
        """TVM's own kernel needs its weights reordered. Ours reads them as they are."""
        return packed.copyto(packed.device)

    tvm_ffi.register_global_func("relax.ext.cutlass", generate, override=True)
    tvm_ffi.register_global_func("cutlass.ft_preprocess_weight", preprocess_weight, override=True)
    if "tvm.relax" in sys.modules:
        partitioner: Any = importlib.import_module("tvm.relax.backend.cuda.cutlass")
        as_pass = sys.modules["tvm"].transform.module_pass
        partitioner.annotate_workspace = as_pass(review, opt_level=0, name="ReviewForCutlass")


# A checkout that is not installed has no entry point.
if "tvm" in sys.modules:
    _register_hook()

"""Models in, Relax out.

Every frontend returns `(mod, params)`. `mod["main"]` takes the inputs and then the weights, and
`params` maps each weight's name to a NumPy array. A frontend loads when it is first called, so
this package imports without any extra installed.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from tvm_cutlass_byoc.errors import CutlassError

if TYPE_CHECKING:
    import numpy as np
    from tvm import IRModule

__all__ = ["from_huggingface"]


def from_huggingface(
    model: Any, *args: Any, **kwargs: Any
) -> tuple[IRModule, dict[str, np.ndarray]]:
    """Import a HuggingFace model, given by hub name, folder or module."""
    _require_extra("huggingface", "torch", "transformers")
    frontend = importlib.import_module(f"{__name__}.huggingface")
    return frontend.from_huggingface(model, *args, **kwargs)


def _require_extra(extra: str, *packages: str) -> None:
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    if missing:
        raise CutlassError(
            f"This frontend needs {' and '.join(missing)}. "
            f"Install the {extra} extra: pip install 'tvm-cutlass-byoc[{extra}]'"
        )

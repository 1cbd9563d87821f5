"""The table from ATen op to the builder. PyTorch decomposes any other op into these."""

from typing import Any

import torch

from . import arithmetic, experts, indexing, layers, layout, reductions, resizing, sizes
from .sites import Converter

# A key is an op's name, which covers all of its overloads, or its name and one overload.
CONVERTERS: dict[str, Converter] = {
    **arithmetic.CONVERTERS,
    **experts.CONVERTERS,
    **indexing.CONVERTERS,
    **layers.CONVERTERS,
    **layout.CONVERTERS,
    **reductions.CONVERTERS,
    **resizing.CONVERTERS,
}


def converter_of(target: Any) -> Converter | None:
    if not isinstance(target, torch._ops.OpOverload):
        return sizes.CONVERTERS.get(target)
    if target.namespace not in ("aten", "prims", "transformers"):
        return None
    name = f"{target.namespace}_{target.__name__}".removeprefix("aten_")
    return CONVERTERS.get(name) or CONVERTERS.get(name.partition(".")[0])

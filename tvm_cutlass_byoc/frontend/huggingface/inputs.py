"""Which inputs a model takes, and their sizes."""

from __future__ import annotations

import inspect
import operator
from dataclasses import dataclass

import torch

from tvm_cutlass_byoc.errors import CutlassError

Extent = int | tuple[int, int]


@dataclass(frozen=True)
class Range:
    """A dynamic dimension."""

    name: str
    low: int
    high: int


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int | Range, ...]
    dtype: torch.dtype


def describe_inputs(module: torch.nn.Module, batch: Extent, seq: Extent) -> list[Input]:
    config, kind = module.config, type(module).__name__
    rows = _dimension("batch", batch)
    if module.main_input_name == "pixel_values" and hasattr(config, "image_size"):
        size = config.image_size
        image = (size, size) if isinstance(size, int) else tuple(size)
        return [Input("pixel_values", (rows, config.num_channels, *image), module.dtype)]
    if module.main_input_name != "input_ids" or getattr(config, "is_encoder_decoder", False):
        raise CutlassError(
            f"{kind} is not a single stack over input_ids or pixel_values. "
            "Pass its encoder, or export it to ONNX and use from_onnx."
        )

    tokens = _dimension("seq", seq)
    longest, limit = tokens.high if isinstance(tokens, Range) else tokens, _max_length(module)
    if limit is not None and longest > limit:
        raise CutlassError(
            f"seq reaches {longest}, but {kind} has positions for {limit} tokens. "
            f"Pass a seq of at most {limit}."
        )
    names = ["input_ids", "attention_mask"]
    if getattr(config, "type_vocab_size", 0) > 1:
        names.append("token_type_ids")
    accepted = inspect.signature(module.forward).parameters
    shape = (rows, 2, tokens) if kind.endswith("ForMultipleChoice") else (rows, tokens)
    return [Input(name, shape, torch.int64) for name in names if name in accepted]


def _dimension(name: str, extent: Extent) -> int | Range:
    try:
        bounds = extent if isinstance(extent, tuple | list) else (extent, extent)
        low, high = map(operator.index, bounds)
    except (TypeError, ValueError):
        low = high = 0
    if not 1 <= low <= high:
        raise CutlassError(
            f"{name} is {extent!r}. Pass a positive integer, or a (low, high) pair of them."
        )
    return low if low == high else Range(name, low, high)


def _max_length(module: torch.nn.Module) -> int | None:
    positions = getattr(module.config, "max_position_embeddings", None)
    if positions is None or positions <= 0:
        return None
    # RoBERTa and its kin count positions from just past the padding index.
    words = module.get_input_embeddings()
    reserved = [
        table.padding_idx + 1
        for table in module.modules()
        if isinstance(table, torch.nn.Embedding) and table is not words
        if table.num_embeddings == positions and table.padding_idx is not None
    ]
    return positions - max(reserved, default=0)

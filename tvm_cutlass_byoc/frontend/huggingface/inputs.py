"""Which inputs a model takes, and their sizes."""

import operator
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import CutlassError
from ...runtime.text import embedding, reranking
from ..torch.calls import ModuleCall, dtype_name, parameter_names
from ..tracing import limits
from ..tracing.inputs import InputSpec, declare
from . import token_types

Extent = int | tuple[int, int]

_USUAL_IMAGE = 224  # For a network that takes any size, and so has none in its config.


@dataclass(frozen=True)
class Sizes:
    """As `from_huggingface` takes them."""

    batch: Extent
    seq: Extent
    decoder_seq: Extent | None = None
    image_size: int | tuple[Extent, Extent] | None = None
    choices: Extent | None = None


def describe_call(module: torch.nn.Module, given: Sizes) -> ModuleCall:
    specs, sizes = _specs(module), _extents(module, given)
    used = {dim for spec in specs for dim in spec.dims or ()}
    for name, dim in {"decoder_seq": None, "choices": None, "image_size": "height"}.items():
        if getattr(given, name) is not None and (dim or name) not in used:
            raise CutlassError(f"{name} does not apply to a {type(module).__name__}. Leave it out.")
    if any(spec.name == "input_ids" for spec in specs):
        _check_length(module, sizes["seq"])
    inputs = declare(specs, {spec.name: list(map(sizes.get, spec.dims or ())) for spec in specs})
    examples = [
        torch.ones([1] * len(x.shape), dtype=getattr(torch, x.dtype)) for x in inputs.values()
    ]
    if _shifts_its_own_ids(module):
        # Export would take a `seq - 1` of 1 for a fact, and mBART looks for a last real token.
        examples = [each.repeat(1, 3) for each in examples]
        examples[0] *= module.config.pad_token_id != 1
    is_resized = (sizes["height"], sizes["width"]) != _image_size(module, None)
    if is_resized and "interpolate_pos_encoding" in parameter_names(module):
        set_keywords(module, interpolate_pos_encoding=True)
    return ModuleCall(
        module,
        inputs,
        examples,
        lambda tensors: ((), dict(zip(inputs, tensors, strict=True), return_dict=True)),
    )


def text_head(module: torch.nn.Module) -> Any:
    """The head of an embedding model or a reranker, or None."""
    return getattr(module, embedding.HEAD, None) or getattr(module, reranking.HEAD, None)


def set_keywords(module: torch.nn.Module, **keywords: Any) -> None:
    """For every later call, so that the module stays the reference for its import."""
    module.register_forward_pre_hook(
        lambda _, args, given: (args, given | keywords), with_kwargs=True
    )


def max_length(module: torch.nn.Module) -> int | None:
    """How many tokens the model has positions for."""
    config = getattr(module.config, "text_config", module.config)
    names = "max_position_embeddings", "max_target_positions"
    positions = next(filter(None, (getattr(config, name, None) for name in names)), None)
    if positions is None or positions <= 0:
        return None
    # RoBERTa and its kin count positions from just past the padding index.
    reserved = [
        table.padding_idx + 1
        for name, table in module.named_modules()
        if isinstance(table, torch.nn.Embedding) and "position" in name
        if table.num_embeddings == positions and table.padding_idx is not None
    ]
    return positions - max(reserved, default=0)


def _specs(module: torch.nn.Module) -> list[InputSpec]:
    accepted, main, dtype = (
        parameter_names(module),
        module.main_input_name,
        dtype_name(module.dtype),
    )
    if main == "pixel_values":
        specs = [_image(module, "batch")]
    elif main == "input_values":
        specs = [InputSpec(main, dtype, ["batch", "seq"])]
    elif main == "input_features" and hasattr(module.config, "max_source_positions"):
        # Whisper's clips have one length, which its convolutions halve.
        frames = 2 * module.config.max_source_positions
        specs = [InputSpec(main, dtype, ["batch", module.config.num_mel_bins, frames])]
    elif main == "input_ids" and main in accepted:
        specs = _tokens(module)
    else:
        raise CutlassError(
            f"{type(module).__name__} takes {accepted[0]}, and not text, images or sound. "
            "Use from_torch with example inputs."
        )
    if "return_loss" in accepted and hasattr(module, "logit_scale"):  # As CLIP, it has two towers.
        specs = [*_tokens(module), _image(module, "images")]
    if "decoder_input_ids" in accepted and not _shifts_its_own_ids(module):
        specs.append(InputSpec("decoder_input_ids", "int64", ["batch", "decoder_seq"]))
    return specs


def _shifts_its_own_ids(module: torch.nn.Module) -> bool:
    """sentence-transformers gives a decoder no input, and BART then makes one from `input_ids`."""
    return hasattr(module, embedding.HEAD) and "decoder_input_ids" in parameter_names(module)


def _tokens(module: torch.nn.Module) -> list[InputSpec]:
    has_choices = type(module).__name__.endswith("ForMultipleChoice")
    dims = ["batch", *["choices"] * has_choices, "seq"]
    names = ["input_ids", "attention_mask"]
    head = text_head(module)
    are_given = head is not None and head.config.tokenizer.has_types
    if token_types.are_read(module) and (
        are_given or token_types.default_to_zeros(module, len(dims))
    ):
        names.append(token_types.NAME)
    return [InputSpec(name, "int64", dims) for name in names if name in parameter_names(module)]


def _image(module: torch.nn.Module, batch: str) -> InputSpec:
    channels = getattr(_vision_config(module), "num_channels", 3)
    return InputSpec("pixel_values", dtype_name(module.dtype), [batch, channels, "height", "width"])


def _vision_config(module: torch.nn.Module) -> Any:
    return getattr(module.config, "vision_config", None) or module.config


def _image_size(module: torch.nn.Module, size: Any) -> tuple[Extent, ...]:
    if size is None:
        size = getattr(_vision_config(module), "image_size", None) or _USUAL_IMAGE
    pair = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return tuple(checked_extent("image_size", side) for side in pair)


def _extents(module: torch.nn.Module, given: Sizes) -> dict[Any, Extent]:
    """By the name of each dimension."""
    height, width = _image_size(module, given.image_size)
    defaults = {"batch": None, "seq": None, "decoder_seq": given.seq, "choices": 2}
    sizes = {
        name: checked_extent(
            name, default if getattr(given, name) is None else getattr(given, name)
        )
        for name, default in defaults.items()
    }
    return {**sizes, "images": sizes["batch"], "height": height, "width": width}


def checked_extent(name: str, extent: Any) -> Extent:
    try:
        bounds = extent if isinstance(extent, tuple | list) else (extent, extent)
        low, high = map(operator.index, bounds)
    except (TypeError, ValueError):
        low = high = 0
    if not 1 <= low <= high <= limits.DIMENSION:
        raise CutlassError(
            f"{name} is {extent!r}. Pass a positive integer, or a (low, high) pair of them."
        )
    return low if low == high else (low, high)


def _check_length(module: torch.nn.Module, seq: Extent) -> None:
    longest, limit = seq[1] if isinstance(seq, tuple) else seq, max_length(module)
    if limit is not None and longest > limit:
        raise CutlassError(
            f"seq reaches {longest}, but {type(module).__name__} has positions for {limit} "
            f"tokens. Pass a seq of at most {limit}."
        )

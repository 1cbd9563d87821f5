"""What a model does with `token_type_ids`. A loaded model takes missing ones as zeros."""

from typing import Any

import torch

from ..torch.calls import named_outputs, parameter_names

NAME = "token_type_ids"


def are_read(module: torch.nn.Module) -> bool:
    """Whether giving them may change the model's outputs."""
    count = _count(module)
    return NAME in parameter_names(module) and (count is None or count > 1)


def default_to_zeros(module: torch.nn.Module, rank: int) -> bool:
    """So they do where there is a table of types, and in XLNet. GPT-2 would add a word's vector."""
    if _count(module) is not None:
        return True
    ones = torch.ones([1] * (rank - 1) + [2], dtype=torch.int64)
    try:
        with torch.no_grad():
            without, with_zeros = (
                named_outputs(module(input_ids=ones, attention_mask=ones, **types)).values()
                for types in ({}, {NAME: torch.zeros_like(ones)})
            )
    except Exception:  # It needs other inputs too, or types of another shape.
        return False
    tolerance = max(8 * torch.finfo(module.dtype).eps, 1e-4)
    pairs = zip(without, with_zeros, strict=True)
    return all(torch.allclose(a, b, tolerance, tolerance) for a, b in pairs)


def _count(module: Any) -> int | None:
    """How many types the config has, if it says."""
    for config in (module.config, getattr(module.config, "text_config", module.config)):
        if hasattr(config, "type_vocab_size"):
            return config.type_vocab_size or 0
    return None

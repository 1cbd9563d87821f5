"""Merges the adapter that transformers has loaded, through PEFT, into its base weights."""

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper

from ...errors import CutlassError


def merge_adapter(module: torch.nn.Module) -> None:
    """Each layer gets its own name back, so that the weights are named as the base model's are."""
    for name, layer in module.named_children():
        if isinstance(layer, AuxiliaryTrainingWrapper):
            layer = layer.unload_and_optionally_merge_module(True, False, None)
        elif isinstance(layer, BaseTunerLayer):
            base = layer.get_base_layer()
            # A weight that is tied to this one must stay as it is.
            base.weight = torch.nn.Parameter(base.weight.clone(), requires_grad=False)
            try:
                layer.merge()
            except (NotImplementedError, ValueError) as error:
                raise CutlassError(f"PEFT cannot merge the adapter of {name}: {error}") from error
            layer = base
        setattr(module, name, layer)
        merge_adapter(layer)

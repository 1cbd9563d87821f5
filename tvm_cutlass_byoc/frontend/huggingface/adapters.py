"""Merges a checkpoint's adapter into its base weights, through PEFT."""

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from ...errors import CutlassError
from .checkpoints import Checkpoint

_NAME = "default"


def with_adapter(
    module: torch.nn.Module, checkpoint: Checkpoint
) -> tuple[torch.nn.Module, set[str]]:
    """Also returns the names of the weights that the adapter replaces whole."""
    wrapped = peft.get_peft_model(
        module, peft.PeftConfig.from_pretrained(checkpoint.name, **checkpoint.options)
    )
    report = wrapped.load_adapter(checkpoint.name, _NAME, torch_device="cpu", **checkpoint.options)
    if odd := sorted({*report.missing_keys, *report.unexpected_keys}):
        raise CutlassError(
            f"The adapter in {checkpoint.name} does not suit a {type(module).__name__} at "
            f"{odd[0].removeprefix('base_model.model.')}. Load it with PEFT, call "
            "merge_and_unload(), and pass that module."
        )
    saved = f".modules_to_save.{_NAME}"
    replaced = {name.replace(saved, "") for name, _ in module.named_parameters() if saved in name}
    for layer in (each for each in module.modules() if isinstance(each, BaseTunerLayer)):
        base = layer.get_base_layer()  # A weight that is tied to this one must stay as it is.
        base.weight = torch.nn.Parameter(base.weight.clone(), requires_grad=False)
    try:
        return wrapped.merge_and_unload().eval(), replaced
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise CutlassError(
            f"PEFT cannot merge the adapter in {checkpoint.name}: {error}"
        ) from error

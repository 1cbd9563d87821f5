"""A hub name, a folder or a module becomes a module of our own, on the CPU and in eval mode."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from ...errors import CutlassError
from ..torch.exporting import own_copy
from .adapters import merge_adapter, refusal
from .checkpoints import Checkpoint
from .sentences import NotEmbedded, SentenceHead, head_of

# Pre-training heads are of no use in inference: such a checkpoint stands for its encoder.
_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
# Checkpoints of an encoder often leave this out, and then it must not run with random weights.
_OPTIONAL_PART = "pooler"


def load_model(
    model: str | os.PathLike[str] | torch.nn.Module, dtype: str | None = None, **hub: Any
) -> torch.nn.Module:
    """The module that `from_huggingface` imports, which is also the reference for its outputs.

    A `dtype` of None keeps the model's own. `hub` may give `revision`, `token` and `subfolder`.
    """
    is_embedder = any(kind.__name__ == "SentenceTransformer" for kind in type(model).__mro__)
    if is_embedder:
        return _from_sentence_transformer(model, dtype, **hub)
    if isinstance(model, transformers.PreTrainedModel):
        if given := [name for name, value in hub.items() if value is not None]:
            raise CutlassError(f"{given[0]} does not apply to a loaded module. Leave it out.")
        module = own_copy(model)
        module = module.to(getattr(torch, dtype)) if dtype else module
    elif isinstance(model, str | os.PathLike):
        module = _from_pretrained(Checkpoint.locate(os.fspath(model), **hub), dtype)
    else:
        raise CutlassError(
            f"Cannot import a {type(model).__name__}. Pass a hub name, a folder, a "
            "SentenceTransformer or a transformers.PreTrainedModel, or use from_torch."
        )
    module.config.use_cache = False
    if module.config._attn_implementation not in ("eager", "sdpa"):
        module.set_attn_implementation("eager")
    return module.eval()


def _from_sentence_transformer(model: Any, dtype: str | None, **hub: Any) -> torch.nn.Module:
    try:
        head = SentenceHead(model)
    except NotEmbedded as cause:
        raise CutlassError(f"Cannot import this model: {cause}. Use optimize for it.") from None
    head.attach_to(module := load_model(model[0].auto_model, dtype, **hub))
    return module


def _from_pretrained(checkpoint: Checkpoint, dtype: str | None) -> torch.nn.Module:
    name, options = checkpoint.name, checkpoint.options | {"trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **options)
        # A config may ask for a kernel of its trainer's, such as FlashAttention. We bring our own.
        if config._attn_implementation not in ("eager", "sdpa"):
            config._attn_implementation = None
        module, report = _model_class(config).from_pretrained(
            name, config=config, dtype=dtype or "auto", output_loading_info=True, **options
        )
        # Where PEFT is installed, transformers has applied the adapter.
        if not getattr(module, "_hf_peft_config_loaded", False):
            merge_adapter(module, checkpoint)
        elif unset := sorted(report["missing_keys"]):
            raise refusal(checkpoint, f"transformers leaves {unset[0]} unset")
        head = head_of(checkpoint)
    except CutlassError:
        raise
    except Exception as error:  # The hub, JSON, safetensors and pickle each raise their own.
        checkpoint.check_not_pointers()
        cause = str(error).strip().partition("\n")[0]
        where = "" if Path(name).exists() else "No such folder exists, so the hub was asked. "
        raise CutlassError(
            f"Cannot load the model {name!r}: {cause}\n{where}"
            "Pass a name on the HuggingFace hub, or a whole folder from save_pretrained. Code that "
            "comes with a model is never run: load such a model yourself and pass the module."
        ) from error

    missing = set(report["missing_keys"])
    optional = {key for key in missing if key.startswith(f"{_OPTIONAL_PART}.")}
    if optional:
        setattr(module, _OPTIONAL_PART, None)
    # A weight that only training reads may be missing. The import shows which those are.
    module.missing_weights = missing - optional
    require_weights(module, module.missing_weights - dict(module.named_parameters()).keys())
    if head:
        head.attach_to(module)
    return module


def require_weights(module: torch.nn.Module, names: Iterable[str]) -> None:
    """Refuses the module if its checkpoint lacked any of these, which are then random."""
    if lacking := sorted(set(names) & getattr(module, "missing_weights", set())):
        raise CutlassError(
            f"{module.name_or_path} lacks these weights: {', '.join(lacking)}. "
            "Save the whole model again with save_pretrained."
        )


def _model_class(config: transformers.PretrainedConfig) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        if is_model and not name.endswith(_PRETRAINING_HEADS):
            return named
    return transformers.AutoModel

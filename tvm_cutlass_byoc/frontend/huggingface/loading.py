"""A hub name, a folder or a module becomes a module of our own, on the CPU and in eval mode."""

from __future__ import annotations

import copy
import itertools
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from tvm_cutlass_byoc.errors import CutlassError

# Pre-training heads are of no use in inference: such a checkpoint stands for its encoder.
_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
# Checkpoints of an encoder often leave this out, and then it must not run with random weights.
_OPTIONAL_PART = "pooler"


def load_model(model: str | os.PathLike[str] | torch.nn.Module) -> torch.nn.Module:
    """The module that `from_huggingface` imports, which is also the reference for its outputs."""
    if isinstance(model, transformers.PreTrainedModel):
        module = _copy_structure(model)
    elif isinstance(model, str | os.PathLike):
        module = _from_pretrained(os.fspath(model))
    else:
        raise CutlassError(
            f"Cannot import a {type(model).__name__}. "
            "Pass a hub name, a folder or a transformers.PreTrainedModel."
        )
    module.config.use_cache = False
    if module.config._attn_implementation not in ("eager", "sdpa"):
        module.set_attn_implementation("eager")
    return module.eval()


def _copy_structure(module: torch.nn.Module) -> torch.nn.Module:
    """A copy that shares the memory of CPU weights."""
    shared = {}
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        if tensor.is_meta:
            raise CutlassError("The module is on the meta device. Load its weights first.")
        view = tensor.detach().cpu()
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        shared[id(tensor)] = torch.nn.Parameter(view, requires_grad=False) if is_parameter else view
    return copy.deepcopy(module, shared)


def _from_pretrained(name: str) -> torch.nn.Module:
    folder = Path(name).expanduser()
    if folder.exists():
        if not (folder / "config.json").is_file():
            raise CutlassError(
                f"{name} is not a folder with a config.json. "
                "Pass the folder that save_pretrained wrote."
            )
        name = str(folder)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        module, report = _model_class(config).from_pretrained(
            name, config=config, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # The hub, JSON, safetensors and pickle each raise their own.
        cause = str(error).strip().partition("\n")[0]
        raise CutlassError(
            f"Cannot load the model {name!r}: {cause}\n"
            "Pass a name on the HuggingFace hub, or a whole folder from save_pretrained. Code that "
            "comes with a model is never run: load such a model yourself and pass the module."
        ) from error

    missing = set(report["missing_keys"])
    optional = {key for key in missing if key.startswith(f"{_OPTIONAL_PART}.")}
    if optional:
        setattr(module, _OPTIONAL_PART, None)
    if missing - optional:
        raise CutlassError(
            f"{name} lacks these weights: {', '.join(sorted(missing - optional))}. "
            "Save the whole model again with save_pretrained."
        )
    return module


def _model_class(config: transformers.PretrainedConfig) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        if is_model and not name.endswith(_PRETRAINING_HEADS):
            return named
    return transformers.AutoModel

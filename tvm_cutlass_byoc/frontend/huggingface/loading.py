"""A hub name, a folder or a module becomes a module of our own, on the CPU and in eval mode."""

import importlib.util
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import transformers

from ...errors import CutlassError
from ...runtime.text import embedding, reranking
from ..torch.exporting import own_copy
from .checkpoints import Checkpoint, cause_of
from .cross_encoders import RerankingHead, looks_like_reranker
from .sentence_folders import SentenceFolder, load_source
from .sentences import SentenceHead, Unsupported

# Pre-training heads are of no use in inference: such a checkpoint stands for its encoder.
_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
# Checkpoints of an encoder often leave this out, and then it must not run with random weights.
_OPTIONAL_PART = "pooler"
_PLAIN_ATTENTION = ("eager", "sdpa")


def load_model(
    model: str | os.PathLike[str] | torch.nn.Module,
    dtype: str | None = None,
    outputs: Sequence[str] | None = None,
    **hub: Any,
) -> torch.nn.Module:
    """The module that `from_huggingface` imports, which is also the reference for its outputs.

    A `dtype` of None keeps the model's own. If `outputs` are the transformer's alone, whatever
    follows it need not be supported. `hub` may give `revision`, `token` and `subfolder`.
    """
    is_alone = embedding.OUTPUT not in (outputs or [embedding.OUTPUT])
    if isinstance(model, str | os.PathLike):
        return _from_checkpoint(Checkpoint.locate(os.fspath(model), **hub), dtype, is_alone)
    kinds = (k for k in type(model).__mro__ if k.__module__.startswith("sentence_transformers."))
    is_sentence_model = "BaseModel" in (names := {kind.__name__ for kind in kinds})
    if not (is_sentence_model or isinstance(model, transformers.PreTrainedModel)):
        raise CutlassError(
            f"Cannot import a {type(model).__name__}. Pass a hub name, a folder, a "
            "SentenceTransformer, a CrossEncoder or a PreTrainedModel, or use from_torch."
        )
    if given := [name for name, value in hub.items() if value is not None]:
        raise CutlassError(f"{given[0]} does not apply to a loaded module. Leave it out.")
    copy = own_copy(model)
    copy = copy.to(getattr(torch, dtype)) if dtype else copy
    if not is_sentence_model:
        return _for_tracing(copy)
    try:
        if "CrossEncoder" in names:
            module = load_model(copy.transformers_model)
            setattr(module, reranking.HEAD, RerankingHead.of(copy))
            return module
        return _with_head(copy)
    except Unsupported as cause:
        if is_alone and copy.transformers_model is not None:
            return load_model(copy.transformers_model)
        raise _not_whole("this model", cause) from None


def _for_tracing(module: torch.nn.Module) -> torch.nn.Module:
    module.config.use_cache = False
    if module.config._attn_implementation not in _PLAIN_ATTENTION:
        module.set_attn_implementation("eager")
    return module.eval()


def _with_head(model: Any) -> torch.nn.Module:
    """The transformer of a SentenceTransformer that is our own. The two share their weights."""
    head = SentenceHead(model)
    module = load_model(transformer := model[0].auto_model)
    _for_tracing(transformer)  # The source runs on the CPU too.
    head.attach_to(module)
    return module


def _not_whole(name: str, cause: object) -> CutlassError:
    return CutlassError(
        f"Cannot import all of {name}: {cause}. Load it yourself and use optimize. For its "
        'transformer alone, name that one\'s outputs, such as outputs=["last_hidden_state"] or '
        "--outputs last_hidden_state."
    )


def _from_checkpoint(checkpoint: Checkpoint, dtype: str | None, is_alone: bool) -> torch.nn.Module:
    with checkpoint.loading():
        if folder := SentenceFolder.of(checkpoint):
            try:
                if folder.has_head():
                    return _from_sentence_folder(folder, dtype)
            except Unsupported as cause:
                if not is_alone:
                    raise _not_whole(checkpoint.name, cause) from cause
        whole, checkpoint = (
            (folder.root, folder.transformer) if folder else (checkpoint, checkpoint)
        )
        config = _config(checkpoint, folder.config_overrides if folder else {})
        module, report = _load(_model_class(config), checkpoint, config, dtype)
    # A class that transformers lacks, such as ColBERT's, may hold more than its transformer.
    foreign = [name for name in config.architectures or () if not hasattr(transformers, name)]
    if foreign and (unused := sorted(report["unexpected_keys"])) and not is_alone:
        raise _not_whole(checkpoint.name, f"it is a {foreign[0]}, whose {unused[0]} would be lost")
    module = _for_tracing(_note_missing(module, report))
    is_saved_whole = folder and folder.kind == "CrossEncoder"
    if is_saved_whole or looks_like_reranker(module):
        with checkpoint.loading():
            checkpoint.fetch_tokenizer()
            _add_reranking(module, whole)
    return module


def _add_reranking(module: torch.nn.Module, checkpoint: Checkpoint) -> None:
    """A classifier that cannot rerank is still a whole model, and keeps its logits."""
    try:
        if checkpoint.find("adapter_config.json"):
            raise Unsupported("it has an adapter")
        attention = {"attn_implementation": module.config._attn_implementation}
        source = load_source("CrossEncoder", checkpoint, attention)
        setattr(module, reranking.HEAD, RerankingHead.of(source))
    except CutlassError:
        raise
    except Exception as error:  # The probes run its tokenizer and its forward, which may raise.
        cause = cause_of(error).rstrip(".")
        warnings.warn(f"{checkpoint.name} will have no predict or rank: {cause}.", stacklevel=2)


def _from_sentence_folder(folder: SentenceFolder, dtype: str | None) -> torch.nn.Module:
    config = _config(folder.transformer, folder.config_overrides)
    module = _with_head(folder.load(config, dtype))
    # sentence-transformers does not say which weights it found none for, so a second load must.
    _, report = _load(type(module), folder.transformer, module.config, None)
    return _note_missing(module, report)


def _config(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Any:
    options = {**overrides, **checkpoint.options, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(checkpoint.name, **options)
    # A config may ask for a kernel of its trainer's, such as FlashAttention. We bring our own.
    if config._attn_implementation not in _PLAIN_ATTENTION:
        config._attn_implementation = None
    return config


def _load(kind: Any, checkpoint: Checkpoint, config: Any, dtype: str | None) -> tuple[Any, Any]:
    """The module, and the report of the weights that are missing or left over."""
    # transformers would load an adapter itself, and lose a DoRA's magnitudes and any saved head.
    with mock.patch("transformers.integrations.peft.is_peft_available", lambda: False):
        module, report = kind.from_pretrained(
            checkpoint.name,
            config=config,
            dtype=dtype or "auto",
            output_loading_info=True,
            trust_remote_code=False,
            **checkpoint.options,
        )
    if checkpoint.find("adapter_config.json"):
        if not importlib.util.find_spec("peft"):
            raise CutlassError(f"{checkpoint.name} has an adapter. Run `pip install peft`.")
        from .adapters import with_adapter

        module, replaced = with_adapter(module, checkpoint)
        report["missing_keys"] = set(report["missing_keys"]) - replaced
    return module, report


def _note_missing(module: torch.nn.Module, report: Mapping[str, Any]) -> torch.nn.Module:
    missing = set(report["missing_keys"])
    head = getattr(module, embedding.HEAD, None)
    is_read = head is not None and f"{_OPTIONAL_PART}_output" in head.output_path
    optional = {key for key in missing if key.startswith(f"{_OPTIONAL_PART}.") and not is_read}
    if optional:
        setattr(module, _OPTIONAL_PART, None)
    # A weight that only training reads may be missing. The import shows which those are.
    module.missing_weights = missing - optional
    require_weights(module, module.missing_weights - dict(module.named_parameters()).keys())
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

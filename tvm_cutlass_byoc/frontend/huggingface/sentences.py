"""What sentence-transformers adds to a transformer: pooling and later layers, and a tokenizer."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from ...runtime import embedding
from ...runtime.embedding import EmbeddingConfig
from ...runtime.tokens import Tokenizer, TokenizerSettings
from ..torch.exporting import own_copy
from .checkpoints import Checkpoint

_LATER_KINDS = {"Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"}
PROBES = ("", " Two  words\n", "Ünïcode, 漢字 and 🙂", "long " * 600)


class NotEmbedded(Exception):
    """Why the embeddings of a sentence-transformers model cannot be compiled."""


class _Source:
    """Holds a SentenceTransformer where PyTorch takes it for no submodule, and never copies it."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __deepcopy__(self, memo: Any) -> "_Source":
        return self


class SentenceHead(torch.nn.Module):
    """Adds the output `sentence_embedding` to the transformer that holds it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._source = _Source(model)
        first, *later = model
        kinds = [type(module).__name__ for module in later]
        if unknown := set(kinds) - _LATER_KINDS:
            raise NotEmbedded(f"its {', '.join(sorted(unknown))} is not supported")
        if "Pooling" not in kinds or not hasattr(first, "auto_model"):
            raise NotEmbedded("it is not a transformer with pooling")
        self.layers = own_copy(torch.nn.ModuleList(later)).float()
        self.width = model.truncate_dim
        if not getattr(model.tokenizer, "is_fast", False):
            raise NotEmbedded("it has no tokenizer.json")
        self.config = EmbeddingConfig(
            TokenizerSettings.of(model.tokenizer),
            {name: prompt or "" for name, prompt in model.prompts.items()},
            model.default_prompt_name,
            pools_prompt=all(getattr(module, "include_prompt", True) for module in later),
        )
        self.definition = model.tokenizer.backend_tokenizer.to_str()
        tokenizer = Tokenizer(self.definition, self.config.tokenizer)
        has_task_lengths = any(getattr(first, f"{x}_length", None) for x in ("query", "document"))
        if has_task_lengths or not tokenizes_alike(
            first, tokenizer, [*PROBES, *model.tokenizer.all_special_tokens]
        ):
            raise NotEmbedded("its texts are not tokenized by its tokenizer.json alone")

    def attach_to(self, module: torch.nn.Module) -> None:
        setattr(module, embedding.HEAD, self.to(module.dtype))
        module.forward = _Embedding(module)

    def encode_by_source(self, texts: Sequence[str]) -> np.ndarray:
        """The vectors of sentence-transformers' own `encode`, in float32 and with no prompt."""
        model = own_copy(self._source.model).float()
        return model.encode(list(texts), prompt="", show_progress_bar=False)

    def files(self) -> dict[str, bytes]:
        return {
            embedding.CONFIG: self.config.to_json(),
            embedding.TOKENIZER: self.definition.encode(),
        }

    def forward(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        features = {"token_embeddings": states, "attention_mask": mask}
        for layer in self.layers:
            features = layer(features)
        return features[embedding.OUTPUT][:, : self.width]


class _Embedding:
    """A transformer's `forward`, followed by its head. Unlike a closure, it can be copied."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    def __call__(self, *, attention_mask: torch.Tensor, **inputs: Any) -> Any:
        module, head = self.module, getattr(self.module, embedding.HEAD)
        seen = pooled = attention_mask
        if not head.config.pools_prompt:
            seen, pooled = attention_mask.clamp(max=1), (attention_mask == 1).long()
        # A checkpoint may name a class whose outputs are those of a task.
        has_task = module.base_model is not module and not hasattr(module, "encoder")
        extra = {"output_hidden_states": True} if has_task else {}
        outputs = dict(type(module).forward(module, attention_mask=seen, **inputs | extra))
        states = outputs["hidden_states"][-1] if has_task else outputs["last_hidden_state"]
        if not inputs.get("output_hidden_states"):
            outputs.pop("hidden_states", None)
        return transformers.utils.ModelOutput(outputs | {embedding.OUTPUT: head(states, pooled)})


def head_of(checkpoint: Checkpoint) -> SentenceHead | None:
    """That of a sentence-transformers checkpoint. One that cannot be compiled gets a warning."""
    types = [entry["type"] for entry in checkpoint.read_json("modules.json", in_root=True) or ()]
    later = [kind for each in types if (kind := each.rpartition(".")[2]) != "Transformer"]
    if not later:
        return None
    try:
        return SentenceHead(_load(checkpoint, types))
    except NotEmbedded as cause:
        warnings.warn(
            f"{checkpoint.name} is a sentence-transformers model, and only its transformer is "
            f"imported: {cause}. Apply its {', '.join(later)} to the token states to get its "
            "embeddings.",
            stacklevel=2,
        )
        return None


def _load(checkpoint: Checkpoint, types: Sequence[str]) -> Any:
    settings = checkpoint.read_json("config_sentence_transformers.json", in_root=True) or {}
    if (kind := settings.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise NotEmbedded(f"it is a {kind}")
    if not all(each.startswith("sentence_transformers.") for each in types):
        raise NotEmbedded("it has code of its own, which is never run")
    hub = {name: checkpoint.options.get(name) for name in ("revision", "token")}
    try:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(checkpoint.name, device="cpu", trust_remote_code=False, **hub)
    except Exception as error:  # It may be missing, and each of its modules raises its own.
        raise NotEmbedded(f"sentence-transformers does not load it ({error})") from error


def tokenizes_alike(transformer: Any, tokenizer: Tokenizer, texts: Sequence[Any]) -> bool:
    """Whether `tokenizer` gives what a module of sentence-transformers does, for each text."""
    for text in texts:
        theirs, tokens = type(transformer).preprocess(transformer, [text]), tokenizer([text])
        ours = tokens.padded(slice(None), int(tokens.lengths[0]))
        tensors = (name for name, value in theirs.items() if torch.is_tensor(value))
        if not all(np.array_equal(theirs[name], ours.get(name, ())) for name in tensors):
            return False
    return True

"""What sentence-transformers adds to a transformer: pooling and later layers, and a tokenizer."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from ...runtime.text import embedding
from ...runtime.text.embedding import EmbeddingConfig
from ...runtime.text.encoder import TASK_PROMPTS
from ...runtime.text.tokens import Tokenizer, TokenizerSettings
from ..settings import Settings
from ..torch.exporting import own_copy

# The modules that may follow the transformer. Their own `forward` is traced, and reads these.
_FEATURE_NAMES = ("module_input_name", "module_output_name")
LATER_MODULES = {
    "Pooling": ("embedding_dimension", "pooling_mode", "include_prompt"),
    "Dense": (
        *("in_features", "out_features", "bias", "activation_function", "use_residual"),
        *_FEATURE_NAMES,
    ),
    "Normalize": _FEATURE_NAMES,
    "LayerNorm": ("dimension",),
    "Dropout": ("dropout",),
}
_METHODS = ("forward", "preprocess", "encode", "encode_query", "encode_document", "predict")
_USUAL_TOKENIZING = {"add_special_tokens": True, "return_tensors": "pt"}
PROBES = ("", " Two  words\n", "Ünïcode, 漢字 and 🙂", "long " * 600)


class Unsupported(Exception):
    """Why a sentence-transformers model cannot be imported whole."""


@contextmanager
def reading(
    values: Mapping[str, Any], neutral: Mapping[str, Any] | None = None
) -> Iterator[Settings]:
    """Yields settings, and then refuses those that the block left unread."""
    yield (settings := Settings(values, neutral))
    try:
        settings.refuse_unread()
    except ValueError as error:
        raise Unsupported(error) from None


@dataclass(frozen=True)
class TextSettings:
    """How a model gives texts to its transformer, and which output it takes back."""

    tokenizer: TokenizerSettings
    definition: str  # The text of its tokenizer.json.
    prompts: dict[str, str]
    task_lengths: dict[str, int]
    output_path: tuple[str | int, ...]
    feature: str  # The name that the later modules have for that output.


def text_settings(model: Any) -> TextSettings:
    first = model[0]
    first.unpad_inputs = False  # Only FlashAttention reads a batch with no padding.
    with reading(first.get_config_dict()) as settings:
        settings.ignore("transformer_task", "unpad_inputs")  # The task chose the class.
        output = _output_path(settings["modality_config"]), settings["module_output_name"]
        max_length = _max_length(settings.get("processing_kwargs", {}))
        lengths = {task: settings.get(f"{task}_length") for task in TASK_PROMPTS}
    if not getattr(first.tokenizer, "is_fast", False):
        raise Unsupported("it has no tokenizer.json")
    tokenizer = TokenizerSettings.of(first.tokenizer)
    tokenizer = replace(tokenizer, max_length=max_length or tokenizer.max_length)
    definition = first.tokenizer.backend_tokenizer.to_str()
    _require_same_tokens(first, Tokenizer(definition, tokenizer))
    prompts = {name: prompt or "" for name, prompt in model.prompts.items()}
    # The processor's own max_length overrides a task's.
    task_lengths = {task: n for task, n in lengths.items() if n and not max_length}
    return TextSettings(tokenizer, definition, prompts, task_lengths, *output)


def _require_same_tokens(transformer: Any, ours: Tokenizer) -> None:
    theirs = transformer.tokenizer
    if ours.vocabulary() != theirs.get_vocab():
        raise Unsupported("a tokenizer.json cannot hold its vocabulary, whose ids collide")
    if len(theirs) == len(theirs.all_special_tokens):
        raise Unsupported("its tokenizer has no vocabulary")
    if "attention_mask" not in theirs.model_input_names:
        raise Unsupported("its tokenizer gives no attention mask, so it pools its padding")
    if not tokenizes_alike(transformer, ours, [*PROBES, *theirs.all_special_tokens]):
        raise Unsupported("its texts are not tokenized by its tokenizer.json alone")


class _Source:
    """Holds a SentenceTransformer where PyTorch takes it for no submodule, and never copies it."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __deepcopy__(self, memo: Any) -> "_Source":
        return self


class SentenceHead(torch.nn.Module):
    """Adds the output `sentence_embedding` to the transformer that holds it.

    It keeps `model`, a SentenceTransformer on the CPU that nobody else uses.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        require_known_modules(model, "SentenceTransformer", list(LATER_MODULES))
        _, *later = model
        self._source = _Source(model)
        self.layers = own_copy(torch.nn.ModuleList(later))
        self.width = model.truncate_dim
        found = text_settings(model)
        self.output_path, self.feature = found.output_path, found.feature
        pools = any(type(module).__name__ == "Pooling" for module in later)
        if self.feature != ("token_embeddings" if pools else embedding.OUTPUT):
            raise Unsupported(f"it does not pool its {self.feature} into one vector")
        self.definition = found.definition
        self.config = EmbeddingConfig(
            found.tokenizer,
            found.prompts,
            model.default_prompt_name,
            pools_prompt=all(getattr(module, "include_prompt", True) for module in later),
            task_lengths=found.task_lengths,
            is_truncated=self.width is not None,
        )

    def attach_to(self, module: torch.nn.Module) -> None:
        setattr(module, embedding.HEAD, self.to(module.dtype))
        module.forward = _Embedding(module)

    def encode_by_source(self, texts: Sequence[str]) -> np.ndarray:
        """The vectors of sentence-transformers' own `encode`, in float32 and with no prompt."""
        # Padding on the left would move a text's positions by the length of the others.
        settings = {"batch_size": 1, "show_progress_bar": False}
        return self._source.model.float().encode(list(texts), prompt="", **settings)

    def tokenizer(self) -> Any:
        """The source's tokenizer, in the one class that keeps a changed normalizer when saved."""
        theirs = self._source.model[0].tokenizer
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(self.definition),
            truncation_side=theirs.truncation_side,
            **theirs.special_tokens_map,
        )

    def files(self, cuts_at_seq: bool) -> dict[str, bytes]:
        return replace(self.config, cuts_at_seq=cuts_at_seq).files(self.definition)

    def forward(self, outputs: transformers.utils.ModelOutput, mask: torch.Tensor) -> torch.Tensor:
        states = functools.reduce(operator.getitem, self.output_path, outputs)
        features = {self.feature: states, "attention_mask": mask}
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
        extra = {"output_hidden_states": True} if "hidden_states" in head.output_path else {}
        outputs = type(module).forward(
            module, attention_mask=seen, **inputs | extra | {"return_dict": True}
        )
        kept = {
            name: value
            for name, value in outputs.items()
            if inputs.get("output_hidden_states") or not name.endswith("hidden_states")
        }
        return transformers.utils.ModelOutput(kept | {embedding.OUTPUT: head(outputs, pooled)})


def require_known_modules(model: Any, kind: str, later: list[str]) -> None:
    """`later` are the kinds of module that may follow its transformer."""
    first, *rest = model
    places = [(model, [kind]), (first, ["Transformer"]), *((each, later) for each in rest)]
    for module, known in places:
        name, kinds = type(module).__name__, type(module).__mro__
        base = next((k for k in kinds if k.__module__.startswith("sentence_transformers.")), None)
        if base is None or base.__name__ not in known:
            raise Unsupported(f"{'it is a' if module is model else 'it has a'} {name}")
        if module in rest:
            with reading(module.get_config_dict()) as settings:
                settings.ignore(*LATER_MODULES[base.__name__])
        elif module._forward_hooks or module._forward_pre_hooks:
            raise Unsupported(f"its {name} has a hook")
        for method in _METHODS:
            if getattr(type(module), method, None) is not getattr(base, method, None):
                raise Unsupported(f"its {name} has a {method} of its own")
        if "forward" in vars(module):
            raise Unsupported(f"its {name} has a forward of its own")


def _output_path(modalities: Mapping[str, Any]) -> tuple[str | int, ...]:
    """The keys that lead from the transformer's outputs to the tensor that the head takes."""
    if "message" in modalities:
        raise Unsupported("it has a chat template")
    if "text" not in modalities:
        raise Unsupported("it takes no text")
    with reading(modalities["text"], {"method": "forward"}) as settings:
        path = settings["method_output_name"] or ()
    return (path,) if isinstance(path, str) else tuple(path)


def _max_length(processing: Mapping[str, Any]) -> int | None:
    """The length at which `processing_kwargs` cut a text, if they give one."""
    with reading(processing) as settings:
        settings.ignore("audio", "image", "video", "chat_template")  # No plain text meets these.
        keywords = {**(settings.get("text") or {}), **settings.get("common", {})}
    with reading(keywords, _USUAL_TOKENIZING) as settings:
        settings.ignore("padding_side")
        if keywords.get("padding") in (True, "longest"):
            settings.ignore("padding")
        if keywords.get("truncation") in (True, "longest_first", "only_first"):
            settings.ignore("truncation")
        max_length = settings.get("max_length")
    return max_length


def tokenizes_alike(transformer: Any, tokenizer: Tokenizer, texts: Sequence[Any]) -> bool:
    """Whether `tokenizer` gives what a module of sentence-transformers does, for each text."""
    for text in texts:
        theirs, tokens = type(transformer).preprocess(transformer, [text]), tokenizer([text])
        ours = tokens.padded(int(tokens.lengths[0]))
        tensors = (name for name, value in theirs.items() if torch.is_tensor(value))
        if not all(np.array_equal(theirs[name], ours.get(name, ())) for name in tensors):
            return False
    return True

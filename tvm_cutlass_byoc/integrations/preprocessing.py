"""Stands in for sentence-transformers' `preprocess`, which takes longer than a compiled model."""

from collections.abc import Sequence
from typing import Any

import torch

from ..frontend.huggingface.sentences import PROBES, tokenizes_alike
from ..runtime.text.tokens import Tokenizer, TokenizerSettings

# With any of these, a task or a setting changes how texts are tokenized.
_SETTINGS = ("processing_kwargs", "query_length", "document_length", "query_expansion")


class FastPreprocess:
    """It takes plain texts, or pairs of them, once it has given the module's own results."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._tokenizers: dict[tuple[Any, ...], tuple[Tokenizer, dict[str, Any]] | None] = {}

    def __call__(self, inputs: Sequence[Any], prompt: str | None = None, **keywords: Any) -> Any:
        module = self._module
        are_texts = all(type(each) is str for each in inputs)
        are_pairs = not are_texts and not prompt and all(map(_is_pair, inputs))
        is_plain = keywords.keys() <= {"task"} and not any(
            getattr(module, name, None) for name in _SETTINGS
        )
        found = len(inputs) and (are_texts or are_pairs) and is_plain and self._tokenizer(are_pairs)
        if not found:
            return type(module).preprocess(module, inputs, prompt, **keywords)
        tokenizer, example = found
        if are_pairs:
            tokens = tokenizer(list(map(tuple, inputs)))
        else:
            tokens = tokenizer([prompt + text for text in inputs] if prompt else inputs)
        pads_left = module.tokenizer.padding_side == "left"
        arrays = tokens.padded(int(tokens.lengths.max()), pads_left)
        features = {
            name: torch.from_numpy(arrays[name].astype("int64")) if name in arrays else value
            for name, value in example.items()
        }
        if prompt:
            features["prompt_length"] = tokenizer.length_of_prompt(prompt)
        return features

    def _tokenizer(self, for_pairs: bool) -> tuple[Tokenizer, dict[str, Any]] | None:
        """With an example of the features. None if it would not give the module's results."""
        module, theirs = self._module, self._module.tokenizer
        if not getattr(theirs, "is_fast", False) or list(module.modalities) != ["text"]:
            return None
        added = len(theirs.backend_tokenizer.get_added_tokens_decoder())
        key = for_pairs, id(theirs), added, module.max_seq_length, theirs.truncation_side
        if key not in self._tokenizers:
            ours = Tokenizer(theirs.backend_tokenizer.to_str(), TokenizerSettings.of(theirs))
            texts: list[Any] = [*PROBES, *theirs.all_special_tokens]
            texts = list(zip(texts, reversed(texts), strict=True)) if for_pairs else texts
            example = dict(type(module).preprocess(module, texts[:1]))
            self._tokenizers[key] = (
                (ours, example) if tokenizes_alike(module, ours, texts) else None
            )
        return self._tokenizers[key]


def _is_pair(item: Any) -> bool:
    return type(item) in (tuple, list) and len(item) == 2 and type(item[0]) is type(item[1]) is str

"""Turns texts into padded arrays of token ids, with no loop in Python over the tokens."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import CutlassError


@dataclass(frozen=True)
class Tokens:
    """Those of several texts, end to end. One token of padding follows the last text."""

    ids: np.ndarray
    types: np.ndarray | None  # None where all are 0.
    starts: np.ndarray
    lengths: np.ndarray

    def padded(
        self, rows: np.ndarray | slice, width: int, pads_left: bool = False
    ) -> dict[str, np.ndarray]:
        """Some of the texts, as a transformer's inputs by name."""
        lengths = self.lengths[rows, None]
        positions = np.arange(width) - (width - lengths if pads_left else 0)
        is_token = (positions >= 0) & (positions < lengths)
        sources = np.where(is_token, self.starts[rows, None] + positions, -1)
        ids = self.ids[sources]
        return {
            "input_ids": ids,
            "attention_mask": is_token.astype(ids.dtype),
            "token_type_ids": np.zeros_like(ids) if self.types is None else self.types[sources],
        }


@dataclass(frozen=True)
class TokenizerSettings:
    """What transformers knows of a tokenizer beyond its tokenizer.json."""

    max_length: int
    truncation_side: str
    pad_id: int
    has_types: bool
    special_ids: list[int]

    @classmethod
    def of(cls, tokenizer: Any) -> "TokenizerSettings":
        return cls(
            int(min(tokenizer.model_max_length, 2**31 - 1)),  # One with no limit gives 1e30.
            tokenizer.truncation_side,
            tokenizer.pad_token_id or 0,
            "token_type_ids" in tokenizer.model_input_names,
            list(tokenizer.all_special_ids),
        )


class Tokenizer:
    """`definition` is the text of a tokenizer.json. Threads may share one."""

    def __init__(self, definition: str, settings: TokenizerSettings) -> None:
        import tokenizers

        self._tokenizer, self._settings = tokenizers.Tokenizer.from_str(definition), settings
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(settings.max_length, direction=settings.truncation_side)
        self._types_a_single_text = any(self._tokenizer.encode("a").type_ids)

    def length_of_prompt(self, prompt: str) -> int:
        """Without the token that would end a text."""
        ids = self._tokenizer.encode(prompt).ids
        return len(ids) - any(last in self._settings.special_ids for last in ids[-1:])

    def __call__(self, texts: Sequence[Any]) -> Tokens:
        """`texts` are all strings, or all pairs of them."""
        try:
            encodings = self._tokenizer.encode_batch_fast(texts)
        except (TypeError, UnicodeError) as error:
            raise CutlassError(
                "A text is not valid Unicode: it may hold half of a surrogate pair. "
                'Mend it, as with text.encode(errors="replace").decode().'
            ) from error
        ids = [encoding.ids for encoding in encodings]
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        types = None
        if self._settings.has_types and (
            self._types_a_single_text or not isinstance(texts[0], str)
        ):
            types = _end_to_end([encoding.type_ids for encoding in encodings], 0)
        joined = _end_to_end(ids, self._settings.pad_id)
        return Tokens(joined, types, lengths.cumsum() - lengths, lengths)


def _end_to_end(lists: Sequence[Sequence[int]], padding: int) -> np.ndarray:
    return np.fromiter(itertools.chain(*lists, [padding]), np.int64)

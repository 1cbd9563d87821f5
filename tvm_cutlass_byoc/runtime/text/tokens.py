"""Turns texts into arrays of token ids. Only short queries take a loop in Python."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import CutlassError
from ..packed import PackedInputs
from . import long_texts
from .words import FEW, WordTokenizer, encode_all, end_to_end, splits_at_spaces

# Up to this many texts of this many characters, a loop over words costs less than NumPy's calls.
_MOST_QUERIES, _LONGEST_QUERY = 256, 256
UNPOOLED = 2  # In the attention mask: a token that attention sees, and pooling leaves out.


class Tokens:
    """The token ids and types of several texts, concatenated. Types of None are all zeros."""

    def __init__(
        self, ids: np.ndarray, types: np.ndarray | None, lengths: np.ndarray, pad_id: int
    ) -> None:
        self.lengths, self._ids, self._types, self._pad_id = lengths, ids, types, pad_id

    def packed(
        self, rows: np.ndarray, width: int, names: Sequence[str], unpooled: int = 0
    ) -> PackedInputs:
        """Some of the texts, as the named inputs. Pooling skips the first `unpooled` of each."""
        header = len(rows) + 2
        bounds: Any
        mask: Any
        sources: Any = slice(None)
        if len(rows) == len(self.lengths) == 1 and not unpooled:  # A lone query gathers nothing.
            bounds, mask = [header, header + len(self._ids)], 1
        else:
            lengths = self.lengths[rows]
            bounds = np.concatenate([[header], lengths]).cumsum()
            positions = np.arange(header, bounds[-1]) - bounds[:-1].repeat(lengths)
            sources = positions + (self.lengths.cumsum()[rows] - lengths).repeat(lengths)
            mask = np.where(positions < unpooled, UNPOOLED, 1) if unpooled else 1
        blocks = np.zeros((len(names), bounds[-1]), np.int32)
        blocks[:, 1:header] = bounds
        for number, name in enumerate(names):
            if name == "input_ids":
                blocks[number, 0], blocks[number, header:] = self._pad_id, self._ids[sources]
            elif name == "attention_mask":
                blocks[number, header:] = mask
            elif self._types is not None:
                blocks[number, header:] = self._types[sources]
        return PackedInputs((len(rows), width), blocks)

    def padded(self, width: int, pads_left: bool = False) -> dict[str, np.ndarray]:
        """The texts, as a transformer's inputs by name."""
        if len(self.lengths) == 1:
            return self._padded_alone(width, pads_left)
        lengths, ends = self.lengths[:, None], self.lengths.cumsum()
        is_token = np.arange(width) >= width - lengths if pads_left else np.arange(width) < lengths
        firsts = ends - (width if pads_left else lengths[:, 0])
        # Padding reads any token, and is then filled.
        sources = firsts.astype(np.int32)[:, None] + np.arange(width, dtype=np.int32)

        def spread(values: np.ndarray | None, padding: int) -> np.ndarray:
            if values is None or not values.size:
                return np.full(is_token.shape, padding, np.int32)
            return np.where(is_token, values.take(sources, mode="clip"), padding)

        return {
            "input_ids": spread(self._ids, self._pad_id),
            "attention_mask": is_token.astype(np.int32),
            "token_type_ids": spread(self._types, 0),
        }

    def _padded_alone(self, width: int, pads_left: bool) -> dict[str, np.ndarray]:
        """For one query, the gathering would take as long as the tokenizer."""
        block = np.zeros((3, 1, width), np.int32)
        ids, mask, types = block[0], block[1], block[2]  # Unpacking an array ends in an exception.
        kept = slice(width - len(self._ids), None) if pads_left else slice(len(self._ids))
        ids.fill(self._pad_id)
        ids[:, kept], mask[:, kept] = self._ids, 1
        if self._types is not None:
            types[:, kept] = self._types
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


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
        self._definition, self._settings = definition, settings
        self._tokenizer = self._plain()
        self._tokenizer.enable_truncation(settings.max_length, direction=settings.truncation_side)
        self._types_a_single_text = any(self._tokenizer.encode("a").type_ids)
        by_words = splits_at_spaces(self._tokenizer) and not self._types_a_single_text
        self.words = WordTokenizer(self._tokenizer, self._plain()) if by_words else None

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def length_of_prompt(self, prompt: str) -> int:
        """Without the token that would end a text."""
        ids = self._tokenizer.encode(prompt).ids
        return len(ids) - any(last in self._settings.special_ids for last in ids[-1:])

    def __call__(self, texts: Sequence[Any]) -> Tokens:
        """`texts` are all strings, or all pairs of them."""
        try:
            if (longest := max(map(len, texts), default=0)) > long_texts.LONG:
                texts = [self._shorten(x) if len(x) > long_texts.LONG else x for x in texts]
            words = self.words if len(texts) and isinstance(texts[0], str) else None
            if words and len(texts) <= _MOST_QUERIES and longest <= _LONGEST_QUERY:
                return self._joined(words.of_queries(texts), None)
            if words and len(texts) > FEW:
                joined, lengths = words(texts)
                return Tokens(joined, None, lengths, self._settings.pad_id)
            encodings = encode_all(self._tokenizer, texts)
        except (TypeError, UnicodeError) as error:
            raise CutlassError(
                "A text is not valid Unicode: it may hold half of a surrogate pair. "
                'Mend it, as with text.encode(errors="replace").decode().'
            ) from error
        types = None
        if self._settings.has_types and (
            self._types_a_single_text or not isinstance(texts[0], str)
        ):
            types = end_to_end([encoding.type_ids for encoding in encodings])
        return self._joined([encoding.ids for encoding in encodings], types)

    def _joined(self, ids: list[list[int]], types: np.ndarray | None) -> Tokens:
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        return Tokens(end_to_end(ids), types, lengths, self._settings.pad_id)

    @functools.cached_property
    def _shorten(self) -> long_texts.Shortener:
        settings = self._settings
        return long_texts.Shortener(self._plain(), settings.max_length, settings.truncation_side)

    def _plain(self) -> Any:
        """A new tokenizer that neither pads nor truncates."""
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_str(self._definition)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

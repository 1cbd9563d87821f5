"""Remembers each word's tokens, for BERT's tokenizer, in which no token depends on another word.

Most words of a text have been seen before, and looking one up costs far less than tokenizing it.
"""

import itertools
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

_MOST_CHARACTERS = 1 << 21  # Of the words that are remembered, which then take about 30 MiB.
_FEW = 4
_ID = np.dtype(np.intc)


def encode_all(tokenizer: Any, texts: Sequence[Any], **settings: bool) -> list[Any]:
    """A few texts take less time than to wake the tokenizer's threads."""
    if len(texts) > _FEW:
        return tokenizer.encode_batch_fast(texts, **settings)
    return [tokenizer.encode(*[x] if isinstance(x, str) else x, **settings) for x in texts]


def splits_at_spaces(tokenizer: Any) -> bool:
    """Whether a text's tokens are always those of its words, one after the other."""
    parts = tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.model
    kinds = [type(part).__name__ for part in parts]
    added = tokenizer.get_added_tokens_decoder().values()
    return (
        kinds == ["BertNormalizer", "BertPreTokenizer", "WordPiece"]
        and tokenizer.truncation["direction"] == "right"
        and tokenizer.encode("a").sequence_ids.count(0) == 1
        # Normalizing puts spaces round a Chinese character, which such a token would then hold.
        and all(each.content.isascii() and each.content.split() == [each.content] for each in added)
    )


class WordCache:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        example = tokenizer.encode("a")
        place = example.sequence_ids.index(0)
        self._start, self._end = _packed(example.ids[:place]), _packed(example.ids[place + 1 :])
        self._room = (tokenizer.truncation["max_length"] - len(example) + 1) * _ID.itemsize
        self.clear()

    def clear(self) -> None:
        self._known: dict[str, bytes] = {}
        self._characters = 0

    def __call__(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the texts, end to end, and how many each has."""
        if self._characters > _MOST_CHARACTERS:
            self.clear()
        known = self._known  # Another thread may start a new one meanwhile.
        split = [text.split(" ") for text in texts]
        if new := list(set(itertools.chain.from_iterable(split)).difference(known)):
            encodings = encode_all(self._tokenizer, new, add_special_tokens=False)
            known.update(zip(new, [_packed(each.ids) for each in encodings], strict=True))
            self._characters += sum(map(len, new))
        start, end, room, find = self._start, self._end, self._room, known.__getitem__
        rows = [start + b"".join(map(find, words))[:room] + end for words in split]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows)) // _ID.itemsize
        return np.frombuffer(b"".join(rows), _ID), lengths


def _packed(ids: Sequence[int]) -> bytes:
    return array(_ID.char, ids).tobytes()

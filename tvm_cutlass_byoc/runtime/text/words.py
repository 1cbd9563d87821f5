"""Tokenizes each distinct word once, since in BERT's tokenizer no token depends on another word.

Most words repeat, from call to call too, and looking one up costs far less than tokenizing it.
"""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

FEW = 4
_KEPT_BYTES, _BYTES_A_WORD = 16 << 20, 128  # The second is what Python adds to a word and its ids.
_WORDS_A_TASK = 128  # For one of the tokenizer's threads.


def end_to_end(lists: Iterable[Iterable[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(lists), np.int32)


def encode_all(tokenizer: Any, texts: Sequence[Any], **settings: bool) -> list[Any]:
    """A few texts take less time than to wake the tokenizer's threads."""
    if len(texts) > FEW:
        return tokenizer.encode_batch_fast(texts, **settings)
    return [tokenizer.encode(*[x] if isinstance(x, str) else x, **settings) for x in texts]


def splits_at_spaces(tokenizer: Any) -> bool:
    """Whether a text's tokens are always those of its words, one after the other."""
    parts = tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.model
    kinds = [type(part).__name__ for part in parts]
    if kinds != ["BertNormalizer", "BertPreTokenizer", "WordPiece"]:
        return False
    added, ids = tokenizer.get_added_tokens_decoder().values(), tokenizer.get_vocab().values()
    example, specials = tokenizer.encode("a"), tokenizer.num_special_tokens_to_add(False)
    return (
        tokenizer.truncation["direction"] == "right"
        # The special tokens go round one copy of the text, and leave room for it.
        and example.sequence_ids.count(0) == len(example) - specials == 1
        and tokenizer.truncation["max_length"] > specials
        # An added token that shares its id with another is missing from `added`.
        and len(set(ids)) == len(ids)
        # Normalizing puts spaces round a Chinese character, which such a token would then hold.
        and all(each.content.isascii() and each.content.split() == [each.content] for each in added)
        and not any(each.lstrip or each.rstrip for each in added)
    )


class WordTokenizer:
    """`copy` is a second `tokenizer` that does not truncate, which this class takes over."""

    def __init__(self, tokenizer: Any, copy: Any) -> None:
        import tokenizers

        example = tokenizer.encode("a")
        place = example.sequence_ids.index(0)
        self._start, self._end = _packed(example.ids[:place]), _packed(example.ids[place + 1 :])
        self._room = 4 * (tokenizer.truncation["max_length"] - len(example) + 1)  # In bytes.
        self._known: dict[str, bytes] = {}
        self._known_bytes = 0
        # In the copy a space is a token, which shows where each word's own tokens end. An added
        # token is numbered by the vocabulary's size, which may be a real id where ids have gaps.
        # So the space joins the vocabulary first, past every id in use.
        model, vocabulary = copy.model, copy.get_vocab(with_added_tokens=False)
        self._space = max([*vocabulary.values(), *copy.get_added_tokens_decoder()]) + 1
        copy.model = tokenizers.models.WordPiece(
            vocabulary | {" ": self._space},
            unk_token=model.unk_token,
            continuing_subword_prefix=model.continuing_subword_prefix,
            max_input_chars_per_word=model.max_input_chars_per_word,
        )
        copy.add_tokens([tokenizers.AddedToken(" ", normalized=False)])
        self._tokenizer = copy

    def __call__(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the texts, end to end, and how many each has."""
        if self._known_bytes > _KEPT_BYTES:
            self._known, self._known_bytes = {}, 0
        known, words = self._known, [text.split(" ") for text in texts]
        if new := list(set(itertools.chain.from_iterable(words)).difference(known)):
            known.update(zip(new, found := list(self._tokens_of(new)), strict=True))
            self._known_bytes += sum(map(len, [*new, *found])) + _BYTES_A_WORD * len(new)
        ids = (b"".join(map(known.__getitem__, each))[: self._room] for each in words)
        rows = [self._start + each + self._end for each in ids]
        lengths = np.array([len(row) // 4 for row in rows], np.int64)
        return np.frombuffer(b"".join(rows), np.int32), lengths

    def _tokens_of(self, words: list[str]) -> Iterator[bytes]:
        firsts = range(0, len(words), _WORDS_A_TASK)
        lines = [" ".join(words[first : first + _WORDS_A_TASK]) + " " for first in firsts]
        for encoding in encode_all(self._tokenizer, lines, add_special_tokens=False):
            ids, start = encoding.ids, 0
            while start < len(ids):
                end = ids.index(self._space, start)
                yield _packed(ids[start:end])
                start = end + 1


def _packed(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()

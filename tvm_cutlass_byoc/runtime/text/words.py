"""Tokenizes each distinct word once, since in BERT's tokenizer no token depends on another word.

Most words of a batch repeat, and looking one up costs far less than tokenizing it.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

FEW = 4
_WORDS_A_TASK = 128  # For one of the tokenizer's threads.
_CHARACTERS_KEPT = 1 << 19  # The known words are forgotten past this, to bound their memory.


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
        self._start, self._end = example.ids[:place], example.ids[place + 1 :]
        self._room = tokenizer.truncation["max_length"] - len(example) + 1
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
        self._known: dict[str, list[int]] = {}
        self._characters = 0

    def of_queries(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each of some short texts, whose words are mostly those of earlier calls."""
        if self._characters > _CHARACTERS_KEPT:
            self._known, self._characters = {}, 0  # Another thread may still read the old one.
        known, split = self._known, [text.split(" ") for text in texts]
        if new := {word for words in split for word in words if word not in known}:
            line = " ".join(new) + " "
            ids = iter(self._tokenizer.encode(line, add_special_tokens=False).ids)
            known.update({word: list(iter(ids.__next__, self._space)) for word in new})
            self._characters += len(line)
        rows = ([each for word in words for each in known[word]] for words in split)
        return [self._start + row[: self._room] + self._end for row in rows]

    def __call__(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the texts, end to end, and how many each has."""
        numbering: dict[str, int] = defaultdict(itertools.count().__next__)
        numbers = end_to_end(map(numbering.__getitem__, text.split(" ")) for text in texts)
        ids, starts, counts = self._tokens_of(list(numbering))
        counts = counts[numbers]
        last_words = np.cumsum([text.count(" ") + 1 for text in texts]) - 1
        return self._framed(_spans(ids, starts[numbers], counts), counts.cumsum()[last_words])

    def _tokens_of(self, words: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Their ids, where each word's start among those, and how many it has."""
        firsts = range(0, len(words), _WORDS_A_TASK)
        lines = [" ".join(words[first : first + _WORDS_A_TASK]) + " " for first in firsts]
        encodings = encode_all(self._tokenizer, lines, add_special_tokens=False)
        ids = end_to_end(each.ids for each in encodings)
        ends = np.flatnonzero(ids == self._space)
        counts = np.diff(ends, prepend=-1) - 1
        return ids, ends - counts, counts

    def _framed(self, ids: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cuts each text to fit, and puts the special tokens round it."""
        before, after, lengths = len(self._start), len(self._end), np.diff(ends, prepend=0)
        starts = np.broadcast_arrays(0, before + after + ends - lengths, before)
        counts = np.broadcast_arrays(before, lengths.clip(max=self._room), after)
        ids = np.concatenate([np.array([*self._start, *self._end], ids.dtype), ids])
        return _spans(ids, np.ravel(starts, "F"), np.ravel(counts, "F")), np.sum(counts, 0)


def _spans(values: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`values[start : start + count]` for each pair, end to end."""
    shifts = (starts + counts - counts.cumsum()).repeat(counts)
    return values[shifts + np.arange(len(shifts))]

"""Tokenizing word by word gives what the tokenizer itself gives."""

import random

import pytest
import transformers

from tvm_cutlass_byoc.runtime import words
from tvm_cutlass_byoc.runtime.tokens import Tokenizer, TokenizerSettings

PIECES = ["a", "b", "ab", "##a", "##b", "e", "σ", "ς", "漢", ".", "[", "]"]  # noqa: RUF001
PARTS = [
    *"abAB é.Σ漢[]\t\n\0",
    " ",
    "  ",
    "\u0301",
    "\u00a0",
    "\u200b",
    "[SEP]",
    "[new]",
    "a" * 101,
]


@pytest.mark.parametrize(
    ("settings", "added", "by_words"),
    [
        ({}, "[new]", True),
        ({"do_lower_case": False}, "ab.", True),
        ({}, "a b", False),
        ({}, transformers.AddedToken("[new]", rstrip=True), False),
        ({"truncation_side": "left"}, "[new]", False),
    ],
)
def test_random_texts(settings, added, by_words, monkeypatch):
    monkeypatch.setattr(words, "_WORDS_A_TASK", 7)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *PIECES]
    theirs = transformers.BertTokenizer(
        {word: n for n, word in enumerate(vocabulary)}, model_max_length=12, **settings
    )
    theirs.add_tokens([added])
    ours = Tokenizer(theirs.backend_tokenizer.to_str(), TokenizerSettings.of(theirs))
    assert (ours.words is not None) == by_words
    choose = random.Random(0).choices
    for number in range(40):
        texts = ["".join(choose(PARTS, k=count)) for count in range(30)]
        if number % 2 == 0:  # A lone text is padded in a way of its own.
            texts = choose(texts)
        (side,) = choose(["left", "right"])
        expected = theirs(
            texts, padding="max_length", truncation=True, padding_side=side, return_tensors="np"
        )
        found = ours(texts).padded(slice(None), 12, side == "left")
        assert {k: x.tolist() for k, x in found.items()} == {
            k: x.tolist() for k, x in expected.items()
        }

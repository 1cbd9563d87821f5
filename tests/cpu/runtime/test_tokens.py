"""Tokenizing word by word, or only part of a long text, gives what the tokenizer itself gives."""

import json
import random

import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors

from tvm_cutlass_byoc.runtime.text import long_texts, tokens, words
from tvm_cutlass_byoc.runtime.text.tokens import Tokenizer, TokenizerSettings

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


@pytest.fixture(params=["as queries", "in bulk"])
def each_way(request, monkeypatch):
    if request.param == "in bulk":
        monkeypatch.setattr(tokens, "_MOST_QUERIES", 0)
    monkeypatch.setattr(words, "_CHARACTERS_KEPT", 3000)


@pytest.mark.usefixtures("each_way")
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
        found = ours(texts).padded(12, side == "left")
        assert {k: x.tolist() for k, x in found.items()} == {
            k: x.tolist() for k, x in expected.items()
        }


def ids_of(definition, texts, max_length, side="right"):
    """Ours, and the tokenizer's."""
    theirs = tokenizers.Tokenizer.from_str(definition)
    theirs.enable_truncation(max_length, direction=side)
    tokens = Tokenizer(definition, TokenizerSettings(max_length, side, 0, False, []))(texts)
    rows = tokens.padded(tokens.lengths.max())["input_ids"]
    found = [row[:length].tolist() for row, length in zip(rows, tokens.lengths, strict=True)]
    return found, [theirs.encode(text).ids for text in texts]


def test_a_vocabulary_file_that_repeats_a_word(tmp_path):
    (tmp_path / "vocab.txt").write_text(
        "[PAD] [UNK] [CLS] [SEP] [MASK] a b a c d e".replace(" ", "\n")
    )
    definition = transformers.BertTokenizer.from_pretrained(tmp_path).backend_tokenizer.to_str()
    found, expected = ids_of(definition, ["e a", "b c", "c d", "d", "a b"], 12)
    assert found == expected


def odd_tokenizer(rng):
    """Its ids have gaps, or collide."""
    names = ["[UNK]", "[CLS]", "[SEP]", *rng.choices([*PIECES, " ", "a b", ""], k=12)]
    spread = rng.choice([lambda n: n, lambda n: 2 * n, lambda n: rng.randrange(25)])
    vocabulary = {name: spread(n) for n, name in enumerate(names)}

    def flags(*names):
        return {name: rng.random() < 0.5 for name in names}

    numbered = {name: n for n, name in enumerate(vocabulary)}
    longest = rng.choice([5, 100])
    tokenizer = tokenizers.Tokenizer(models.WordPiece(numbered, max_input_chars_per_word=longest))
    tokenizer.normalizer = normalizers.BertNormalizer(**flags("clean_text", "lowercase"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    template = rng.choice([*["[CLS] $A [SEP]"] * 3, "$A [SEP] [CLS]", "$A [SEP] $A"])
    specials = [(name, vocabulary[name]) for name in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
    for content in rng.sample(["[new]", "ab.", "a", "B", ".", "##a", " ", "漢"], rng.randrange(3)):
        tokenizer.add_tokens([tokenizers.AddedToken(content, **flags("single_word", "normalized"))])
    definition = json.loads(tokenizer.to_str())
    definition["model"]["vocab"] = vocabulary
    return json.dumps(definition)


@pytest.mark.usefixtures("each_way")
def test_random_tokenizers():
    rng = random.Random(0)
    for _ in range(200):
        definition = odd_tokenizer(rng)
        texts = ["".join(rng.choices(PARTS, k=count)) for count in range(16)]
        found, expected = ids_of(definition, texts, rng.choice([1, 3, 12, 12, 99]))
        assert found == expected, definition


def trained(kind):
    kinds = tokenizers.implementations
    tokenizer = getattr(kinds, f"{kind}Tokenizer")()
    special = {"unk_token": "?", "special_tokens": ["?"]} if "Unigram" in kind else {}
    texts = ["the cat sat on the mat, aaaaaaaaaaaaaaaa aaaaaaaa aaaa aa a"] * 9
    tokenizer.train_from_iterator(texts, 300, show_progress=False, **special)
    return tokenizer.to_str()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["BertWordPiece", "ByteLevelBPE", "SentencePieceUnigram"])
def test_a_long_text_is_read_in_pieces(kind, side, monkeypatch):
    monkeypatch.setattr(long_texts, "LONG", 9000)
    monkeypatch.setattr(long_texts, "_PIECE", 2000)
    monkeypatch.setattr(long_texts, "_PERIOD", 240)
    rng, definition = random.Random(0), trained(kind)
    middles = [" ".join(rng.choices(["the", "cat", "mat,"], k=5000)), "the,cat," * 2500]
    middles += [each * 20_003 for each in ("a", " ", "漢")]
    texts = [f"the cat {middle} sat on" for middle in middles]
    found, expected = ids_of(definition, texts, 24, side)
    assert found == expected
    shorten = long_texts.Shortener(tokenizers.Tokenizer.from_str(definition), 24, side)
    assert max(len(shorten(text)) for text in texts) < 9000

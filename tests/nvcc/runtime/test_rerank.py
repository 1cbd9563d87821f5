"""Scores and rankings from a compiled CrossEncoder."""

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers

from tests.support import sentences
from tests.support.sentences import LONGEST, TEXTS
from tvm_cutlass_byoc import CutlassError, compile_model, load
from tvm_cutlass_byoc.cli import main
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.frontend.huggingface import load_model

PAIRS = [(query, text) for query in TEXTS for text in TEXTS]


def cross_encoder(folder, labels=1, family="bert-classifier", **settings):
    torch.manual_seed(0)
    base = sentences.save_transformer(folder / "base", family, num_labels=labels)
    options = {"device": "cpu", "local_files_only": True, "max_length": LONGEST}
    return st.CrossEncoder(base, prompts={"ask": "q : "}, **options, **settings)


@pytest.fixture(scope="module")
def built(device, tmp_path_factory):
    work = tmp_path_factory.mktemp("reranker")
    (theirs := cross_encoder(work)).save(str(work / "checkpoint"), create_model_card=False)
    imported = from_huggingface(work / "checkpoint")
    return theirs, load(compile_model(*imported, work / "out", tune=False))


def assert_same(found, expected):
    assert (np.shape(found), found.dtype) == (np.shape(expected), np.float32)
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("settings", [{}, {"prompt_name": "ask"}])
def test_scores_are_those_of_sentence_transformers(built, settings):
    theirs, model = built
    expected = theirs.predict(PAIRS, **settings)
    assert expected.std() > 0.01
    for pairs in (PAIRS, iter(PAIRS), np.array(PAIRS), list(map(list, PAIRS))):
        assert_same(model.predict(pairs, **settings), expected)
    assert_same(model.predict(PAIRS[2], **settings), theirs.predict(PAIRS[2], **settings))
    assert model.predict([]).shape == (0,)
    assert model.manifest.dimensions == {"batch": (1, 256), "seq": (1, 128)}


def test_a_ranking_is_that_of_sentence_transformers(built):
    theirs, model = built
    for settings in ({}, {"top_k": 2, "return_documents": True}):
        found, expected = (each.rank("a b", TEXTS, **settings) for each in (model, theirs))
        assert found == [x | {"score": pytest.approx(x["score"], abs=2e-3)} for x in expected]
    assert model.rank("a", []) == []


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("predict", ["a b"], "pairs are a str"),
        ("predict", [["a", "b", "c"]], "is not a pair"),
        ("predict", [[("a", "b"), "cd"]], "'cd' is not a pair"),
        ("predict", [[("a", None)]], "is a NoneType"),
        ("predict", [[("a", "\ud83d")]], "not valid Unicode"),
        ("rank", ["a", "b c"], "documents are a str"),
        ("rank", ["a", ["b"], -1], "top_k is -1"),
        ("encode", ["a"], "does not embed texts"),
    ],
)
def test_a_mistake_is_named(built, method, arguments, message):
    with pytest.raises(CutlassError, match=message):
        getattr(built[1], method)(*arguments)


def test_the_command_checks_a_text_with_the_rerankers_own_tokenizer(built, capsys):
    folder = built[1]._folder
    against = ["--against", str(folder.parent / "checkpoint")]
    assert main(["check", str(folder), *against, "--text", "a b"]) == 0
    assert "ok    logits" in capsys.readouterr().out


def test_a_loaded_model_with_several_labels_and_a_static_build(device, tmp_path):
    theirs = cross_encoder(tmp_path, labels=3, activation_fn=torch.nn.Tanh())
    imported = from_huggingface(theirs, 4, LONGEST)
    model = load(compile_model(*imported, tmp_path / "out", tune=False))
    for settings in ({}, {"apply_softmax": True}):
        assert_same(model.predict(PAIRS[:9], **settings), theirs.predict(PAIRS[:9], **settings))
    with pytest.raises(CutlassError, match="has 3 labels"):
        model.rank("a", ["b"])


def test_a_classifier_whose_tokenizer_cannot_pad_keeps_its_logits(tmp_path):
    base = sentences.save_transformer(tmp_path, "bert-classifier", num_labels=1)
    transformers.AutoTokenizer.from_pretrained(base, pad_token=None).save_pretrained(base)
    with pytest.warns(UserWarning, match="no predict or rank: .*pad"):
        assert load_model(base).config.num_labels == 1


def test_what_is_not_implemented_is_named(tmp_path):
    theirs = cross_encoder(tmp_path, activation_fn=torch.nn.Softplus())
    with pytest.raises(CutlassError, match="its activation is a Softplus"):
        from_huggingface(theirs)
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    with pytest.warns(UserWarning, match="no predict or rank: its activation is a Softplus"):
        assert load_model(tmp_path / "saved").config.num_labels == 1
    (theirs := cross_encoder(tmp_path)).model.bert.pooler.register_forward_pre_hook(
        lambda _, states: states[0].flip(1)  # It pools the last position, as XLNet does.
    )
    with pytest.raises(CutlassError, match="padding on the right changes its scores"):
        from_huggingface(theirs)

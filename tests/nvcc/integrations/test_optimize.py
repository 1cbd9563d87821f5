"""`optimize`, through the libraries' own `encode`, `predict` and `pipeline`."""

import copy

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers

from tests.support import models, sentences
from tests.support.sentences import TEXTS
from tvm_cutlass_byoc import CutlassError, build_cache, call_stats, optimize

# A call that PyTorch runs would pass every comparison.
pytestmark = pytest.mark.filterwarnings("error:PyTorch runs")


def assert_close(found, expected):
    assert models.relative_error(found, expected) < 5e-3


def test_a_sentence_transformer_encodes_as_before(device, tmp_path, monkeypatch):
    theirs = sentences.embedder(tmp_path, include_prompt=False)
    ours = optimize(theirs, batch=4)
    assert type(ours) is type(theirs)
    assert (ours.device.type, theirs.device.type) == (device, "cpu")
    for method in ("encode", "encode_query", "encode_document"):
        assert_close(getattr(ours, method)(TEXTS), getattr(theirs, method)(TEXTS))
    ours.max_seq_length = theirs.max_seq_length = 6
    assert_close(ours.encode(TEXTS[-1]), theirs.encode(TEXTS[-1]))

    ours.save(str(tmp_path / "again"), create_model_card=False)
    again = st.SentenceTransformer(str(tmp_path / "again"), device="cpu")
    monkeypatch.setattr(build_cache, "compile_model", None)  # The cache has the build.
    again.max_seq_length = sentences.LONGEST
    for model in (copy.deepcopy(ours), optimize(again, batch=4)):
        assert_close(model.encode("a b"), theirs.encode("a b"))


def test_a_cross_encoder_predicts_as_before(device, tmp_path):
    folder = sentences.save_transformer(tmp_path, "bert-classifier")
    theirs, pairs = (
        st.CrossEncoder(folder, max_length=32),
        list(zip(TEXTS, TEXTS[::-1], strict=True)),
    )
    assert_close(optimize(theirs, batch=8).predict(pairs), theirs.predict(pairs))


@pytest.fixture(scope="module")
def classifier(device, tmp_path_factory):
    labels = dict(enumerate(["low", "middle", "high"]))
    folder = tmp_path_factory.mktemp("classifier")
    sentences.save_transformer(folder, "bert-classifier", id2label=labels)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder).to(device)
    return theirs, transformers.AutoTokenizer.from_pretrained(folder)


def test_a_pipeline_keeps_its_labels(classifier):
    model, tokenizer = classifier
    found, expected = (
        transformers.pipeline("text-classification", each, tokenizer=tokenizer)(TEXTS[:4])
        for each in (optimize(model, batch=2, seq=16), model)
    )
    assert [each["label"] for each in found] == [each["label"] for each in expected]
    assert_close(*([each["score"] for each in results] for results in (found, expected)))


@torch.no_grad()
def test_pytorch_runs_what_the_build_cannot_and_says_so_once(classifier, device):
    theirs, ours = classifier[0], optimize(classifier[0], batch=2, seq=16)
    short, long = (torch.randint(5, 30, (5, seq), device=device) for seq in (7, 17))
    assert_close(ours(short, return_dict=False)[0].cpu(), theirs(short).logits.cpu())
    with pytest.warns(UserWarning, match="past the seq of 16"):
        found = ours(long)
    assert torch.equal(ours(long).logits, found.logits)
    assert call_stats(ours).in_pytorch["its length is past the seq of 16"] >= 2
    assert_close(ours(short).logits.cpu(), theirs(short).logits.cpu())


def test_changed_weights_are_followed_and_gradients_flow(classifier, device):
    ours = optimize(copy.deepcopy(classifier[0]), batch=2, seq=16)
    ids = torch.randint(5, 30, (2, 7), device=device)
    before = ours(ids).logits
    ours.classifier.bias.data[1] += 1
    assert_close((ours(ids).logits - before).cpu(), np.array([[0, 1, 0]] * 2))
    ours.classifier.weight = torch.nn.Parameter(torch.zeros_like(ours.classifier.weight))
    with torch.no_grad():
        assert_close(ours(ids).logits[0].cpu(), ours.classifier.bias.clone().cpu())
    with pytest.warns(UserWarning, match="needs gradients"):
        ours(ids).logits.sum().backward()
    assert ours.classifier.weight.grad.any()


def test_a_mistake_is_named():
    with pytest.raises(CutlassError, match="Cannot optimize a Linear"):
        optimize(torch.nn.Linear(2, 2))
    with pytest.raises(CutlassError, match="Unknown option 'bach'"):
        optimize(models.tiny_model(), bach=2)


@torch.no_grad()
def test_a_build_in_fp8_is_for_one_calibration(classifier, device, monkeypatch):
    theirs, ids = classifier[0], torch.randint(5, 30, (2, 7))
    calibration = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)}]
    settings = {"batch": 2, "seq": 16, "quantize": "float8"}
    ours = optimize(theirs, calibration=iter(calibration), **settings)
    assert (
        1e-3
        < models.relative_error(
            ours(ids.to(device)).logits.cpu(), theirs(ids.to(theirs.device)).logits.cpu()
        )
        < 0.3
    )
    monkeypatch.setattr(build_cache, "compile_model", lambda *_, **__: 1 / 0)
    optimize(theirs, calibration=calibration, **settings)(ids.to(device))
    with pytest.raises(ZeroDivisionError):
        optimize(theirs, **settings)(ids.to(device))

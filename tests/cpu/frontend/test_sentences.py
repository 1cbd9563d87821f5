"""A sentence-transformers model is imported with every setting and module, or refused by name."""

import hashlib
import json
import shutil
import time
from pathlib import Path

import httpx
import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import sentence_transformers as st
import torch
import transformers as hf
from sentence_transformers.sentence_transformer import modules

from tests.support import models, sentences
from tests.support.sentences import TEXTS
from tvm_cutlass_byoc import CutlassError, cli
from tvm_cutlass_byoc.backend.manifest import signature
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.frontend.carried import files_of
from tvm_cutlass_byoc.frontend.huggingface import import_module, load_model, tokenizing
from tvm_cutlass_byoc.runtime.text import embedding

TRANSFORMER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    work = tmp_path_factory.mktemp("sentences")
    sentences.embedder(work, layers=3)
    return work / "checkpoint"


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "checkpoint")


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def reads(output, feature="token_embeddings", **fields):
    text = {"method": "forward", "method_output_name": output} | fields
    return {"modality_config": {"text": text}, "module_output_name": feature}


def encode(source, texts, seq=sentences.LONGEST, **hub):
    """As a compiled model's `encode`, with the imported module run by PyTorch in its place."""
    module = load_model(source, "float32", **hub)
    mod, params = import_module(module, len(texts), seq, "float32", [embedding.OUTPUT])
    manifest = signature.describe(mod["main"], params, 90)
    files = files_of(mod)

    def run(inputs):
        tensors = [torch.tensor(x).long() for x in inputs.padded()]
        named = {spec.name: x for spec, x in zip(manifest.inputs, tensors, strict=True)}
        return module(**named)[embedding.OUTPUT].detach().numpy()

    vectors = embedding.Embedder(Path(), manifest, files).rows(run, texts, "")
    return vectors


def assert_as_theirs(folder, texts=TEXTS, **options):
    expected = st.SentenceTransformer(str(folder), local_files_only=True).encode(texts)
    np.testing.assert_allclose(encode(folder, texts, **options), expected, atol=1e-5)


def test_the_settings_of_the_transformer_are_taken(folder):
    change(
        folder / TRANSFORMER,
        **reads(["hidden_states", -2]),
        config_args={"num_hidden_layers": 2, "hidden_act": "relu"},
    )
    assert_as_theirs(folder)


def test_the_tokenizer_that_the_command_saves_has_the_folders_settings(folder, tmp_path):
    change(folder / "tokenizer_config.json", do_lower_case=False)
    change(folder / TRANSFORMER, do_lower_case=True)
    model = cli.source.ImportedModel(None, {}, load_model(folder))
    cli.source.tokenizer_of(model, None).save_pretrained(tmp_path / "tokenizer")
    saved = tokenizing.load_tokenizer(tmp_path / "tokenizer")
    assert saved(["A b", "c"], padding=True)["input_ids"] == [[2, 5, 6, 3], [2, 7, 3, 1]]


def test_a_max_length_past_the_probes_is_taken(tmp_path):
    sentences.embedder(tmp_path, max_position_embeddings=1024)
    processing = {"text": {"max_length": 700, "truncation": True}, "common": {"max_length": 768}}
    change(tmp_path / "checkpoint" / TRANSFORMER, max_seq_length=1024, processing_kwargs=processing)
    assert_as_theirs(tmp_path / "checkpoint", ["a b", "a " * 766 + "z " * 300], seq=None)


def test_a_transformer_that_pools_for_itself(folder):
    change(folder / TRANSFORMER, **reads("pooler_output", "sentence_embedding"))
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(listed[:1]))
    assert_as_theirs(folder)


SMALL = {"vocab_size": 64, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
HALVES = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
BART = {f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in HALVES.items()}


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (hf.T5ForConditionalGeneration, {"d_model": 32, "d_ff": 32, "num_layers": 1}),
        (hf.BartModel, {"d_model": 32, "init_std": 0.2, **BART}),
        # BERT's tokenizer gives token types, for which GPT-2 adds a word's vector.
        (hf.GPT2LMHeadModel, {"n_embd": 32, "n_layer": 1, "n_head": 2}),
    ],
)
def test_the_transformer_is_the_one_that_they_load(folder, kind, sizes):
    torch.manual_seed(0)
    kind(kind.config_class(**SMALL, **sizes)).save_pretrained(folder)
    assert_as_theirs(folder, seq=None if kind is hf.BartModel else 24)  # It slices `seq - 1`.


def test_a_model_in_a_subfolder_with_its_transformer_in_another(folder):
    (folder / "0_Transformer").mkdir()
    for name in ("config.json", "model.safetensors", TRANSFORMER, *folder.glob("tokenizer*")):
        shutil.move(folder / name, folder / "0_Transformer")
    first, *later = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first | {"path": "0_Transformer"}, *later]))
    assert hasattr(load_model(folder, subfolder="0_Transformer/"), embedding.HEAD)
    expected = st.SentenceTransformer(str(folder), local_files_only=True).encode(TEXTS)
    found = encode(folder.parent, TEXTS, subfolder=folder.name)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_weights_that_they_would_make_up_are_never_used(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {name: x for name, x in weights.items() if "pooler" not in name}
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    assert load_model(folder).pooler is None
    change(folder / TRANSFORMER, config_kwargs={"num_hidden_layers": 4})
    with pytest.raises(CutlassError, match=r"lacks these weights.*layer\.3"):
        from_huggingface(folder, 1, 4)


@pytest.mark.parametrize(
    ("file", "fields", "cause"),
    [
        (MODEL, {"model_type": "MultiVectorEncoder"}, "it is a MultiVectorEncoder"),
        (MODEL, {"model_type": "CrossEncoder"}, "it has a Pooling"),
        (MODEL, {"query_prefix": "[Q]"}, "'query_prefix'"),
        (TRANSFORMER, {"window": 3}, "'window' of 3"),
        (TRANSFORMER, {"query_expansion": {"strategy": "min", "length": 8}}, "'query_expansion'"),
        (TRANSFORMER, {"model_args": {"variant": "fp16"}}, "'variant'"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"truncation": False}}}, "'truncation'"),
        (TRANSFORMER, {"processing_kwargs": {"common": {"stride": 2}}}, "'stride'"),
        (TRANSFORMER, {"tokenizer_args": {"split_special_tokens": True}}, "not tokenized by"),
        (TRANSFORMER, reads("last_hidden_state", method="get_text_features"), "'method'"),
        (TRANSFORMER, reads("last_hidden_state", "scores"), "does not pool its scores"),
        ("1_Pooling/config.json", {"temperature": 2}, "temperature"),
        ("2_Dense/config.json", {"activation_function": "mine.Swish"}, "mine.Swish is code"),
    ],
)
def test_any_other_setting_is_refused_unless_the_transformer_is_asked_for(
    folder, file, fields, cause
):
    change(folder / file, **fields)
    with pytest.raises(CutlassError, match=f"{cause}.*optimize"):
        from_huggingface(folder)
    assert not hasattr(load_model(folder, outputs=["last_hidden_state"]), embedding.HEAD)


@pytest.mark.parametrize(
    ("place", "kind", "cause"),
    [
        (0, "sentence_transformers.models.Router", "it has a Router"),
        (2, "sentence_transformers.models.LSTM", "it has a LSTM"),
        (0, "own_code.Transformer", "own_code.Transformer is code of its own"),
    ],
)
def test_any_other_module_is_refused(folder, place, kind, cause):
    listed = json.loads((folder / "modules.json").read_text())
    listed[place]["type"] = kind
    (folder / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(CutlassError, match=f"{cause}.*optimize"):
        from_huggingface(folder)


def test_a_sparse_encoder_is_refused_unless_its_transformer_is_asked_for(tmp_path, capsys):
    base = sentences.save_transformer(tmp_path / "base", "bert-masked-lm")
    sparse = st.SparseEncoder(base, device="cpu", local_files_only=True)
    sparse.save(str(tmp_path / "sparse"), create_model_card=False)
    with pytest.raises(CutlassError, match=r"it is a SparseEncoder.*optimize"):
        from_huggingface(sparse)
    assert type(load_model(sparse, outputs=["logits"])) is hf.BertForMaskedLM
    command = ["explain", str(tmp_path / "sparse"), "--seq", "4"]
    assert cli.main(command) == 2
    assert "it is a SparseEncoder" in capsys.readouterr().err
    assert cli.main([*command, "--outputs", "last_hidden_state"]) == 0


def test_a_colbert_checkpoint_with_no_list_of_modules_is_refused(tmp_path):
    model = models.tiny_model("bert-classifier", layers=1)
    model.save_pretrained(tmp_path)
    change(tmp_path / "config.json", architectures=["HF_ColBERT"])
    with pytest.raises(CutlassError, match=r"HF_ColBERT, whose classifier.*optimize"):
        from_huggingface(tmp_path)
    assert type(load_model(tmp_path, outputs=["last_hidden_state"])) is hf.BertModel


def test_a_cross_encoder_is_its_transformer(tmp_path):
    base = sentences.save_transformer(tmp_path / "base", "bert-classifier", layers=2)
    theirs = st.CrossEncoder(base, device="cpu", local_files_only=True)
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    change(tmp_path / "saved" / TRANSFORMER, config_args={"num_hidden_layers": 1})
    theirs = st.CrossEncoder(str(tmp_path / "saved"), device="cpu", local_files_only=True)
    inputs = theirs.tokenizer(["a b"], ["c"], return_tensors="pt")
    found = load_model(tmp_path / "saved")(**inputs).logits.detach()
    np.testing.assert_allclose(found, theirs.predict([("a b", "c")]), atol=1e-5)


def test_code_that_a_loaded_model_adds_is_refused(saved):
    class Doubled(modules.Transformer):
        def forward(self, features):
            return super().forward(features) | {"token_embeddings": 2}

    theirs = st.SentenceTransformer(str(saved), local_files_only=True)
    hook = theirs.register_forward_hook(lambda *_: None)
    with pytest.raises(CutlassError, match="SentenceTransformer has a hook"):
        from_huggingface(theirs)
    hook.remove()
    theirs[0].__class__ = Doubled
    with pytest.raises(CutlassError, match="Doubled has a forward of its own"):
        from_huggingface(theirs)


def test_on_defaults_no_text_is_cut_where_they_would_not_cut_it(folder):
    """Rotary positions go on past the config's limit, which bounds a build."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.LlamaConfig(**SMALL, **sizes, num_hidden_layers=1, max_position_embeddings=16)
    hf.LlamaModel(config).save_pretrained(folder)
    change(folder / TRANSFORMER, max_seq_length=24)
    with pytest.raises(CutlassError, match=r"starts 'b b .*more than the 16 tokens"):
        encode(folder, ["a " * 14, "b " * 15], seq=None)


def test_a_checkpoint_that_names_a_tasks_class_is_built_for_its_longest_text(folder):
    models.tiny_model("bert-masked-lm", layers=1).save_pretrained(folder)
    change(folder / "config.json", architectures=["BertLMHeadModel"])
    change(folder / TRANSFORMER, max_seq_length=200)
    mod, params = from_huggingface(folder, 1)
    assert signature.describe(mod["main"], params, 90).largest_shapes()[0][1] == 200


@pytest.mark.parametrize(
    ("slow", "method"),
    [
        *((name, "HEAD") for name in ("modules.json", MODEL, TRANSFORMER, "tokenizer.json")),
        *((name, "GET") for name in ("config.json", "2_Dense/model.safetensors")),
        (None, None),
    ],
)
def test_a_download_that_times_out_is_an_error_and_no_absent_file(
    saved, slow, method, tmp_path, monkeypatch, request
):
    def answer(request):
        name = request.url.path.partition("/resolve/main/")[2]
        if (name, request.method) == (slow, method):
            raise httpx.ReadTimeout("The read operation timed out")
        if request.url.path.startswith("/api/") or not (saved / name).is_file():
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound"} if name else {})
        data = (saved / name).read_bytes()
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha1(data).hexdigest()}
        return httpx.Response(200, headers=headers, content=data)

    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    usual = huggingface_hub.utils._http.default_client_factory
    request.addfinalizer(lambda: huggingface_hub.set_client_factory(usual))
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(answer)))
    if slow is None:
        assert load_model("me/mine").sentence_head.config.prompts["query"] == "q : "
        return
    with pytest.raises(CutlassError, match=r"download from the hub failed .*timed out"):
        load_model("me/mine")
    if slow == "tokenizer.json":
        with pytest.raises(CutlassError, match="timed out"):
            tokenizing.tokenizer_of("me/mine")


def test_the_head_keeps_its_source_apart_from_the_weights(tmp_path):
    theirs = sentences.embedder(tmp_path).bfloat16().train()
    theirs.default_prompt_name = "query"
    module = load_model(theirs, "float32")
    _, params = import_module(module, 1, 8)
    found = module.sentence_head.encode_by_source(TEXTS)
    assert (theirs.training, theirs.dtype) == (True, torch.bfloat16)
    assert len(params) == len(list(theirs.parameters()))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, theirs.float().encode(TEXTS, prompt=""), atol=1e-6)

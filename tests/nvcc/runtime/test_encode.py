"""Texts to vectors from a compiled sentence-transformers checkpoint, and what a call returns."""

import asyncio
import pickle
import runpy
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from tests.support import models, sentences
from tests.support.sentences import TEXTS
from tvm_cutlass_byoc import CutlassError, compile_model, load
from tvm_cutlass_byoc.cli import main
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.runtime.outputs import outputs_type
from tvm_cutlass_byoc.runtime.text import encoder


@pytest.fixture(scope="module")
def built(device, tmp_path_factory):
    """With every output, and sizes that no argument chose."""
    work = tmp_path_factory.mktemp("sentences")
    theirs = sentences.embedder(work)
    theirs[0].query_length, theirs[0].document_length = 9, 30
    theirs.save(str(work / "checkpoint"), create_model_card=False)
    imported = from_huggingface(work / "checkpoint", batch=(1, 4))
    return theirs, compile_model(*imported, work / "out", tune=False)


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(found, expected, atol=6e-3)


@pytest.mark.parametrize(
    "settings", [{}, {"prompt_name": "query"}, {"prompt": "x y ", "normalize_embeddings": True}]
)
def test_vectors_are_those_of_sentence_transformers(built, settings, monkeypatch):
    monkeypatch.setattr(encoder, "_CHUNK", 5)
    theirs, model = built[0], load(built[1])
    assert_same(model.encode(iter(TEXTS * 3), **settings), theirs.encode(TEXTS * 3, **settings))
    assert_same(model.encode("a b", **settings), theirs.encode("a b", **settings))
    assert model.encode([], **settings).shape == (0, 16)


@pytest.mark.parametrize("mode", ["cls", "max", "lasttoken", "weightedmean"])
def test_each_pooling_with_the_prompt_left_out_and_the_padding_dropped(mode, device, tmp_path):
    theirs = sentences.embedder(tmp_path, mode, include_prompt=False, has_dense=False)
    imported = from_huggingface(theirs, batch=(1, 8), outputs=["sentence_embedding"])
    model = load(compile_model(*imported, tmp_path / "out", tune=False))
    assert "drop padding" not in model.manifest.explanation
    for name in (None, "document"):
        found, expected = model.encode(TEXTS, name), theirs.encode(TEXTS, name)
        assert models.relative_error(found, expected) < 3e-3


@pytest.mark.parametrize("normalize", [False, True])
def test_queries_documents_and_shorter_vectors(built, normalize):
    theirs, model = built[0], load(built[1])
    for method in ("encode", "encode_query", "encode_document"):
        for texts, width in ((TEXTS, 5), (TEXTS[4], 16), (TEXTS, 99)):
            settings = {"truncate_dim": width, "normalize_embeddings": normalize}
            expected = getattr(theirs, method)(texts, **settings)
            assert_same(getattr(model, method)(texts, **settings), expected)
    assert_same(model.encode_query(TEXTS, "document"), theirs.encode_query(TEXTS, "document"))
    assert_same(model.encode_query(TEXTS, prompt=""), theirs.encode_query(TEXTS, prompt=""))
    with pytest.raises(CutlassError, match="truncate_dim is 0"):
        model.encode(TEXTS, truncate_dim=0)


def test_a_column_of_any_library_gives_a_vector_for_each_row(built):
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    model, expected = load(built[1]), built[0].encode(TEXTS)
    frame, table = pandas.DataFrame({"text": TEXTS}), pyarrow.table({"text": TEXTS})
    for texts in (frame, frame.text, table, table["text"], pyarrow.array(TEXTS), np.array(TEXTS)):
        assert_same(model.encode(texts), expected)
    with pytest.raises(CutlassError, match=r"columns \['text', 'id'\]"):
        model.encode(frame.assign(id=1))


def test_threads_share_batches_and_each_gets_its_own_vector_or_error(built, monkeypatch):
    theirs, model, heights = built[0], load(built[1]), []
    run = model._run
    monkeypatch.setattr(model, "_run", lambda *call: heights.append(call[2][0]) or run(*call))
    calls = [(text, name) for text in [*TEXTS, "\ud83d"] for name in (None, "query")] * 4
    with ThreadPoolExecutor(16) as pool:
        jobs = [pool.submit(model.encode, *call) for call in calls]
    for (text, name), job in zip(calls, jobs, strict=True):
        if text in TEXTS:
            assert_same(job.result(), theirs.encode(text, name))
        else:
            assert "not valid Unicode" in str(job.exception())
    assert max(heights) > 1


def test_a_shared_batch_is_cut_by_its_tokens(built, monkeypatch):
    monkeypatch.setattr(encoder, "_SHARED_TOKENS", 30)
    model, shapes = load(built[1]), []
    run = model._run
    monkeypatch.setattr(model, "_run", lambda *call: shapes.append(call[2]) or run(*call))
    assert_same(model.encode(texts := ["q " * 99, "a", "b", "r " * 99]), built[0].encode(texts))
    assert shapes == [(2, 8), (1, 24), (1, 24)]


def test_the_example_server_answers_openais_client(built):
    openai, serving = pytest.importorskip("openai"), pytest.importorskip("aiohttp.test_utils")
    script = runpy.run_path(str(Path(__file__).parents[3] / "models/embedding_server.py"))

    async def ask(*requests):
        async with serving.TestServer(script["application"](load(built[1]))) as server:
            direct = openai.DefaultAsyncHttpxClient(trust_env=False)
            settings = {"api_key": "none", "http_client": direct, "max_retries": 0}
            async with openai.AsyncOpenAI(base_url=str(server.make_url("/v1")), **settings) as api:
                asked = (api.embeddings.create(model="any", **each) for each in requests)
                return await asyncio.gather(*asked, return_exceptions=True)

    short = {"input": "a b", "dimensions": 5, "encoding_format": "float"}
    many, one, tokens = asyncio.run(ask({"input": TEXTS}, short, {"input": [[1, 2]]}))
    assert_same(np.float32([x.embedding for x in many.data]), built[0].encode(TEXTS))
    expected = built[0].encode("a b", truncate_dim=5, normalize_embeddings=True)
    assert_same(np.float32(one.data[0].embedding), expected)
    assert (tokens.status_code, "Pass strings" in tokens.message) == (400, True)


def test_a_config_of_version_1_gives_the_same_vectors(built, tmp_path):
    folder = shutil.copytree(built[1], tmp_path / "old")
    (folder / "embedding/config.json").write_text(
        """{"version": 1, "tokenizer": {"max_length": 24, "truncation_side": "right", "pad_id": 1,
        "has_types": true, "special_ids": [0, 3, 1, 2, 4]}, "prompts": {"query": "q : ",
        "document": "d o c : "}, "default_prompt_name": null, "pools_prompt": true}"""
    )
    model = load(folder)
    assert_same(model.encode_query(TEXTS), built[0].encode(TEXTS, "query"))
    with pytest.raises(CutlassError, match="computes 16 values"):  # It may have been truncated.
        model.encode(TEXTS, truncate_dim=17)


def test_a_static_build_pads_and_says_where_it_cuts(device, tmp_path):
    theirs = sentences.embedder(tmp_path)
    model = load(compile_model(*from_huggingface(theirs, 2, 16), tmp_path / "out", tune=False))
    assert_same(model.encode(TEXTS[:3]), theirs.encode(TEXTS[:3]))
    with pytest.warns(UserWarning, match="cuts texts at 16 tokens.*at 24"):
        model.encode(TEXTS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a", None],), "is a NoneType"),
        ((3,), "is a int"),
        (({"text": "a"},), "are a dict"),
        ((["\ud83d"],), "not valid Unicode"),
        ((["a"], "passage"), "no prompt 'passage'.*query"),
    ],
)
def test_a_mistake_is_named(built, arguments, message):
    with pytest.raises(CutlassError, match=message):
        load(built[1]).encode(*arguments)


def test_the_embedding_follows_the_transformers_own_outputs(built):
    theirs, model = built[0], pickle.loads(pickle.dumps(load(built[1])))
    outputs = model(**theirs.tokenizer(["a b"], return_tensors="np"))
    for each in (outputs, pickle.loads(pickle.dumps(outputs))):
        hidden, pooled, _ = each
        assert hidden is each["last_hidden_state"] is each.last_hidden_state
        assert pooled is each[-2]
        assert each.sentence_embedding is each["sentence_embedding"] is each[2]
        assert_same(each[2].astype("float32"), theirs.encode(["a b"]))


def test_outputs_with_awkward_names():
    outputs = outputs_type(("a.b", "keys", "class"))._make([1, 2, 3])
    assert (outputs["a.b"], outputs.a_b, outputs.keys, outputs["class"]) == (1, 1, 2, 3)
    assert "class" in outputs
    assert pickle.loads(pickle.dumps(outputs._replace(keys=5))) == (1, 5, 3)
    assert dict(outputs_type(("x", "y"))(1, 2)) == {"x": 1, "y": 2}


def test_a_transformers_own_weights_lack_the_later_layers(built):
    theirs, folder = built
    file = folder.parent / "checkpoint" / "model.safetensors"
    with pytest.raises(CutlassError, match="which follows the transformer"):
        load(folder, weights=safetensors.numpy.load_file(file))
    model = load(folder, weights=safetensors.numpy.load_file(folder / "weights.safetensors"))
    assert_same(model.encode(TEXTS), theirs.encode(TEXTS))
    with pytest.raises(CutlassError, match="came as arrays"):
        pickle.dumps(model)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_command_embeds_each_line(built, tmp_path, encoding, end, monkeypatch):
    monkeypatch.setattr(encoder, "_CHUNK", 4)
    texts, output = tmp_path / "texts.txt", tmp_path / "vectors.npy"
    texts.write_bytes(end.join(TEXTS * 2).encode(encoding))
    command = ["embed", str(built[1]), str(texts), "--prompt-name", "query", "-o"]
    assert main([*command, str(output)]) == 0
    assert_same(np.load(output), built[0].encode(TEXTS * 2, "query"))

    before = output.read_bytes()
    texts.write_bytes("\n".join(TEXTS).encode("utf-16"))
    assert main([*command, str(output)]) == main([*command, str(texts)]) == 2
    assert output.read_bytes() == before


def test_the_command_keeps_the_columns_of_parquet(built, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    source, output = tmp_path / "corpus.parquet", tmp_path / "vectors.parquet"
    pq.write_table(pa.table({"body": TEXTS, **sentences.awkward_columns(len(TEXTS))}), source)
    command = ["embed", str(built[1]), str(source), "--column", "body", "--prompt", "x ", "-o"]
    assert main([*command, str(output)]) == 0
    table = pq.read_table(output)
    assert table.drop_columns("embedding").equals(pq.read_table(source))
    found = np.stack(table["embedding"].to_numpy())
    assert_same(found, built[0].encode(TEXTS, prompt="x "))
    assert main([*command, str(tmp_path / "vectors.csv")]) == 2


def test_the_command_reads_a_pipe_and_unwinds_on_sigterm(built, tmp_path, monkeypatch):
    def piped(then):
        yield b'{"id": 1, "text": "a b"}\n'
        then()

    command = ["embed", str(built[1]), "-", "--format", "jsonl", "-o", str(tmp_path / "v.npy")]
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=piped(lambda: None)))
    assert main(command) == 0
    sys.stdin.buffer = piped(lambda: signal.raise_signal(signal.SIGTERM))
    assert main([*command, "--prompt", "z"]) == 128 + signal.SIGTERM
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert [path.name for path in tmp_path.iterdir()] == ["v.npy"]
    assert_same(np.load(tmp_path / "v.npy"), built[0].encode(["a b"]))


def test_check_covers_the_embedding(built, capsys):
    assert main(["check", str(built[1]), "--against", str(built[1].parent / "checkpoint")]) == 0
    assert "ok    sentence_embedding" in capsys.readouterr().out


def test_encoding_imports_neither_pytorch_nor_transformers(built, device):
    if device == "cpu":
        pytest.skip("the mock of CUDA does not reach another process")
    script = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None\n"
        "from tvm_cutlass_byoc import load\n"
        "print(load(sys.argv[1]).encode(['a b']).shape)"
    )
    command = [sys.executable, "-c", script, built[1]]
    assert subprocess.check_output(command, text=True).strip() == "(1, 16)"

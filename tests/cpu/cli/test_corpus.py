"""The texts of a corpus in each format, and its columns in Parquet."""

import argparse
import gzip
import io
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.cli import calibration, main, parquet, run, source
from tvm_cutlass_byoc.cli.corpus import Corpus
from tvm_cutlass_byoc.cli.text import texts_of


def as_parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def corpus_of(path, column=None, format=None):
    return Corpus.named(path, argparse.Namespace(column=column, format=format))


FILES = [
    ("a.txt", b"a b\nc\rd\ne f\n", None, ["a b", "c\rd", "e f"]),
    ("a.en", "\ufeffa\r\n\r\nb\u2028c\x0c\r\n d".encode(), None, ["a", "", "b\u2028c\x0c", " d"]),
    ("empty", b"", None, []),
    (
        "a.jsonl",
        b'{"id": "1", "text": "a\\nb"}\n\n{"text": "007"}\n"c"',
        None,
        ["a\nb", "007", "c"],
    ),
    ("a.NDJSON", b'{"id": 1, "body": "a"}\r\n', None, ["a"]),
    ("a.json", b'{"title": "a", "text": "b"}\n', "title", ["a"]),
    ("a.csv", b'id,text\r\n1,"a\r\n""b"""\r\n\r\n2,007\r\n3,\r\n', None, ['a\r\n"b"', "007", ""]),
    ("one.csv", b"\xef\xbb\xbfbody\nNA\n\n" + b"x" * 200_000, "body", ["NA", "", "x" * 200_000]),
    ("a.tsv", b'text\tn\n"a\t1\nb, "c"\t2\n\\n\t3\n', None, ['"a', 'b, "c"', "\\n"]),
    ("a.parquet", as_parquet(id=[1, 2, 3], body=["007", "", "c"]), None, ["007", "", "c"]),
    ("b.pq", as_parquet(text=pa.array(["a", "a"]).dictionary_encode()), None, ["a", "a"]),
]


@pytest.mark.parametrize(("name", "data", "column", "texts"), FILES, ids=[x[0] for x in FILES])
def test_each_format_plain_gzipped_and_piped(name, data, column, texts, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(data)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(data))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    plain, zipped = (corpus_of(tmp_path / each, column) for each in (name, f"{name}.gz"))
    for corpus in (plain, zipped, corpus_of(Path("-"), column, plain.format)):
        assert list(texts_of(corpus)) == texts


FAULTS = [
    ("a.txt", "a b\nc d\n".encode("utf-16-le"), "line 1, holds a NUL byte, as UTF-16 does"),
    ("a.txt", "a\né".encode("latin-1"), "line 2, is not UTF-8"),
    ("a.txt", b"a\rb\r", "ends with CR alone"),
    ("a.txt.gz", gzip.compress(b"a\n" * 99)[:-9], "cannot be read: Compressed file ended"),
    ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2, is not JSON"),
    ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2, has no value in the column 'text'"),
    ("a.jsonl", b'{"text": 7}', "line 1, has 7, which is not a string"),
    ("a.jsonl", b'{"id": "a", "body": null}', r"columns are \['id', 'body'\]. Name one"),
    ("a.jsonl", b'{"id": "a"}\n{"id": "b", "text": "c"}', "line 2, has 'text' where others"),
    ("a.json", b'[{"text": "a"}]', "is not a JSON object"),
    ("a.csv", b"A first text\nA second\n", r"columns are \['A first text'\]"),
    ("a.csv", b"id,text\n1,a\n2,b, c\n", "line 3, is not valid CSV: it has 3 fields"),
    ("a.csv", b'text\n"a\nb\n', "is not valid CSV: unexpected end"),
    ("a.tsv", b"text\ttext\na\tb\n", "two columns named 'text'"),
    ("a.parquet", as_parquet(text=["a", "b", None]), "row 3, has no value"),
    ("a.parquet", as_parquet(q=["a"], a=["b"]), "Name one with --column"),
    ("a.parquet", b"text", "cannot be read as Parquet"),
]


@pytest.mark.parametrize(("name", "data", "cause"), FAULTS, ids=[x[2] for x in FAULTS])
def test_what_cannot_be_read_is_named(name, data, cause, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CutlassError, match=cause):
        list(texts_of(corpus_of(tmp_path / name)))


def test_calibration_reads_a_corpus(tmp_path):
    (tmp_path / "typical").write_text("q,a\nb,c\n,d\n")
    parser = argparse.ArgumentParser()
    source.add_build_arguments(parser)
    calibration.add_argument(parser)
    flags = ["--quantize", "float8", "--calibration", str(tmp_path / "typical"), "--column", "q"]
    assert calibration.read(parser.parse_args([*flags, "--format", "csv"])) == ["b"]
    with pytest.raises(CutlassError, match="read as lines, which have no columns"):
        calibration.read(parser.parse_args(flags))


def test_run_reads_calibration_for_the_model_that_it_compiles(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "require_gpu", lambda _: None)
    (tmp_path / "a.csv").write_text("text\n")
    flags = ["--quantize", "float8", "--calibration", str(tmp_path / "a.csv")]
    assert main(["run", "model.onnx", "--text", "a", *flags]) == 2
    assert "holds no text" in capsys.readouterr().err


def written(folder, name, data):
    """The rows in Parquet, where a text's vector is its length."""
    (folder / name).write_bytes(data)

    def lengths(texts):
        return np.array(list(map(len, texts)), np.float32).reshape(-1, 1)

    parquet.write(corpus_of(folder / name), lengths, folder / "out.parquet")
    return pq.read_table(folder / "out.parquet").to_pylist()


def test_parquet_output_keeps_the_columns_of_text_formats(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_ROWS_A_BATCH", 1)
    records = (
        b'{"id": null, "text": "ab"}\n{"id": 9007199254740993, "text": "", "on": "2024-01-02"}'
    )
    assert written(tmp_path, "a.jsonl.gz", gzip.compress(records)) == [
        {"id": None, "text": "ab", "on": None, "embedding": [2]},
        {"id": 2**53 + 1, "text": "", "on": "2024-01-02", "embedding": [0]},
    ]
    assert written(tmp_path, "a.csv", b"id,text\n007,a\n") == [
        {"id": "007", "text": "a", "embedding": [1]}
    ]
    assert written(tmp_path, "a.txt", b"abc") == [{"text": "abc", "embedding": [3]}]
    assert written(tmp_path, "a.txt", b"") == []


@pytest.mark.parametrize("rows_a_batch", [1, 2])
@pytest.mark.parametrize(
    "values", [("1", '"a"'), ("0.5", "9007199254740993"), ("0.5", "true"), ("1", "2" * 30)]
)
def test_a_column_that_parquet_would_change_is_refused(values, rows_a_batch, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_ROWS_A_BATCH", rows_a_batch)
    records = "".join(f'{{"text": "a", "x": {value}}}\n' for value in values)
    with pytest.raises(CutlassError, match="Parquet"):
        written(tmp_path, "a.jsonl", records.encode())
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


def test_no_column_is_overwritten(tmp_path):
    with pytest.raises(CutlassError, match="has a column 'embedding' already"):
        written(tmp_path, "a.csv", b"embedding,text\n1,a\n")
    with pytest.raises(CutlassError, match="two columns named 'n'"):
        written(tmp_path, "a.csv", b"n,n,text\n1,2,a\n")

"""The README's examples, and the scripts in models/ that need no download."""

import contextlib
import gzip
import re
import runpy
import shlex
from pathlib import Path

import pytest
import tvm

from tests.support import sentences
from tvm_cutlass_byoc import CutlassError, explain
from tvm_cutlass_byoc.cli import main

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
SCRIPT, FROM_RELAY = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
RELAY = ROOT / "tests/fixtures/relay"
HAS_GPU = tvm.cuda().exist


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """The files that the README names. A folder with the hub model's name stands in for it."""
    monkeypatch.chdir(tmp_path)
    folder = re.search(r"compile (sentence-transformers/\S+)", README)[1]
    sentences.embedder(tmp_path)
    Path(folder).parent.mkdir()
    Path("checkpoint").rename(folder)
    Path("texts.txt").write_text("Hello, TVM.\n")
    Path("bert.json").write_bytes(gzip.decompress((RELAY / "bert_fp32.json.gz").read_bytes()))
    Path("bert.params").symlink_to(RELAY / "bert.params")


def test_the_script(capsys):
    *building, running = SCRIPT.splitlines()
    exec("\n".join(building + [running] * HAS_GPU), names := {})
    assert len(explain(names["mod"]).offloaded) == 2
    assert "gelu" in capsys.readouterr().out
    assert Path("compile.so").exists()


def test_bert_from_relay():
    with contextlib.nullcontext() if HAS_GPU else pytest.raises(CutlassError, match="NVIDIA GPU"):
        exec(FROM_RELAY, {})
    assert Path("out/bert/model.so").exists()


def test_the_shell_example(capsys):
    commands = map(shlex.split, re.findall(r"^tvm-cutlass (.*)", README, re.MULTILINE))
    assert list(map(main, commands)) == [0, 0, 0 if HAS_GPU else 2, 0]
    printed = capsys.readouterr()
    assert "output sentence_embedding" in printed.out
    assert re.search(r"Seconds: importing [\d.]+, fusing .*, checking [\d.]+\n", printed.out)
    assert "Importing ...\n" in printed.err and "Building ...\n" in printed.err
    assert Path("out/minilm/embedding/tokenizer.json").exists()


@pytest.mark.parametrize("script", ["dense_layer.py", "relay_bert.py", "tvm_script.py"])
def test_script(script, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [script])
    runpy.run_path(str(ROOT / "models" / script))
    printed = capsys.readouterr().out
    assert "norms left to TVM: none" in printed
    assert ("no kernel ran" in printed) != HAS_GPU

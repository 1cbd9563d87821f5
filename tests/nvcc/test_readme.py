"""The README's examples, and the scripts in models/ that need no download."""

import contextlib
import re
import runpy
import shlex
from pathlib import Path

import pytest
import tvm

from tests.support import sentences
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.cli import main

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
HAS_GPU = tvm.cuda().exist


@pytest.fixture(autouse=True)
def small_model(tmp_path, monkeypatch):
    """A folder with the name that the README gives, which then stands in for the hub's model."""
    monkeypatch.chdir(tmp_path)
    folder = re.search(r'name = "(.+)"', README)[1]
    sentences.embedder(tmp_path)
    Path(folder).parent.mkdir()
    Path("checkpoint").rename(folder)
    Path("texts.txt").write_text("Hello, TVM.\n")


def test_the_python_example(capsys):
    example = re.findall(r"```python\n(.*?)```", README, re.DOTALL)[0]
    with contextlib.nullcontext() if HAS_GPU else pytest.raises(CutlassError, match="NVIDIA GPU"):
        exec(example, {})
    assert Path("out/minilm/model.so").exists()
    assert ("[[" in capsys.readouterr().out) == HAS_GPU


def test_the_shell_example(capsys):
    commands = map(shlex.split, re.findall(r"^tvm-cutlass (.*)", README, re.MULTILINE))
    assert list(map(main, commands)) == [0, 0 if HAS_GPU else 2, 0]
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

"""`tvm-cutlass`, as a user types it."""

import errno
import json
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from tvm_cutlass_byoc.cli import main

RELAY = Path(__file__).parents[2] / "fixtures/relay"
BERT = [str(RELAY / "bert_fp16.json.gz"), "--params", str(RELAY / "bert.params")]
DENSE = [str(RELAY / "dense_any.json.gz"), "--params", str(RELAY / "dense_any.params")]


def test_explain_names_each_fused_call(capsys):
    assert main(["explain", *BERT]) == 0
    printed = capsys.readouterr().out
    assert "cutlass.dense_moments_multiply_bias_gelu" in printed
    assert "Matmuls, attention and norms left to TVM: none" in printed


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("tvm-cutlass ")


def test_a_recompile_keeps_the_users_own_files(tmp_path, monkeypatch):
    def compile_here(*flags):
        return main(["compile", *DENSE, "--shape", "data=4,64", "--no-tune", "-o", ".", *flags])

    monkeypatch.chdir(tmp_path)
    assert compile_here() == 0
    Path("tokenizer").mkdir()
    mine = [Path("tokenizer/tokenizer.json"), Path("entries.cc")]
    for path in mine:
        path.write_text("mine")
    assert [compile_here(), compile_here("-O", "tmp_dir=.")] == [0, 2]
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert [compile_here("-O", "tmp_dir=sources") for _ in range(2)] == [0, 0]


def test_saved_outputs_replace_a_file_whole_or_not_at_all(tmp_path, monkeypatch):
    def run(**outputs):
        model = Mock(return_value=tuple(outputs.values()))
        model.manifest.outputs = [SimpleNamespace(name=name) for name in outputs]
        monkeypatch.setattr("tvm_cutlass_byoc.runtime.model.load", lambda _: model)
        return main(["run", ".", "--inputs", "none.npz", "-o", "link.npz"])

    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.chdir(tmp_path)
    Path("manifest.json").touch()
    np.savez("none.npz")
    Path("saved.npz").touch(0o600)
    Path("link.npz").symlink_to("saved.npz")
    assert run(file=np.ones(2)) == 0
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "open", full_disk)
        assert run(other=np.ones(2)) == 2
    assert np.load("saved.npz")["file"].tolist() == [1, 1]
    assert Path("saved.npz").stat().st_mode & 0o777 == 0o600
    assert len(list(tmp_path.iterdir())) == 4


def test_doctor_finds_the_compiler(capsys):
    assert main(["doctor"]) == 0
    assert "ok  nvcc" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "missing.onnx"], "missing.onnx"),
        (["explain", *DENSE, "--batch", "2"], "--batch does not apply to a Relay file"),
        (["compile", *DENSE, "-o", "out"], "range"),
        (["compile", *DENSE, "-o", "out", "-O", "smm=90"], "Unknown option 'smm'"),
        (["compile", *DENSE, "-o", "out", "--sm", "70"], "Ampere or later"),
    ],
)
def test_a_slip_gets_one_message(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_compile_run_and_bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = [*BERT, "--no-tune"]
    assert main(["compile", *model, "-o", "bert"]) == 0
    arrays = dict(np.load(RELAY / "bert_fp16.npz"))
    expected = arrays.pop("out_0")
    np.savez("inputs.npz", **{name.removeprefix("in_"): x for name, x in arrays.items()})
    assert main(["run", "bert", "--inputs", "inputs.npz", "-o", "outputs.npz"]) == 0
    (found,) = np.load("outputs.npz").values()
    assert np.linalg.norm(found - expected) < 5e-3 * np.linalg.norm(expected)

    # With a peer, two graphs on TVM's VM are alive at once: its own, and the reference's.
    flags = "--against", "tvm", "--profile", "--json", "bench.json", "--plot", "bench.png"
    assert main(["bench", *model, *flags]) == 0
    report = json.loads(Path("bench.json").read_text())
    assert report["engines"][0]["error"] < 5e-3
    assert any(kernel["floor_us"] for kernel in report["kernels"])

"""`tvm-cutlass check`, and the check that ends `compile`. With no GPU, the references run."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm

from tests.support import models, sentences
from tvm_cutlass_byoc.cli import main
from tvm_cutlass_byoc.runtime.manifest import Manifest
from tvm_cutlass_byoc.runtime.weights import read_weights, write_weights

RELAY = Path(__file__).parents[2] / "fixtures/relay"
ENGINE = "on the GPU" if tvm.cuda().exist else "NumPy references, since no GPU"


def save_bert(folder, scale=1):
    model = models.tiny_model(layers=1)
    model.encoder.layer[0].intermediate.dense.weight.data *= scale
    model.encoder.layer[0].output.dense.weight.data *= scale
    model.save_pretrained(folder)
    return str(folder)


def compile_bert(source, folder, *flags):
    return main(["compile", source, "--seq", "16", "--no-tune", "-o", str(folder), *flags])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    work = tmp_path_factory.mktemp("bert")
    assert compile_bert(save_bert(work / "source"), work / "compiled", "--no-check") == 0
    return str(work / "compiled"), str(work / "source")


def test_a_right_model_passes_and_each_output_has_its_error(bert, capsys):
    assert main(["check", bert[0], "--against", bert[1]]) == 0
    printed = capsys.readouterr().out
    assert ENGINE in printed
    assert "against PyTorch in float32" in printed
    assert "ok    last_hidden_state: relative error" in printed
    assert "ok    pooler_output" in printed
    assert main(["check", bert[0], "--against", bert[1], "--limit", "1e-6"]) == 1


def test_other_weights_fail(bert, tmp_path, capsys):
    assert main(["check", bert[0], "--against", save_bert(tmp_path, scale=2)]) == 1
    assert "WRONG last_hidden_state" in capsys.readouterr().out


def test_an_input_outside_its_table_is_refused(bert, tmp_path, capsys):
    inputs = models.sample_inputs(models.tiny_model(layers=1), 1, 16)
    inputs["input_ids"][0, 3] = 9999
    np.savez(tmp_path / "in.npz", **inputs)
    assert main(["check", bert[0], "--against", bert[1], "--inputs", f"{tmp_path}/in.npz"]) == 2
    assert "input_ids[0, 3] is 9999" in capsys.readouterr().err


def test_explain_reads_a_compiled_folder(bert, capsys):
    assert main(["explain", bert[0]]) == 0
    assert "cutlass.dense_moments_multiply_bias_gelu" in capsys.readouterr().out


def test_a_build_that_overflows_names_the_tensor_and_replaces_nothing(bert, tmp_path, capsys):
    folder = shutil.copytree(bert[0], tmp_path / "compiled")
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert compile_bert(save_bert(tmp_path / "source", 1000), folder, "--dtype", "float16") == 1
    printed = capsys.readouterr().out
    assert "matmul that follows the weight encoder.layer.0.output.dense.weight" in printed
    assert "--dtype bfloat16" in printed
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_names_stay_within_their_lines_and_float32_is_pointed_out(tmp_path, capsys):
    file, name = str(tmp_path / "layer.onnx"), "y\n  ok    forged\x1b[2J"
    torch.onnx.export(
        torch.nn.Linear(32, 16), (torch.ones(4, 32),), file, output_names=[name], dynamo=False
    )
    assert main(["compile", file, "--no-tune", "-o", f"{tmp_path}/c"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(repr(name)) == 2
    assert "\x1b" not in printed
    assert "no tensor cores. --dtype float16" in printed


def test_a_relay_file_with_no_weights_names_the_flag(tmp_path, capsys):
    assert main(["compile", str(RELAY / "bert_fp16.json.gz"), "-o", str(tmp_path)]) == 2
    assert "--params FILE" in capsys.readouterr().err


def test_an_onnx_file_is_held_to_onnxruntime(tmp_path, capsys):
    layer, file = torch.nn.Linear(32, 16), str(tmp_path / "layer.onnx")
    torch.onnx.export(layer, (torch.ones(4, 32),), file, dynamo=False)
    assert main(["compile", file, "--dtype", "float16", "--no-tune", "-o", f"{tmp_path}/c"]) == 0
    assert "against onnxruntime" in capsys.readouterr().out
    stored = tmp_path / "c/weights.safetensors"
    write_weights({name: 2 * array for name, array in read_weights(stored).items()}, stored)
    assert main(["check", f"{tmp_path}/c", "--against", file]) == 1


def test_a_relay_file_is_held_to_its_own_graph(tmp_path, capsys):
    model = [str(RELAY / "bert_fp16.json.gz"), "--params", str(RELAY / "bert.params")]
    assert main(["compile", *model, "--no-tune", "--no-check", "-o", str(tmp_path)]) == 0
    assert main(["check", str(tmp_path), "--against", *model]) == 0
    assert "against the imported graph in float32" in capsys.readouterr().out


def test_a_build_in_fp8_takes_its_scales_from_texts_and_reports_its_loss(tmp_path, capsys):
    source, texts = sentences.save_transformer(tmp_path / "source"), tmp_path / "texts.txt"
    texts.write_text("\n".join(sentences.TEXTS), "utf-8-sig", newline="\r\n")
    calibration = "--calibration", str(texts)
    assert compile_bert(source, tmp_path / "out", *calibration) == 2
    assert 'Pass quantize="float8" too' in capsys.readouterr().err
    assert compile_bert(source, tmp_path / "out", "--quantize", "float8", *calibration) == 0
    assert "Dense layers run in fp8" in capsys.readouterr().out
    assert Manifest.read(tmp_path / "out").float8_recipe == (1, 1, 1, 1)
    assert main(["check", str(tmp_path / "out"), "--against", source, "--limit", "5e-3"]) == 1

    # Other scales give other epilogues, whose timings this build could not use.
    flags = "--seq", "16", "--no-tune", "--quantize", "float8"
    assert main(["tune", source, *flags, *calibration]) == 0
    tuned = re.findall(r"^(\w+) float8", capsys.readouterr().out, re.MULTILINE)
    built = re.findall(r"cutlass\.(\w+) float8", Manifest.read(tmp_path / "out").explanation)
    assert set(tuned) == set(built) != set()

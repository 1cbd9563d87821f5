"""`compile_model` and the command, on TVM's modules and on PyTorch's exported programs."""

import numpy as np
import pytest
import safetensors.numpy
import torch
import tvm

from tests.support.tvm_modules import WIDTH, decoder
from tvm_cutlass_byoc import CutlassError, compile_model
from tvm_cutlass_byoc.cli import main
from tvm_cutlass_byoc.runtime.manifest import Manifest


def test_an_entry_with_a_range(tmp_path):
    mod, params = decoder("packed")
    with pytest.raises(CutlassError, match=r"\['decode', 'prefill'\] as `entry`"):
        compile_model(mod, params, tmp_path)
    with pytest.raises(CutlassError, match="Axis 2 of 'x' is 128"):
        compile_model(mod, params, tmp_path, entry="prefill", shapes={"x": [1, 4, 5]})
    shapes = {"x": [1, 8, WIDTH]}
    folder = compile_model(mod, params, tmp_path, entry="prefill", shapes=shapes, tune=False)
    manifest = Manifest.read(folder)
    assert manifest.inputs[0].shape == (1, 8, WIDTH)
    assert "Launches of a call: 10," in manifest.explanation
    assert "error" in manifest.check


def test_a_relax_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mod, params = decoder()
    (tmp_path / "m.json").write_text(tvm.ir.save_json(mod), encoding="utf-8-sig")
    safetensors.numpy.save_file(params, "m.safetensors")
    command = ["explain", "m.json", "--entry", "prefill", "--shape", "x=1,1:64,128"]
    assert main([*command, "--params", "m.safetensors", "--dtype", "bfloat16"]) == 0
    assert "attention bfloat16" in capsys.readouterr().out
    assert main(["explain", "m.json"]) == 2
    assert "--entry" in capsys.readouterr().err
    (tmp_path / "m.json").write_text(tvm.ir.save_json(mod)[:999])
    assert main(command) == 2
    assert "TVM cannot read m.json" in capsys.readouterr().err


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 8)

    def forward(self, x, scale):
        return self.layer(x) * scale / x.shape[1]


def test_an_exported_program(tmp_path, capsys):
    rows, path = torch.export.Dim("rows", max=32), tmp_path / "m.pt2"
    example = (torch.ones(4, 16),), {"scale": torch.ones(4, 1)}
    program = torch.export.export(Scaled(), *example, dynamic_shapes=[{0: rows}, {0: rows}])
    torch.export.save(program, path)
    assert (
        main(["compile", str(path), "--no-tune", "--dtype", "float16", "-o", str(tmp_path / "m")])
        == 0
    )
    manifest = Manifest.read(tmp_path / "m")
    assert [spec.name for spec in manifest.inputs] == ["x", "scale"]
    assert list(manifest.dimensions.values()) == [(1, 32)]
    assert [spec.name for spec in manifest.weights] == ["layer.weight", "layer.bias"]
    assert main(["explain", str(path), "--shape", "x=1:64,16"]) == 2
    assert "was exported for 1 to 32" in capsys.readouterr().err
    np.savez(path.with_suffix(".npz"), x=1)
    assert main(["explain", str(path.with_suffix(".npz").replace(path))]) == 2

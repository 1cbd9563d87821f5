"""`tvm-cutlass doctor` tries each kernel family on the GPU."""

import re
from pathlib import Path

import pytest

from tests.support import models
from tvm_cutlass_byoc import CutlassError, compile_model
from tvm_cutlass_byoc.cli import doctor, main, probes
from tvm_cutlass_byoc.runtime import device


@pytest.fixture
def references(monkeypatch):
    """An sm_90 GPU whose kernels are their references. Call it with what spoils the outputs."""
    monkeypatch.setattr(doctor, "_gpu", lambda: "a GPU")
    monkeypatch.setattr(device, "require_gpu", lambda _: device.GpuInfo("a GPU", 90, 132))
    monkeypatch.setattr(probes, "compile_model", lambda mod, params, *_, **__: (mod, params))

    def install(spoil):
        def load(built):
            return lambda **inputs: spoil(models.serve_on_cpu(*built)(**inputs))

        monkeypatch.setattr(probes, "load", load)

    return install


def verdicts(capsys):
    found = re.findall(r"^(ok|no)  kernel +(.*?):", capsys.readouterr().out, re.MULTILINE)
    return {name: verdict for verdict, name in found}


@pytest.mark.parametrize("wrong", [100, float("nan")])
def test_one_wrong_element_fails_its_family_alone(references, capsys, wrong):
    def spoil(outputs):
        outputs[-1][1, 2, 0, 3] = wrong
        return outputs

    references(spoil)
    assert main(["doctor"]) == 1
    found = verdicts(capsys)
    assert found.pop("joined attention, float16") == "no"
    assert list(found.values()) == ["ok"] * (len(probes.probes_for(90)) - 1)


def test_a_kernel_that_does_not_launch_hides_no_other(references, capsys, monkeypatch):
    def spoil(outputs):
        if any(output.dtype == "int32" for output in outputs):
            raise CutlassError("CUDA failed.")
        return outputs

    references(spoil)
    monkeypatch.setattr(probes, "probes_for", lambda sm, every=probes.probes_for: every(sm)[4:6])
    assert main(["doctor"]) == 1
    assert verdicts(capsys) == {"GEMM, int8": "no", "unaligned GEMM, float16": "ok"}


def test_kernels_that_could_not_be_tried_are_not_called_right(references, capsys, monkeypatch):
    def try_all(*_):
        yield True, "GEMM: right"
        raise ImportError("No module named 'scipy'")

    monkeypatch.setattr(probes, "try_all", try_all)
    assert main(["doctor"]) == 1
    assert "no  kernel    It could not be run. No module" in capsys.readouterr().out


def test_the_probes_build_every_family(tmp_path):
    mod, _, weights = probes.model_of(probes.probes_for(90))
    compile_model(mod, weights, tmp_path / "model", 90, tune=False, tmp_dir=tmp_path)
    sources = {path.name: path.read_text() for path in tmp_path.glob("*.cu")}
    templates = {re.search(r"return (?:\w+::)?(\w+)<", source)[1] for source in sources.values()}
    assert templates >= {"HopperGemm", "AmpereGemm", "AnyGemm", "ProjectedAttention"}
    assert templates >= {"HopperAttention", "ScalarAttention", "Norm", "RotaryGemm"}
    assert templates >= {"QuantizedGemm", "Depthwise"}
    assert all(any(kind in name for name in sources) for kind in ("moments", "gated"))


@pytest.mark.gpu
def test_every_family_is_right_on_this_gpu(capsys):
    status, found = main(["doctor"]), verdicts(capsys)
    assert (status, set(found.values())) == (0, {"ok"}), found
    assert len(found) >= 10


@pytest.mark.gpu
def test_the_report_times_each_family_and_a_bert(capsys):
    assert main(["doctor", "--report"]) == 0
    page = capsys.readouterr().out
    assert len(re.findall(r"^ok  GEMM .*: \d+ TFLOP/s$", page, re.MULTILINE)) >= 3
    assert len(re.findall(r"^ok  BERT .*ours .* torch.compile ", page, re.MULTILINE)) == 2
    assert f"{Path.home()}/" not in page


@pytest.mark.gpu
def test_every_family_of_an_sm_80_build_is_right():
    results = list(probes.try_all(probes.probes_for(80), 80))
    assert [is_right for is_right, _ in results] == [True] * len(probes.probes_for(80)), results

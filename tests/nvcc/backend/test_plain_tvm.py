"""`RunCodegen` and `tvm.compile`, as a script for TVM's own backend calls them."""

import pytest
from tvm import relax
from tvm.relax import op
from tvm.relax.backend.cuda.cutlass import partition_for_cutlass
from tvm.s_tir import dlight

from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.backend.library import cuda_target
from zoo.programs import program

NORM = program(lambda x, gain: op.nn.layer_norm(x, gain, gain, -1) + x, (3, 64), (64,))


def generated(**options):
    return relax.transform.RunCodegen({"cutlass": {"sm": 80, **options}})(
        partition_for_cutlass(NORM)
    )


@pytest.mark.parametrize(("option", "scalar"), [("layer_nrom_eps", "0.25"), ("rms_eps", "1e-05")])
def test_an_option_replaces_the_epsilon_of_its_kind_of_norm(option, scalar, tmp_path):
    generated(tmp_dir=str(tmp_path), **{option: 0.25})
    assert f"call.scalar = {scalar};" in (tmp_path / "entries.cc").read_text()
    with pytest.raises(CutlassError, match=f"Option {option} is -1"):
        generated(**{option: -1})


def test_only_a_module_with_our_kernels_is_spared_the_gemv_rule(monkeypatch):
    ours, tried, target = generated(), [], cuda_target(80)
    monkeypatch.setattr(dlight.gpu.GEMV, "apply", lambda *_: tried.append(True))
    relax.get_default_pipeline(target)(ours)
    assert not tried
    relax.get_default_pipeline(target)(NORM)
    assert tried

"""PyTorch's ops and the less usual encoders on a GPU, with the PyTorch that is installed there."""

import pytest

from tests.support import models, torch_ops
from tests.support.encoders import tiny_encoder
from tvm_cutlass_byoc import compile_model, load
from tvm_cutlass_byoc.frontend import from_huggingface


@pytest.mark.parametrize("name", ["qwen3", "deberta-v2", "choice"])
def test_a_range_that_export_cannot_prove(name, tmp_path):
    model = tiny_encoder(name)
    mod, params = from_huggingface(model, (1, 4), (1, 48))
    compiled = load(compile_model(mod, params, tmp_path / "model", tune=False))
    for batch, seq in (1, 1), (3, 11), (4, 48):
        inputs = models.sample_inputs(model, batch, seq)
        (expected,) = models.run_torch(model, inputs).values()
        assert models.relative_error(compiled(**inputs)[0], expected) < 2e-2


@pytest.mark.parametrize("group", torch_ops.GROUPS)
def test_ops(group, tmp_path):
    def serve(mod, params):
        # The inputs of "edges" outgrow float16 on purpose, which the check refuses.
        check = group != "edges"
        return load(compile_model(mod, params, tmp_path / "model", tune=False, check=check))

    assert torch_ops.faults(torch_ops.GROUPS[group], "float16", False, serve) == {}

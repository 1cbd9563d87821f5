"""`token_type_ids` that would change a model's outputs are read or refused, and never dropped."""

import numpy as np
import pytest
import transformers as hf

from tests.support import models
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.backend.manifest import samples, signature
from tvm_cutlass_byoc.compiling import simulate
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.runtime.manifest import Manifest

TOKENS = {"input_ids": np.arange(5, 11)[None], "attention_mask": np.ones((1, 6), "int64")}
TYPED = {**TOKENS, "token_type_ids": np.array([[0, 0, 0, 1, 1, 2]])}


def error_of(model, folder):
    """Against PyTorch, for inputs that are taken as a loaded model takes them."""
    mod, params = from_huggingface(model, 1, 6, "float32")
    signature.describe(mod["main"], params, 90).write(folder)
    manifest, run = Manifest.read(folder), simulate(mod, params, Options(90, tune=False))

    def error(inputs):
        found = run(**samples.conforming(manifest, inputs))[0]
        return models.relative_error(found, next(iter(models.run_torch(model, inputs).values())))

    return error


def test_a_model_with_no_table_of_types_still_reads_them(tmp_path):
    sizes = {"d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 64, "vocab_size": 20}
    model = hf.XLNetModel(hf.XLNetConfig(**sizes, initializer_range=0.2, use_mems_eval=False))
    error = error_of(model.eval(), tmp_path)
    assert error(TYPED) < 1e-5
    assert error(TOKENS) < 1e-5


def test_types_that_do_not_default_to_zeros_are_refused(tmp_path):
    error = error_of(models.tiny_model("gpt2", layers=1), tmp_path)
    assert error(TOKENS) < 1e-5
    with pytest.raises(CutlassError, match="token_type_ids would change"):
        error(TYPED)

"""The tuner checks and times the kernels of the sweep, though a piece writes only its slice."""

import numpy as np
import pytest
from tvm.relax import op

from tvm_cutlass_byoc import compile_model, load
from zoo.programs import assert_close, program, random_array


@pytest.mark.filterwarnings("error:Dropped")
def test_no_config_is_dropped_and_the_values_stay(tmp_path):
    def body(x, y):
        both = op.concat([op.tanh(x), op.nn.softmax(y, 1), op.tanh(y)], 2)
        return both, op.mean(both, 1)

    shape, random = (4, 2000, 64), np.random.default_rng(0)
    x, y = (random_array(random, shape, "float16") for _ in range(2))
    log = tmp_path / "log.jsonl"
    model = load(compile_model(program(body, shape, shape), {}, tmp_path / "model", log=str(log)))
    both = np.concatenate([np.tanh(x), np.exp(y) / np.exp(y).sum(1, keepdims=True), np.tanh(y)], 2)
    for found, expected in zip(model(x, y), (both, both.mean(1)), strict=True):
        assert_close(found, expected, "float16")
    assert all(name in log.read_text() for name in ("tanh_x2", "column_softmax", "column_mean"))

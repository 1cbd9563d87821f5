"""A partitioned and tuned module that an earlier release saved as JSON."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import tvm

from tvm_cutlass_byoc import build_cutlass_kernels
from zoo import programs

SAVED = Path(__file__).with_name("fixtures") / "8c560a9.json.gz"


@pytest.mark.nvcc
def test_it_builds_and_keeps_its_values(tmp_path):
    mod = tvm.ir.load_json(gzip.decompress(SAVED.read_bytes()).decode())
    build_cutlass_kernels(mod, 90, tmp_path / "old.so", tune=False)
    assert b"cutlass.dense_bias_relu" in (tmp_path / "old.so").read_bytes()
    x = np.arange(-96, 96).reshape(3, 64)
    np.testing.assert_array_equal(programs.with_references(mod)(x), np.maximum(x[:, :32] + 1, 0))

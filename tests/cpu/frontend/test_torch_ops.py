"""Small uses of PyTorch's ops, through the stages of `compile_model`, against PyTorch itself."""

import pytest

from tests.support import torch_ops
from tests.support.models import serve_on_cpu


@pytest.mark.parametrize(("group", "dtype", "is_dynamic"), torch_ops.RUNS)
def test_values_are_pytorchs(group, dtype, is_dynamic):
    assert torch_ops.faults(torch_ops.GROUPS[group], dtype, is_dynamic, serve_on_cpu) == {}

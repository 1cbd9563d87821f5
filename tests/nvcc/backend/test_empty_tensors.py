"""TVM's own kernels on tensors with no elements."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from tvm.relax import op

from tests.support import models, torch_ops
from tvm_cutlass_byoc import compile_model, load
from tvm_cutlass_byoc.backend import library
from tvm_cutlass_byoc.frontend import from_torch
from zoo.programs import program


def test_an_empty_result_has_no_kernel(tvm_sources):
    mod = program(lambda x: (op.strided_slice(x, [0], [1], [1]), op.negative(x)), (2, 7))
    library.build_executable(mod, 90)
    assert "negative_kernel" in tvm_sources[0]
    assert "strided_slice" not in tvm_sources[0]


def test_a_kernel_with_barriers_may_have_an_empty_grid(tvm_sources):
    library.build_executable(program(op.nn.softmax, ("rows", 1024)), 90)
    assert "__syncthreads" in tvm_sources[0]


@pytest.mark.parametrize("shape", [(2, 7), ("rows", "columns")])
def test_a_scan_sizes_its_grids_in_a_loop_of_the_host(shape, tvm_sources):
    library.build_executable(program(lambda x: op.cumsum(x, 1), shape), 90)
    assert "cumsum" in tvm_sources[0]


def shifted(x):
    """At a length of 1, `rest` is empty. Its rows fill whole blocks, which TVM does not guard."""
    rest = x[1:]
    return x[:, :7] * 2, rest + 1, x[:, :5] * 3, rest.sum(0), rest.float().sum(0), rest.prod(0)


def on_gpu(mod, params, folder):
    return load(compile_model(mod, params, folder, tune=False))


def on_cpu(mod, params, _folder):
    return models.serve_on_cpu(mod, params)


@pytest.mark.parametrize("build", [on_cpu, pytest.param(on_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("lengths", [(1,), (3, 1)])
def test_an_empty_tensor_overwrites_no_other(build, lengths, tmp_path):
    x = torch.arange(3 * 1024).reshape(3, 1024) % 5
    shapes = {"x": [(1, 3), 1024]} if len(lengths) > 1 else None
    run = build(*from_torch(torch_ops.module_of(shifted), x[: lengths[0]], shapes), tmp_path)
    for length in lengths:
        for found, expected in zip(run(x=x[:length].numpy()), shifted(x[:length]), strict=True):
            assert_array_equal(np.asarray(found), expected.numpy())

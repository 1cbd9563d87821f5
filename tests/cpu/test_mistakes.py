"""A mistake in the use of the API gets one CutlassError, and what is no mistake works."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

from tests.support import models
from tvm_cutlass_byoc import (
    CutlassError,
    build_cutlass_kernels,
    explain,
    num_cutlass_partitions,
    partition_for_cutlass,
    tune_cutlass_kernels,
)
from tvm_cutlass_byoc.frontend import from_huggingface
from zoo.programs import program

DENSE = program(op.linear, (4, 8), (8, 8), num_input=1)


@pytest.mark.parametrize(
    "call",
    [
        partition_for_cutlass,
        explain,
        num_cutlass_partitions,
        lambda mod: tune_cutlass_kernels(mod, 90),
        lambda mod: build_cutlass_kernels(mod, 90),
    ],
)
def test_a_frontends_pair_is_not_a_module(call):
    with pytest.raises(CutlassError, match=r"is a tuple\. Pass an IRModule"):
        call((DENSE, {}))


@pytest.mark.parametrize("weight", [np.ones((8, 7), "float16"), np.ones((8, 8), "float32")])
def test_a_weight_of_the_wrong_type_is_named(weight):
    with pytest.raises(CutlassError, match="params gives x1 as"):
        partition_for_cutlass(DENSE, {"x1": weight})


def test_partitions_for_any_target_are_explained_like_the_others():
    mod = program(op.nn.attention, *[(1, 4, 2, 8)] * 3)
    plain, annotated = (partition_for_cutlass(mod, annotate_codegen=flag) for flag in (False, True))
    assert explain(plain).offloaded == explain(annotated).offloaded != []


def test_a_dtype_that_tvm_changes_as_it_lowers_is_caught_when_compiling():
    def body(x, vector, weight):
        normed = op.nn.batch_norm(x, vector, vector, vector, vector, axis=1, training=False)
        return op.linear(relax.BlockBuilder.current().emit(normed)[0], weight)

    mod = program(body, (4, 8), (8,), (8, 8), num_input=1)
    params = {"x1": np.ones(8, "float16"), "x2": np.eye(8, dtype="float16")}
    try:
        (found,) = models.serve_on_cpu(mod, params)(x0=np.full((4, 8), 3, "float16"))
    except CutlassError as error:
        assert "TVM lowers the tensors" in str(error)
    else:
        np.testing.assert_allclose(found, 3, rtol=1e-3)


def test_a_build_prints_nothing(capfd):
    models.serve_on_cpu(*from_huggingface(models.tiny_model("t5", layers=1), 2, (1, 16)))
    assert capfd.readouterr() == ("", "")

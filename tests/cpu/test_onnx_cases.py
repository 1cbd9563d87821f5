"""The test cases that the onnx package ships."""

import importlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as shipped

from tests.support.saved_models import run
from tvm_cutlass_byoc.frontend import from_onnx

LAYERS = ("Gemm", "MatMul", "LayerNormalization", "Softmax", "Gelu")
OTHERS = ("Slice", "Split", "Expand", "Gather", "GatherND", "CumSum", "RotaryEmbedding")


def cases(ops):
    """Importing an op's module registers its cases; `collect_testcases` would import them all."""
    for op in ops:
        importlib.import_module(f"{shipped.__name__}.{op.lower()}")
    return [
        pytest.param(case, id=case.name)
        for case in shipped._NodeTestCases
        if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in ops
    ]


def imported(case, folder):
    """Integer operands become constants, as they are in exported models."""
    model, inputs = onnx.ModelProto(), {}
    model.CopyFrom(case.model)
    for position, array in enumerate(map(np.asarray, case.data_sets[0][0])):
        name = model.graph.input[position].name
        if position > 0 and array.dtype.kind == "i":
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        else:
            inputs[name] = array
    onnx.save(model, folder / "case.onnx")
    mod, params = from_onnx(folder / "case.onnx")
    return mod, inputs | params


def check(case, outputs):
    for actual, expected in zip(outputs, case.data_sets[0][1], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=1e-5, strict=True)


@pytest.mark.parametrize("case", cases(LAYERS + OTHERS))
def test_imported(case, tmp_path):
    check(case, run(*imported(case, tmp_path)))

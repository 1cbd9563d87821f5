"""The work of an import and of the stages is linear in a model's outputs and dimensions."""

import cProfile
import pstats

import onnx
import pytest
from onnx import helper

from tests.support import models
from tvm_cutlass_byoc.backend.manifest import signature
from tvm_cutlass_byoc.frontend import from_onnx


def chained_outputs(count):
    return [helper.make_node("Sin", [f"y{n - 1}"], [f"y{n}"]) for n in range(count)], {"y-1": [4]}


def split_outputs(count):
    parts = [f"y{n}" for n in range(count)]
    return [helper.make_node("Split", ["x"], parts, num_outputs=count)], {"x": [count]}


def dynamic_inputs(count):
    nodes = [helper.make_node("Relu", [f"x{n}"], [f"y{n}"]) for n in range(count)]
    return nodes, {f"x{n}": [(1, 8)] for n in range(count)}


def function_calls(model, count, path):
    """A count of calls stands for the time, which other work on the machine would blur."""
    nodes, shapes = model(count)
    inputs = [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [x]) for x in shapes]
    outputs = [onnx.ValueInfoProto(name=f"y{n}") for n in range(count)]
    graph, opsets = helper.make_graph(nodes, "g", inputs, outputs), [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
    with cProfile.Profile() as profile:
        mod, params = from_onnx(path, shapes, "float16")
        assert len(signature.describe(mod["main"], params, 90).outputs) == count
        models.compiled(mod, params).to_relax()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("model", [chained_outputs, split_outputs, dynamic_inputs])
def test_four_times_the_model_is_four_times_the_work(model, tmp_path):
    _, small, large = (function_calls(model, n, tmp_path / "model.onnx") for n in (2, 40, 160))
    assert large < 4.2 * small

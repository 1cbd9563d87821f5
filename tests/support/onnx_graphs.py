"""Small ONNX graphs from text. Many go in one file, since a build costs far more than a case."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Case:
    """The nodes of `body` compute `y`."""

    body: str
    inputs: dict
    weights: dict = field(default_factory=dict)

    def graph(self):
        graph = onnx.parser.parse_graph(f"g () => (y) {{ {self.body} }}")
        for name, x in self.inputs.items():
            kind = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, x.shape))
        for name, array in self.weights.items():
            graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return graph


def save_together(cases, path, opset=21):
    """Writes one model with an output for each case, and returns its inputs."""
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model, inputs = onnx.ModelProto(ir_version=10, opset_import=opsets), {}
    for number, case in enumerate(cases):
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(case.graph(), f"case{number}_"))
        inputs |= {f"case{number}_{name}": x for name, x in case.inputs.items()}
    onnx.save(model, path)
    return inputs


def by_onnxruntime(path, inputs):
    """Op by op: its fused integer kernels saturate their sums on some CPUs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options).run(None, inputs)

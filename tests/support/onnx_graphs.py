"""Small ONNX graphs from text. Many go in one file, since a build costs far more than a case."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Case:
    """The nodes of `body` compute `y`, from whichever inputs and weights they name."""

    body: str
    inputs: dict
    weights: dict = field(default_factory=dict)

    def graph(self):
        graph = onnx.parser.parse_graph(f"g () => (y) {{ {self.body} }}")
        read = {name for node in graph.node for name in node.input}
        for name in sorted(read & self.inputs.keys()):
            x = self.inputs[name]
            kind = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, x.shape))
        for name in sorted(read & self.weights.keys()):
            graph.initializer.append(numpy_helper.from_array(np.asarray(self.weights[name]), name))
        return graph


def save_together(cases, path, opset=21):
    """Writes one model with an output for each case, and returns its inputs."""
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model, inputs = onnx.ModelProto(ir_version=10, opset_import=opsets), {}
    for number, case in enumerate(cases):
        graph, prefix = case.graph(), f"case{number}_"
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(graph, prefix))
        inputs |= {prefix + info.name: case.inputs[info.name] for info in graph.input}
    onnx.save(model, path)
    return inputs


def by_onnxruntime(path, inputs):
    """Op by op: its fused integer kernels saturate their sums on some CPUs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def quantized_cases():
    """One or more for each op that takes quantized operands.

    Signed weights have 7 bits, since onnxruntime's sums of two products saturate on some CPUs.
    """
    random = np.random.default_rng(0)

    def unsigned(*shape):
        return random.integers(0, 256, shape, "uint8")

    def signed(*shape):
        return random.integers(-64, 64, shape, "int8")

    def scales(count):
        return random.uniform(0.002, 0.004, count).astype("float32")

    inputs = {"x": unsigned(2, 8, 5, 6), "a": unsigned(5, 16), "t": unsigned(2, 3, 16)}
    inputs |= {"f": random.standard_normal((5, 16), "float32"), "ids": np.int32([[0, 3, 1]])}
    weights = {
        **{
            "s": np.float32(0.0213),
            "z": np.uint8(117),
            "sy": np.float32(0.0371),
            "zy": np.uint8(99),
        },
        **{"tiny": np.float32(1 / 256), "zero": np.uint8(0), "none": np.int8(0)},
        **{"w": signed(4, 8, 3, 3), "wu": unsigned(4, 4, 3, 2), "wd": unsigned(8, 1, 3, 3)},
        **{"s4": scales(4), "z4": np.zeros(4, "int8"), "b4": np.int32([-900, 0, 70, 4000])},
        **{"m": signed(16, 4), "mt": unsigned(4, 16), "qkv": signed(16, 48), "f48": scales(48)},
        **{"v": unsigned(6), "v16": unsigned(16), "flags": random.random(6) < 0.5, "s2": scales(2)},
    }
    ours = [
        "ConvInteger(x, w)",
        "ConvInteger<pads = [1, 2, 0, 1], strides = [2, 1], group = 2>(x, wu, z, zy)",
        'ConvInteger<auto_pad = "SAME_UPPER", group = 8>(x, wd, z, zy)',
        "QLinearConv<pads = [1, 1, 1, 1]>(x, s, z, w, s4, z4, sy, zy, b4)",
        "QLinearConv<dilations = [2, 1], group = 2>(x, s, z, wu, tiny, z, sy, zy)",
        "QLinearMatMul(a, s, z, m, s4, z4, sy, zy)",
        "MatMulInteger(a, m, z)",
        "DequantizeLinear<axis = -1, block_size = 3>(v, s2)",
        "DequantizeLinear<axis = 0, block_size = 4>(v, s2)",
    ]
    microsofts = [
        "QGemm(a, s, z, m, s4, z4, b4, sy, zy)",
        "QGemm<transB = 1, alpha = 0.5>(a, s, z, mt, tiny, zy, b4)",
        "QLinearConv(x, s, z, w, tiny, none, sy, zy)",
        "MatMulIntegerToFloat(t, m, s, s4, z, z4, s4)",
        "DynamicQuantizeMatMul(f, m, s4, z4, s4)",
        "QAttention<num_heads = 2>(t, qkv, f48, s, tiny, , z, none)",
        "QLinearAdd(x, s, z, v, sy, zy, sy, z)",
        "QLinearMul(x, s, z, v, sy, zy, sy, z)",
        "QLinearConcat<axis = 1>(sy, zy, x, s, z, x, sy, zy)",
        "QLinearWhere(flags, x, s, z, v, sy, zy, sy, z)",
        "QLinearSoftmax<opset = 13, axis = 1>(x, s, z, tiny, zero)",
        "QLinearSoftmax<opset = 11, axis = 2>(x, s, z, tiny, zero)",
        "QLinearSigmoid(x, s, z, tiny, zero)",
        "QLinearLeakyRelu<alpha = 0.2>(x, s, z, sy, zy)",
        "QLinearAveragePool<kernel_shape = [3, 3], pads = [1, 0, 1, 0]>(x, s, z, sy, zy)",
        "QLinearGlobalAveragePool<channels_last = 0>(x, s, z, tiny, zy)",
    ]
    bodies = [f"y = {call}" for call in (*ours, *(f"com.microsoft.{x}" for x in microsofts))]
    bodies.append(
        """y, lengths = com.microsoft.QEmbedLayerNormalization(
        ids, , mt, mt, , v16, v16, , s, sy, , s, tiny, z, zy, , z, zy)"""
    )
    return [Case(body, inputs, weights) for body in bodies]

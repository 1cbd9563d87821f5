"""Models that onnxruntime's quantizers wrote, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from scipy import special
from tvm.relax import const, op

from tests.support import models
from tests.support.onnx_graphs import by_onnxruntime
from tvm_cutlass_byoc.frontend import from_onnx
from zoo import saved_models
from zoo.programs import program

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((40, 64), "float32")


def saved(path, nodes, weights, kind=TensorProto.FLOAT):
    x, y = (helper.make_tensor_value_info(name, kind, [40, None]) for name in "xy")
    x.type.tensor_type.shape.dim[1].dim_value = 64
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "model", [x], [y], tensors)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


@pytest.fixture
def mlp(tmp_path):
    shapes = {"up": (64, 96), "down": (32, 96), "bias": (32,)}
    weights = {
        name: RANDOM.standard_normal(shape, "float32") / 8 + 0.02 for name, shape in shapes.items()
    }
    nodes = [
        helper.make_node("MatMul", ["x", "up"], ["a"]),
        helper.make_node("Tanh", ["a"], ["b"]),
        helper.make_node("Gemm", ["b", "down", "bias"], ["y"], transB=1),
    ]
    return saved(tmp_path / "mlp.onnx", nodes, weights)


def assert_runs_in_8_bits(serve, path, count=2):
    module = from_onnx(path)
    products = [each for each in models.workloads_in(*module) if each.flops]
    assert [np.dtype(each.a.dtype).itemsize for each in products] == [1] * count
    # A value that lies on a boundary may round either way.
    assert models.relative_error(serve(*module)(x=X)[0], by_onnxruntime(path, {"x": X})[0]) < 1e-3


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = [{"x": X}]

    def get_next(self):
        return self.batches.pop() if self.batches else None


@pytest.mark.parametrize(
    ("activations", "weights", "per_channel"),
    [
        (QuantType.QInt8, QuantType.QInt8, True),
        (QuantType.QUInt8, QuantType.QInt8, False),
        (QuantType.QUInt8, QuantType.QUInt8, True),
    ],
)
def test_qdq(serve, mlp, activations, weights, per_channel):
    types = {"activation_type": activations, "weight_type": weights}
    quantization.quantize_static(
        mlp, mlp, Reader(), QuantFormat.QDQ, per_channel=per_channel, **types
    )
    assert_runs_in_8_bits(serve, mlp)


@pytest.mark.parametrize("quantizes_results", [False, True])
def test_a_qdq_bert_in_fp16_is_fused_as_a_plain_one(serve, tmp_path, quantizes_results):
    path, inputs = tmp_path / "bert.onnx", saved_models.token_inputs("BertModel", 4, 40)
    saved_models.export(saved_models.tiny_encoder("BertModel"), inputs, path, "torchscript")
    unquantized = by_onnxruntime(path, inputs)[0]
    saved_models.quantize_dense_layers(path, inputs, quantizes_results)
    module = from_onnx(path, dict.fromkeys(inputs, (4, 40)), "float16")
    workloads = models.workloads_in(*module)
    layers = [each for each in workloads if getattr(each, "accumulator", "") == "int32"]
    assert [each.n.coefficient for each in layers] == [192, 64, 128, 64] * 2
    assert layers[:4] == layers[4:]  # No scale is compiled in.
    assert {view.dtype for each in workloads for view in each.outputs} == {"float16", "int8"}
    attentions = [each for each in workloads if each.label.startswith("attention")]
    assert [each.outputs[0].dtype for each in attentions] == ["int8"] * 2
    # One value that rounds the other way moves all that follow it, so only the losses compare.
    outputs = serve(*module)(**inputs)[0], by_onnxruntime(path, inputs)[0]
    ours, theirs = (models.relative_error(each, unquantized) for each in outputs)
    assert ours == pytest.approx(theirs, rel=0.1)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("width", [64, 37])
def test_an_epilogue_rounds_to_the_nearest_byte_and_saturates(offload, dtype, width):
    limits = np.iinfo(dtype)

    def body(a, b):
        sums = op.astype(op.linear(a, b, out_dtype="int32"), "float32") * const(0.5, "float32")
        return op.astype(op.clip(op.round(sums), limits.min, limits.max), dtype)

    a, b = (RANDOM.integers(-12, 13, (rows, 32), "int8") for rows in (40, width))
    found = offload(program(body, a.shape, b.shape, dtype="int8"))(a, b)
    expected = np.clip(np.rint(a.astype(int) @ b.T / 2), limits.min, limits.max)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("dtype", "zero"), [("int8", None), ("uint8", 120.0)])
@pytest.mark.parametrize("head", [64, 20])
def test_attention_stores_bytes(serve, dtype, zero, head):
    limits = np.iinfo(dtype)

    def body(q, k, v, scale, shift):
        scaled = op.astype(op.nn.attention(q, k, v), "float32") * scale
        whole = op.round(scaled + shift if zero else scaled)
        return op.astype(op.clip(whole, limits.min, limits.max), dtype)

    q, k, v = RANDOM.standard_normal((3, 2, 70, 3, head)).astype("float16")
    mod = program(body, *[q.shape] * 3, ("float32",), ("float32",), num_input=3)
    params = {"x3": np.array(300, "float32"), "x4": np.array(zero or 0, "float32")}
    assert [each.outputs[0].dtype for each in models.workloads_in(mod, params)] == [dtype]
    weights = special.softmax(np.einsum("bqhd,bkhd->bhqk", q, k, dtype=float) / head**0.5, -1)
    exact = np.einsum("bhqk,bkhd->bqhd", weights, v) * 300 + (zero or 0)
    assert exact.min() < limits.min < limits.max < exact.max()
    found = serve(mod, params)(x0=q, x1=k, x2=v)[0]
    np.testing.assert_allclose(found, exact.clip(limits.min, limits.max), rtol=0, atol=0.8)


@pytest.mark.parametrize("weights", [QuantType.QInt8, QuantType.QUInt8])
def test_dynamic_quantization(serve, mlp, weights):
    quantization.quantize_dynamic(
        mlp, mlp, per_channel=True, reduce_range=True, weight_type=weights
    )
    assert_runs_in_8_bits(serve, mlp)


def test_qdq_in_fp8(serve, tmp_path):
    weights = {
        "scale": np.array(1 / 200, "float32"),  # The largest inputs saturate.
        "zero": np.zeros((), "float8_e4m3fn"),
        "w8": (50 * RANDOM.standard_normal((64, 32))).astype("float8_e4m3fn"),
        "columns": RANDOM.random(32, "float32"),
    }
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["x8"]),
        helper.make_node("DequantizeLinear", ["x8", "scale", "zero"], ["a"]),
        helper.make_node("DequantizeLinear", ["w8", "columns"], ["w"], axis=1),
        helper.make_node("MatMul", ["a", "w"], ["y"]),
    ]
    assert_runs_in_8_bits(serve, saved(tmp_path / "model.onnx", nodes, weights), 1)


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (8, False), (4, True)])
def test_matmul_n_bits(serve, tmp_path, bits, has_zeros):
    weights = {
        "packed": RANDOM.integers(0, 256, (48, 2, 4 * bits), "uint8"),
        "scales": RANDOM.random(96, "float32") / 2**bits,
        **({"zeros": RANDOM.integers(0, 256, 48, "uint8")} if has_zeros else {}),
    }
    attributes = {"K": 64, "N": 48, "block_size": 32, "bits": bits, "domain": "com.microsoft"}
    node = helper.make_node("MatMulNBits", ["x", *weights], ["y"], **attributes)
    path = saved(tmp_path / "model.onnx", [node], weights)
    module = from_onnx(path, dtype="float16")
    # Less a zero point of its own, a value of 4 bits needs 5.
    assert [each.bits for each in models.workloads_in(*module)] == [8 if has_zeros else bits]
    found = serve(*module)(x=X.astype("float16"))[0]
    assert models.relative_error(found, by_onnxruntime(path, {"x": X})[0]) < 2e-3

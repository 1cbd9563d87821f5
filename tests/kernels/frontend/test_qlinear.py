"""The ops that onnxruntime's quantizers write in their QOperator format, against onnxruntime."""

import functools

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tests.support import models
from tests.support.onnx_graphs import Case, by_onnxruntime, quantized_cases, save_together
from tvm_cutlass_byoc.frontend import from_onnx

RANDOM = np.random.default_rng(0)


def test_each_op(serve, tmp_path):
    cases = quantized_cases()
    inputs = save_together(cases, path := tmp_path / "model.onnx")
    found = serve(*from_onnx(path))(**inputs)
    for case, ours, theirs in zip(cases, found, by_onnxruntime(path, inputs), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), case.body
        if theirs.itemsize == 1:  # A value that lies on a boundary may round either way.
            steps = np.abs(ours.astype(int) - theirs)
            assert steps.max() <= 1 and steps.mean() < 0.02, case.body
        else:
            assert models.relative_error(ours, theirs) <= 1e-5 * (theirs.dtype != "int32"), (
                case.body
            )


def network():
    shapes = {"w": (16, 3, 3, 3), "b": (16,), "d": (16, 1, 3, 3), "m": (10, 32), "c": (10,)}
    body = """
        a = Conv<pads = [1, 1, 1, 1]>(x, w, b) r = Relu(a) p = MaxPool<kernel_shape = [2, 2]>(r)
        e = Conv<group = 16, pads = [1, 1, 1, 1]>(p, d) s = Add(e, p) j = Concat<axis = 1>(s, p)
        g = GlobalAveragePool(j) f = Flatten(g) y = Gemm<transB = 1>(f, m, c)"""
    weights = {name: RANDOM.standard_normal(shape, "float32") / 4 for name, shape in shapes.items()}
    return Case(body, {"x": RANDOM.standard_normal((4, 3, 9, 8), "float32")}, weights)


@pytest.mark.parametrize("form", [QuantFormat.QOperator, QuantFormat.QDQ])
def test_a_quantized_network_in_float16(serve, form, tmp_path):
    inputs = save_together([network()], path := tmp_path / "model.onnx")
    proto = onnx.load(path)
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(proto, path)

    class Reader(quantization.CalibrationDataReader):
        get_next = functools.partial(next, iter([inputs]), None)

    # With weights of 8 bits, onnxruntime's sums saturate on some CPUs.
    options = {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    quantization.quantize_static(path, path, Reader(), form, **options)
    (found,) = serve(*from_onnx(path, dtype="float16"))(**inputs)
    assert models.relative_error(found, by_onnxruntime(path, inputs)[0]) < 1e-2

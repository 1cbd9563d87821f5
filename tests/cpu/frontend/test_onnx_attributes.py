"""Each attribute of an ONNX node is implemented, or changes nothing, or is refused by name."""

import numpy as np
import pytest

from tests.support.models import serve_on_cpu
from tests.support.onnx_graphs import Case, by_onnxruntime, save_together
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.frontend import from_onnx

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 4, 5, 8), "float32")
TOKENS = RANDOM.standard_normal((2, 3, 32), "float32")
WEIGHTS = {
    "v": RANDOM.random(4, "float32"),
    "row": RANDOM.random(32, "float32"),
    "w": RANDOM.standard_normal((4, 4, 3, 2), "float32"),
    "qkv": RANDOM.standard_normal((32, 96), "float32") / 6,
    "bias": RANDOM.standard_normal(96, "float32"),
    "packed": RANDOM.integers(0, 256, (4, 1, 16), "uint8"),
    "pads": np.ones(8, "int64"),
    "last": np.int64([-1]),
    "one": np.int32([1]),
}
N_BITS = "com.microsoft.MatMulNBits<K = 32, N = 4, block_size = 32{}>(t, packed, v)"


def case(body):
    body = body if " = " in body.split("<")[0] else f"y = {body}"
    return Case(body, {"x": X, "t": TOKENS}, WEIGHTS)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("Relu<slope = 2>(x)", "'slope' of 2"),
        (N_BITS.format(", bits = 4, weight_prepacked = 1"), "'weight_prepacked' of 1"),
        (N_BITS.format(", bits = 3"), "'bits' of 3"),
        ('Conv<auto_pad = "FULL">(x, w)', "'auto_pad' of 'FULL'"),
        ("Conv<kernel_shape = [1, 1]>(x, w)", "'kernel_shape'"),
        ('Conv<activation = "Relu">(x, w)', "'activation' of 'Relu'"),
        ('Pad<mode = "symmetric">(x, pads)', "'mode' of 'symmetric'"),
        ('Gelu<approximate = "sigmoid">(x)', "'approximate' of 'sigmoid'"),
        ("com.microsoft.Attention<num_heads = 2, do_rotary = 1>(t, qkv, bias)", "'do_rotary'"),
        ("com.microsoft.Attention<num_heads = 2>(t, qkv, bias, , , , one)", "key-value cache"),
        ("com.microsoft.MultiHeadAttention<num_heads = 2, window = 1>(t, t, t)", "'window'"),
        ("n, m = com.microsoft.SkipLayerNormalization(t, t, row) y = Clip(n, m)", "result 1"),
        ("y, a, b, c, d = BatchNormalization(x, v, v, v, v)", "training mode"),
        ('Constant<value_string = "a">()', "value_string, which is not supported"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(body, cause, tmp_path):
    save_together([case(body)], path := tmp_path / "model.onnx", opset=13)
    with pytest.raises(CutlassError, match=cause):
        from_onnx(path)


TAKEN = [
    N_BITS.format(""),
    N_BITS.format(", weight_prepacked = 0, accuracy_level = 1"),
    "Attention<softcap = -1.0>(x, x, x)",
    "Attention<softmax_precision = 1, qk_matmul_output_mode = 1>(x, x, x)",
    "com.microsoft.Attention<num_heads = 2, mask_filter_value = -1e9, do_rotary = 0>(t, qkv, bias)",
    "BatchNormalization<momentum = 0.5>(x, v, v, v, v)",
    "RMSNormalization<stash_type = 11>(t, row)",
    "Dropout<seed = 3>(x)",
    "MaxPool<kernel_shape = [2, 2], storage_order = 1>(x)",
    'AveragePool<kernel_shape = [2, 2], auto_pad = "VALID", pads = [1, 1, 1, 1]>(x)',
    "y, unused = Split<num_outputs = 2, axis = 2>(x)",
    *(
        f'ConvTranspose<auto_pad = "{mode}", {more}>(x, w)'
        for mode in ("SAME_UPPER", "SAME_LOWER")
        for more in (
            "strides = [2, 1]",
            "strides = [4, 3]",
            "strides = [2, 2], dilations = [2, 3], output_padding = [1, 0], group = 2",
            "strides = [2, 2], output_shape = [10, 15]",
        )
    ),
    "ConvTranspose<strides = [2, 2], output_shape = [10, 17]>(x, w)",
    "n = Mul(x, x) m = Sub(x, n) k = Cast<to = 6>(m) y = ReduceMean(k, last)",
]


def test_what_is_taken_is_as_in_onnxruntime(tmp_path):
    inputs = save_together(map(case, TAKEN), path := tmp_path / "model.onnx", opset=23)
    found = serve_on_cpu(*from_onnx(path))(**inputs)
    for body, ours, theirs in zip(TAKEN, found, by_onnxruntime(path, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, err_msg=body, strict=True)

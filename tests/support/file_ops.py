"""A small use of each ONNX op and each Relay op, on floats of any type.

`x` is [2, 4, 7]. `u` has its shape and lies between 0 and 1, and `n` holds integers from 0 to 3.
"""

import numpy as np
import onnx

from tests.support.onnx_graphs import Case
from tvm_cutlass_byoc.workloads.elementwise import OPS
from zoo.relay_writer import RelayWriter

SHAPE = (2, 4, 7)


def arrays(dtype):
    random = np.random.default_rng(0)
    shapes = {"x": SHAPE, "t": (2, 4, 8), "image": (2, 4, 3, 6), "cube": (1, 4, 2, 2, 2)}
    shapes |= {"m": (7, 4), "v": (4,), "row": (8,), "filters": (4, 4, 1, 2), "qkv": (8, 24)}
    floats = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    floats |= {"u": random.uniform(0.1, 0.9, SHAPE), "gain": random.uniform(0.5, 1, 4)}
    floats |= {"angles": random.uniform(-1, 1, (4, 3))}
    integers = {"n": random.integers(0, 4, SHAPE), "ids": random.integers(0, 4, (2, 3))}
    return {name: x.astype(dtype) for name, x in floats.items()} | integers | {"b": floats["x"] > 0}


_ONNX_CALLS = {
    "x": """Relu Gelu Softplus LeakyRelu Elu Celu Selu Softsign Mish HardSigmoid HardSwish Swish
        Neg Abs Exp Erf Sigmoid Sign IsNaN IsInf Sin Cos Sinh Cosh Tanh Atan Asinh Floor Ceil Round
        Softmax LogSoftmax Identity Dropout Shape Size Flatten Transpose Trilu ArgMax ArgMin
        GlobalMaxPool GlobalAveragePool ms.Gelu ms.FastGelu ms.QuickGelu""",
    "u": "Sqrt Log Tan Asin Acos Atanh Reciprocal",
    "x, u": """Add Sub Mul Div Max Min Sum Mean PRelu Mod<fmod=1> Concat<axis=1> CastLike Equal Less
        LessOrEqual Greater GreaterOrEqual Einsum<equation="bij,bkj->bik">
        ms.FusedMatMul<transB=1>""",
    "x, last": """ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2
        ReduceSumSquare Unsqueeze Reshape""",
    "b, b": "And Or Xor",
    "n, n": "BitwiseAnd BitwiseOr BitwiseXor",
    "t, row": "LayerNormalization RMSNormalization SimplifiedLayerNormalization ms.BiasGelu",
    "t, t, row": "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization",
    "x, gain, v": "InstanceNormalization GroupNormalization<num_groups=2>",
    "image, filters, v": "Conv ConvTranspose<strides=[2,1]>",
    "image": "MaxPool<kernel_shape=[2,2]> AveragePool<kernel_shape=[2,2],pads=[1,1,1,1]>",
    "x, scale, zero": "QuantizeLinear ms.QuantizeLinear",
    "bytes, scale, zero": "DequantizeLinear ms.DequantizeLinear",
    "u, x": "Pow",
    "b": "Not",
    "n": "BitwiseNot",
    "x, m": "MatMul",
    "m, m": "Gemm<transB=1,alpha=0.5>",
    "image, image, image": "Attention Attention<softcap=2.0>",
    "t, t, t": "ms.MultiHeadAttention<num_heads=1>",
    "t, qkv": "ms.Attention<num_heads=1>",
    "image, angles, angles, ids": "RotaryEmbedding",
    "image, ids, angles, angles": "ms.RotaryEmbedding",
    "ids, , m, m, , v, v": "ms.EmbedLayerNormalization",
    "t, packed, gain": "ms.MatMulNBits<K=8,N=4,block_size=16>",
    "x, v, v, v, gain": "BatchNormalization",
    "x, , factors": 'Resize Resize<mode="linear">',
    "b, x, u": "Where",
    "x, scale": "Clip",
    "x, one": "CumSum",
    "v, first": "Tile",
    "v, sizes": 'Pad Pad<mode="reflect">',
    "x, first, last": "Slice",
    "m, n": "Gather",
    "x, n": "GatherElements<axis=1>",
    "x, n, u": 'ScatterElements<axis=1,reduction="max">',
    "n, one, pair": "OneHot",
}


def onnx_cases(dtype):
    weights = {
        "last": np.int64([-1]), "first": np.int64([1]), "one": np.int64(1),
        "sizes": np.int64([2, 1]),
        "scale": np.asarray(0.05, dtype), "pair": np.asarray([0.5, 2], dtype), "zero": np.uint8(99),
        "factors": np.float32([1, 1, 2]), "packed": np.arange(32, dtype="uint8").reshape(4, 1, 8),
    }  # fmt: skip
    inputs = arrays(dtype) | {"bytes": np.arange(56, dtype="uint8").reshape(SHAPE)}
    inputs["ids2"] = inputs["ids"][:, :2] % 2
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    bodies = [
        f"y = {op.replace('ms.', 'com.microsoft.')}({operands})"
        for operands, ops in _ONNX_CALLS.items()
        for op in ops.split()
    ]
    bodies += [
        "y = Expand(v, sizes)",
        "y = GatherND(image, ids2)",
        "y, z = Split<num_outputs = 2>(x)",
        "e = Exp(u) y = Acosh(e)",
        "k = Unsqueeze(x, last) y = Squeeze(k, last)",
        """q = QuantizeLinear(image, scale, zero) d = DequantizeLinear(q, scale, zero)
        y = Conv(d, filters)""",
        "y, s, z = DynamicQuantizeLinear(x)",
        "p = SplitToSequence(x) y = SequenceAt(p, one)",
        "p = SequenceConstruct(x, u) y = SequenceAt(p, one)",
        "k = ConstantOfShape(sizes) y = CastLike(k, x)",
        "end = Add(scale, scale) y = Range(scale, end, scale)",
        *(
            f"k = Cast<to = {to}>(u) y = Cast<to = {code}>(k)"
            for to in (2, 3, 5, 6, 7, 9, 10, 11, 16)
        ),
    ]
    return [Case(body, inputs, weights) for body in bodies]


def relay_model(dtype, folder):
    """The paths of a module that calls every op, and its inputs."""
    op, inputs = RelayWriter(), arrays(dtype)
    given = {name: op.input(name, x.shape, x.dtype.name) for name, x in inputs.items()}
    x, u, n, b, m, v, gain = map(given.get, ("x", "u", "n", "b", "m", "v", "gain"))
    one, sizes, axis = op("cast", 1.0, dtype=dtype), np.array(SHAPE), {"axis": 1}
    reduction = {"axis": [1], "keepdims": 0, "exclude": 0}
    affine = axis | {"scale": 1, "center": 1, "epsilon": 0.1}

    def each(names, *operands, **attrs):
        return [op(name, *operands, **attrs) for name in names.split()]

    def elementwise(name):
        operand = n if "shift" in name or "bitwise" in name else b if "logical" in name else u
        count = getattr(OPS[name].numpy, "nin", 2 if name == "divide" else 1)
        return op(name, *[op("exp", u) if name == "acosh" else operand, operand][:count])

    def images(rank, image):
        ones, layout = [1] * rank, "NC" + "DHW"[-rank:]
        window = {"strides": ones, "dilation": ones, "padding": ones}
        pool = {"layout": layout, "pool_size": [2] * rank, "ceil_mode": 0, **window}
        filters = op("reshape", op("tile", v, reps=[4]), newshape=[4, 4, *ones])
        layouts = {"data_layout": layout, "kernel_layout": f"OI{layout[2:]}"}
        resizing = {"method": "linear", "coordinate_transformation_mode": "half_pixel"}
        return [
            op(f"nn.conv{rank}d", image, filters, groups=1, **layouts, **window),
            op(
                f"nn.conv{rank}d_transpose",
                *(image, filters),
                **layouts | window | {"groups": 1, "strides": [2] * rank, "output_padding": ones},
            ),
            op(f"nn.max_pool{rank}d", image, **pool),
            op(f"nn.avg_pool{rank}d", image, count_include_pad=0, **pool),
            op(f"nn.adaptive_avg_pool{rank}d", image, layout=layout, output_size=[2]),
            op(f"image.resize{rank}d", image, layout=layout, size=[3] * rank, **resizing),
        ]

    bound = op.variable("bound")
    results = [
        *(elementwise(name) for name in OPS if name not in ("clip", "where") and "." not in name),
        *images(1, x),
        *images(2, given["image"]),
        *images(3, given["cube"]),
        *each("copy annotation.stop_fusion annotation.cast_hint on_device device_copy", x),
        *each("fast_exp fast_erf fast_tanh log2 log10 nn.relu nn.batch_flatten", u),
        *each("zeros_like ones_like transpose squeeze", x),
        *each("trunc_divide trunc_mod cast_like reshape_like broadcast_to_like slice_like", x, u),
        *each("nn.softmax nn.fast_softmax nn.log_softmax reverse cumsum", x, **axis),
        *each("sum mean max min prod argmax argmin", x, **reduction),
        *each("all any", b, **reduction),
        *each("nn.bias_add nn.prelu", x, v, **axis),
        *each("nn.layer_norm nn.instance_norm", x, gain, v, **affine),
        *each("nn.global_avg_pool2d nn.global_max_pool2d", given["image"], layout="NCHW"),
        *each("shape_of ndarray_size cast", x, dtype="int32"),
        *each("concatenate stack", [x, u], **axis),
        *each("reshape contrib_reverse_reshape", x, newshape=[-1]),
        *each("dyn.reshape dyn.broadcast_to", x, sizes),
        *each("zeros ones", shape=SHAPE, dtype=dtype),
        *each("dyn.zeros dyn.ones", sizes, dtype=dtype),
        *each("scatter scatter_elements", v, np.array([2, 0, 1, 3]), gain, axis=0),
        op("nn.batch_matmul", x, u),
        op.object("relay.Let", var=bound, value=x, body=bound),
        op.item(op("nn.dropout", x), 0),
        op.item(op("nn.batch_norm", x, v, v, v, gain, **affine), 0),
        op.item(op("split", x, indices_or_sections=2, **axis), 1),
        op("nn.group_norm", x, gain, v, num_groups=2, **affine),
        op("nn.dense", m, m),
        op("nn.matmul", x, m),
        op("einsum", [x, u], equation="bij,bkj->bik"),
        op("nn.leaky_relu", x, alpha=0.25),
        op("clip", x, a_min=-0.5, a_max=0.5),
        op("where", b, x, u),
        op("variance", x, op("mean", x, **reduction | {"keepdims": 1}), **reduction),
        op("arange", 0, 4, 1, dtype=dtype),
        op("full", one, shape=SHAPE),
        op("dyn.full", one, sizes),
        op("full_like", x, one),
        op("expand_dims", x, num_newaxis=1, **axis),
        op("dyn.squeeze", op("dyn.expand_dims", x, 0, num_newaxis=1), np.array([0])),
        op("broadcast_to", v, shape=[2, 4]),
        op("dyn.tile", v, np.array([2])),
        op("repeat", x, repeats=2, **axis),
        op("nn.pad", v, one, pad_width=[[1, 2]]),
        op("strided_slice", x, begin=[1], end=[2], strides=[1]),
        op("dyn.strided_slice", x, *np.array([[1], [2], [1]])),
        op("take", m, n, axis=0),
        op("gather", x, n, **axis),
        op("gather_nd", m, given["ids"]),
        op("adv_index", [m, n]),
        op("one_hot", n, one, op("negative", one), depth=4, dtype=dtype, **axis),
        op("dyn.one_hot", n, one, op("negative", one), 4, dtype=dtype, **axis),
        op("trilu", x, 1, upper=1),
    ]
    return op.save(results, folder)[0], inputs

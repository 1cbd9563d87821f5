"""Each Relay op against NumPy, with the meaning that TVM 0.16 gave its attributes."""

import numpy as np
import pytest
import scipy.special

from tests.support.models import serve_on_cpu
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.frontend import from_relay
from zoo.relay_writer import RelayWriter
from zoo.saved_models import run

X = np.random.default_rng(0).standard_normal((2, 3, 4)).astype("float32")
W = np.random.default_rng(1).standard_normal((5, 4)).astype("float32")
END = 2**63 - 1
PICKS = np.array([[[2, 0, 1, 1]], [[0, 0, 2, 1]]])


def reduction(axis, keepdims=0, exclude=0, **more):
    return {"axis": axis, "keepdims": keepdims, "exclude": exclude, **more}


def sliding(key, **more):
    return {key: "NWC", "strides": [1], "padding": [0, 0], "dilation": [1], **more}


def normalised(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 0.1)


# Op, the operands after X, attributes, and the right value.
CALLS = {
    "layers": [
        ("nn.dense", [W], {"out_dtype": ""}, X @ W.T),
        ("nn.matmul", [W.T], {}, X @ W.T),
        ("nn.matmul", [W], {"transpose_b": 1}, X @ W.T),
        ("nn.batch_matmul", [W[None]], {}, X @ W.T),
        ("nn.batch_matmul", [X], {"transpose_a": 1, "transpose_b": 0}, X.mT @ X),
        ("nn.bias_add", [W[:3, 0]], {"axis": 1}, X + W[:3, :1]),
        ("nn.softmax", [], {"axis": 1}, scipy.special.softmax(X, 1)),
        ("nn.log_softmax", [], {"axis": -1}, scipy.special.log_softmax(X, -1)),
        ("nn.leaky_relu", [], {"alpha": 0.25}, np.where(X < 0, X / 4, X)),
        ("nn.prelu", [W[:3, 0]], {"axis": 1}, np.where(X < 0, X * W[:3, :1], X)),
        (
            "nn.layer_norm",
            [W[:3, 0], W[:3, 1]],
            {"axis": 1, "epsilon": 0.1, "scale": 1, "center": 0},
            normalised(X, 1) * W[:3, :1],
        ),
    ],
    "images": [
        (
            "nn.conv1d",
            [W[None, :4]],
            sliding("data_layout", kernel_layout="WIO", groups=1, strides=[2]),
            X[:, ::2] @ W[:4],
        ),
        (
            "nn.conv1d_transpose",
            [np.stack([W[:4], W[1:]])],
            sliding("data_layout", kernel_layout="WIO", groups=1, strides=[2], output_padding=[0]),
            np.stack([X @ W[:4], X @ W[1:]], 2).reshape(2, 6, 4),
        ),
        (
            "nn.max_pool1d",
            [],
            sliding("layout", pool_size=[3], ceil_mode=0),
            X.max(1, keepdims=True),
        ),
        (
            "nn.avg_pool1d",
            [],
            sliding("layout", pool_size=[2], ceil_mode=0, count_include_pad=0),
            (X[:, 1:] + X[:, :-1]) / 2,
        ),
        (
            "nn.adaptive_avg_pool1d",
            [],
            {"layout": "NCW", "output_size": [1]},
            X.mean(2, keepdims=True),
        ),
        (
            "image.resize1d",
            [],
            {
                "layout": "NWC",
                "size": [6],
                "method": "nearest_neighbor",
                "coordinate_transformation_mode": "asymmetric",
            },
            X.repeat(2, 1),
        ),
        (
            "nn.instance_norm",
            [W[0], W[1]],
            {"axis": -1, "epsilon": 0.1, "scale": 1, "center": 1},
            normalised(X, 1) * W[0] + W[1],
        ),
        (
            "nn.pad",
            [0],
            {"pad_mode": "reflect", "pad_width": [[0, 0], [2, 1], [0, 3]]},
            np.pad(X, [[0, 0], [2, 1], [0, 3]], "reflect"),
        ),
    ],
    "elementwise": [
        ("clip", [], {"a_min": -0.5, "a_max": 1e300}, X.clip(-0.5)),
        ("maximum", [W[0]], {}, np.maximum(X, W[0])),
        ("less_equal", [W[0]], {}, np.less_equal(X, W[0])),
        ("cast", [], {"dtype": "int32"}, X.astype("int32")),
        ("sigmoid", [], {}, scipy.special.expit(X)),
        ("atan", [], {}, np.arctan(X)),
        ("full_like", [7], {}, np.full_like(X, 7)),
    ],
    "reductions": [
        ("sum", [], reduction(None), X.sum()),
        ("sum", [], reduction([], exclude=1), X.sum()),
        ("mean", [], reduction([-1], keepdims=1), X.mean(-1, keepdims=True)),
        ("max", [], reduction([1], exclude=1), X.max((0, 2))),
        ("argmax", [], reduction([1], keepdims=1), X.argmax(1, keepdims=True).astype("int32")),
        ("argmin", [], reduction(None), np.int32(X.argmin())),
        ("variance", [X.mean(2, keepdims=True)], reduction([2], unbiased=1), X.var(2, ddof=1)),
        ("cumsum", [], {"axis": 1, "exclusive": 1, "dtype": ""}, X.cumsum(1) - X),
        ("cumsum", [], {"axis": None, "exclusive": 0, "dtype": ""}, X.cumsum()),
    ],
    "layout": [
        ("reshape", [], {"newshape": [4, 0, 2]}, X.reshape(4, 3, 2)),
        ("reshape", [], {"newshape": [-1, 0]}, X.reshape(8, 3)),
        ("reshape", [], {"newshape": [2, -2, 1]}, X.reshape(2, 3, 4, 1)),
        ("reshape", [], {"newshape": [0, -3]}, X.reshape(2, 12)),
        ("reshape", [], {"newshape": [-3, -4, -1, 2]}, X.reshape(6, 2, 2)),
        ("reshape", [], {"newshape": [-4, 1, -1, -2]}, X.reshape(1, 2, 3, 4)),
        ("contrib_reverse_reshape", [], {"newshape": [-1, 0]}, X.reshape(6, 4)),
        ("reshape_like", [W[:2, :2]], {"lhs_begin": 2}, X.reshape(2, 3, 2, 2)),
        ("nn.batch_flatten", [], {}, X.reshape(2, 12)),
        ("expand_dims", [], {"axis": -1, "num_newaxis": 2}, X[..., None, None]),
        ("transpose", [], {"axes": None}, X.T),
        ("tile", [], {"reps": [2, 1]}, np.tile(X, (2, 1))),
        ("repeat", [], {"repeats": 2, "axis": 1}, X.repeat(2, 1)),
        ("reverse", [], {"axis": -1}, X[..., ::-1]),
        (
            "nn.pad",
            [0.0],
            {"pad_width": [[0, 0], [1, 0], [-1, 2]], "pad_mode": "constant"},
            np.pad(X[..., 1:], [[0, 0], [1, 0], [0, 2]]),
        ),
    ],
    "indexing": [
        ("strided_slice", [], {"begin": [1], "end": [END], "strides": [1]}, X[1:]),
        (
            "strided_slice",
            [],
            {"begin": [-3], "end": [9], "strides": [2], "axes": [2]},
            X[..., 1::2],
        ),
        ("strided_slice", [], {"begin": [0, 2], "end": [2, -9], "strides": [1, -1]}, X[:, ::-1]),
        ("strided_slice", [], {"begin": [0, 1], "end": [-1, 1], "slice_mode": "size"}, X[:, 1:2]),
        ("slice_like", [np.ones((9, 2, 1))], {"axes": [1]}, X[:, :2]),
        ("take", [np.array([-1, 9, 1])], {"axis": 1, "mode": "clip"}, X[:, [0, 2, 1]]),
        ("take", [np.array([-1, 3])], {"axis": 1, "mode": "wrap"}, X[:, [2, 0]]),
        ("take", [np.array([[1, 2]] * 2)], {"axis": 2, "mode": "clip"}, X[..., [[1, 2]] * 2]),
        ("take", [13], {"axis": None, "mode": "clip"}, X.flat[13]),
        ("gather", [PICKS], {"axis": 1}, np.take_along_axis(X, PICKS, 1)),
        ("gather_nd", [np.array([[1, 0], [2, 1]])], {"batch_dims": 0}, X[[1, 0], [2, 1]]),
        ("trilu", [1], {"upper": 1}, np.triu(X, 1)),
    ],
}


def check(op, results, expected, folder, **inputs):
    mod, params = from_relay(*op.save(list(results), folder))
    wrong = [
        index
        for index, (a, e) in enumerate(zip(run(mod, inputs | params), expected, strict=True))
        if (a.shape, a.dtype) != (e.shape, e.dtype) or not np.allclose(a, e, atol=1e-5)
    ]
    assert not wrong


@pytest.mark.parametrize("group", CALLS)
def test_calls(group, tmp_path):
    op = RelayWriter()
    x = op.input("x", X.shape)
    results = [op(name, x, *operands, **attrs) for name, operands, attrs, _ in CALLS[group]]
    check(op, results, [row[-1] for row in CALLS[group]], tmp_path, x=X)


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "cause"),
    [
        ("nn.relu", [], {"slope": 2}, "'slope'"),
        ("nn.dense", [W], {"weight_layout": "NC8n"}, "'weight_layout'"),
        ("reshape", [], {"newshape": [-1, 0], "reverse": 1}, "'reverse'"),
        ("take", [1], {"axis": 0, "mode": "nan"}, "'mode' of 'nan'"),
        ("nn.pad", [0.0], {"pad_mode": "symmetric", "pad_width": [[1, 1]] * 3}, "'pad_mode'"),
    ],
)
def test_an_attribute_that_is_not_implemented_is_refused(name, operands, attrs, cause, tmp_path):
    op = RelayWriter()
    y = op(name, op.input("x", X.shape), *operands, **attrs)
    with pytest.raises(CutlassError, match=f"{name} op: its {cause}"):
        from_relay(*op.save([y], tmp_path))


def test_the_attributes_that_tvm_writes_and_that_change_nothing(tmp_path):
    op = RelayWriter()
    x, line = op.input("x", X.shape), sliding("data_layout", kernel_layout="WIO", groups=1)
    unset = dict.fromkeys(("begin", "end", "strides", "axes"))
    rows = [
        (op("nn.dense", x, W, units=5, out_dtype=""), X @ W.T),
        (op("nn.conv1d", x, W[None, :4], **line, channels=4, kernel_size=[1]), X @ W[:4]),
        (op("reshape", x, newshape=[-1], reverse=0, allowzero=0), X.ravel()),
        (op("dyn.reshape", x, np.array([-1]), newshape=None, allowzero=0), X.ravel()),
        (op("dyn.tile", x, np.array([2]), reps=None), np.tile(X, 2)),
        (op("dyn.broadcast_to", x, np.array(X.shape), shape=None, dtype=""), X),
        (op("dyn.strided_slice", x, *np.array([[1], [2], [1]]), **unset, slice_mode="end"), X[1:]),
        (op("on_device", x, virtual_device=None, constrain_result=0, constrain_body=1), X),
        (op.item(op("nn.dropout", x, rate=0.5), 0), X),
    ]
    check(op, *zip(*rows, strict=True), tmp_path, x=X)


def test_ops_on_tuples(tmp_path):
    op = RelayWriter()
    x = op.input("x", X.shape)
    rows = [
        (op.item(op("split", x, indices_or_sections=2, axis=-1), 1), X[..., 2:]),
        (op.item(op("split", x, indices_or_sections=[1, 2], axis=2), 2), X[..., 2:]),
        (op("concatenate", [x, op("negative", x)], axis=1), np.concatenate([X, -X], 1)),
        (op("stack", [x, op("negative", x)], axis=-1), np.stack([X, -X], -1)),
        (op("einsum", [x, W], equation="bik,jk->jbi"), np.einsum("bik,jk->jbi", X, W)),
        (op("adv_index", [x, np.array([[1], [0]]), np.array([-1, 0])]), X[[[1], [0]], [-1, 0]]),
    ]
    check(op, *zip(*rows, strict=True), tmp_path, x=X)


def test_rounding_and_integer_division(tmp_path):
    op = RelayWriter()
    x, n = op.input("x", [4]), op.input("n", [2], "int64")
    rows = [
        (op("round", x), np.float32([-3, 1, 0, 3])),
        (op("divide", n, 2), np.array([-3, 3])),
        (op("floor_divide", n, 2), np.array([-4, 3])),
        (op("mod", n, 2), np.array([-1, 1])),
        (op("floor_mod", n, 2), np.array([1, 1])),
    ]
    inputs = {"x": np.float32([-2.5, 0.5, 0.49999997, 2.5]), "n": np.array([-7, 7])}
    check(op, *zip(*rows, strict=True), tmp_path, **inputs)


def test_out_dtype_widens_the_sum(tmp_path):
    op = RelayWriter()
    x = np.full((1, 8), 200, "float16")
    y = op("nn.dense", op.input("x", x.shape, "float16"), x, out_dtype="float32")
    check(op, [y], [np.float32([[320_000]])], tmp_path, x=x)


def test_dynamic_sizes_as_shapes_and_as_numbers(tmp_path):
    op = RelayWriter()
    x = op.input("x", [None, None, 4])
    shape = op("shape_of", x, dtype="int32")
    rows = op("take", shape, 1, axis=0, mode="wrap")
    table = [
        (op("reshape", x, newshape=[-3, -4, 2, -1]), X.reshape(6, 2, 2)),
        (op("divide", x, op("cast", rows, dtype="float32")), X / 3),
        (op("arange", np.int32(1), rows, np.int32(1), dtype="int64"), np.arange(1, 3)),
        (op("dyn.ones", shape, dtype="int32"), np.ones(X.shape, "int32")),
        (op("take", x, -1, axis=1, mode="wrap"), X[:, -1]),
        (op("strided_slice", x, begin=[0, 1], end=[END, END], strides=[1]), X[:, 1:]),
        (shape, np.int32(X.shape)),
    ]
    check(op, *zip(*table, strict=True), tmp_path, x=X)


def test_let_if_and_calls_are_inlined(tmp_path):
    op = RelayWriter()
    x, bound, argument = op.input("x", X.shape), op.variable("bound"), op.variable("argument")
    square = op.function([argument], op("multiply", argument, argument))
    shared = op("add", bound, 1.0)
    choice = op.object(
        "relay.If",
        cond=op("equal", op("ndarray_size", x, dtype="int64"), 0),
        true_branch=shared,
        false_branch=op(op.global_name("square"), op(square, bound)),
    )
    body = op.object(
        "relay.Let", var=bound, value=op("negative", x), body=op("add", choice, shared)
    )
    mod, params = from_relay(*op.save(body, tmp_path, square=square))
    np.testing.assert_allclose(run(mod, {"x": X} | params)[0], X**4 - X + 1, rtol=1e-5)


def test_a_variance_does_not_overflow_inside_in_float16(tmp_path):
    op, x = RelayWriter(), np.float16([[300, -300, 0, 0, 0, 0]])
    spread = op("variance", op.input("x", x.shape, "float16"), np.float16([[0]]), **reduction([1]))
    assert serve_on_cpu(*from_relay(*op.save([spread], tmp_path)))(x=x)[0] == 3e4

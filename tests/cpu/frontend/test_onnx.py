"""Exported ONNX models against onnxruntime, and their files as users keep them."""

import numpy as np
import onnx
import onnx.parser
import pytest

from tests.support.models import count_ops, run_llvm, serve_on_cpu
from tvm_cutlass_byoc.errors import CutlassError
from tvm_cutlass_byoc.frontend import from_onnx
from zoo.saved_models import onnx_case, onnx_export, run, worst_error

X = np.arange(8, dtype="float32").reshape(2, 4)
W = np.arange(16, dtype="float32").reshape(4, 4)


def model(body, inputs="float[n, 4] x", opset=17, **weights):
    text = f'<ir_version: 9, opset_import: ["": {opset}]> g ({inputs}) => (float y) {{ {body} }}'
    proto = onnx.parser.parse_model(text)
    for name, array in weights.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


@pytest.fixture
def path(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    return folder / "modèle 1.onnx"


def save_with_external_data(path, location="poids é.bin"):
    proto = model("t = MatMul(x, a) y = MatMul(t, b)", a=W, b=-W)
    onnx.save(proto, path, save_as_external_data=True, location="poids é.bin", size_threshold=0)
    for tensor in proto.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(proto.SerializeToString())
    return path.with_name("poids é.bin")


@pytest.mark.parametrize(
    ("exporter", "architecture", "attention", "opset"),
    [
        ("torchscript", "BertModel", "sdpa", None),
        ("torchscript", "RobertaForQuestionAnswering", "eager", 14),
        ("dynamo", "BertModel", "sdpa", None),
        ("dynamo", "DistilBertForSequenceClassification", "sdpa", 23),
    ],
)
def test_exports_match_onnxruntime_at_another_size(exporter, architecture, attention, opset):
    case = onnx_case(exporter, architecture, attention, opset)
    assert worst_error(run(case.mod, case.inputs | case.params), case.expected) < 1e-5


def test_names_and_ranges_are_kept():
    main = onnx_case("torchscript", shapes={"input_ids": [(1, 8), (2, 64)]}).mod["main"]
    assert list(main.attrs["output_names"]) == ["last_hidden_state", "pooler_output"]
    assert dict(main.attrs["tir_var_lower_bound"]) == {"batch": 1, "seq": 2}
    assert dict(main.attrs["tir_var_upper_bound"]) == {"batch": 8, "seq": 64}


def test_a_range_past_the_position_table_is_refused():
    with pytest.raises(CutlassError, match="seq may reach 65, but the model allows 64"):
        from_onnx(onnx_export("torchscript"), {"input_ids": [1, (1, 65)]})


def test_with_no_range_a_row_past_the_table_is_nan(path):
    body = "n = Shape<end = 1>(x) rows = Slice(table, zero, n) y = Add(x, rows)"
    onnx.save(model(body, table=W, zero=np.array([0])), path)
    mod, params = from_onnx(path)
    (y,) = run(mod, {"x": np.zeros((5, 4), "float32")} | params)
    np.testing.assert_array_equal(y, [*W, [np.nan] * 4])


def test_a_bias_of_one_element_is_a_weight_and_a_mask_is_not(path):
    arrays = {"bias": X[0, :1], "scale": X[1, :1], "mask": np.triu(np.full_like(W, -np.inf), 1)}
    onnx.save(model("y = Sum(x, bias, scale, mask)", "float[4, 4] x", **arrays), path)
    assert list(from_onnx(path)[1]) == ["bias"]


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"z": [1, 4]}, r"names \['z'\], but the model's inputs are \['x'\]"),
        ({"x": [1]}, "1 dimensions, but it has 2"),
        ({"x": [1, 5]}, "fixes axis 1 of 'x' at 4"),
        ({"x": [(8, 2), 4]}, "pair"),
        ({"x": [2**31, 4]}, "from 1 to 2,147,483,647"),
        ([1, 4], "must map input names"),
    ],
)
def test_bad_shapes_are_named(shapes, cause, path):
    onnx.save(model("y = Relu(x)"), path)
    with pytest.raises(CutlassError, match=cause):
        from_onnx(path, shapes)


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (model("a = NonZero(x) b = my.Op(a) y = Det(b)"), r"ops: Det, NonZero, my.Op\."),
        (model("y = Gemm(x, w, b)"), r"does not hold: b, w\."),
        (model("y = Relu(x)", opset=1), "opset 1"),
        (model("y = Reshape(x, s)", "float[4] x, int64[1] s"), "depends on the data"),
        (model("y = MatMul(x, w)", w=X), "the sizes 4 and 2 should be equal"),
        (model("y = Identity(x)", "string[1] x"), "type STRING"),
        (model("y = Relu(x)", f"float[{'1,' * 16}1] x"), "rank is 17, over the limit of 16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_graph_is_named(proto, cause, path):
    onnx.save(proto, path)
    with pytest.raises(CutlassError, match=cause):
        from_onnx(path)


def test_a_file_cut_anywhere_is_named(path):
    data = model("y = MatMul(x, w)", w=W).SerializeToString()
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(CutlassError, match="truncated"):
            from_onnx(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"PK\x03\x04", "PyTorch checkpoint"),
        (b"<!DOCTYPE html>", "web page"),
        (b'\x10\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
    ],
)
def test_a_foreign_file_is_named(data, cause, path):
    path.write_bytes(data)
    with pytest.raises(CutlassError, match=cause):
        from_onnx(path)


def test_a_wrong_path_is_named(path):
    with pytest.raises(CutlassError, match="does not exist"):
        from_onnx(path)
    with pytest.raises(CutlassError, match="is not a file"):
        from_onnx(path.parent)


def test_a_file_past_the_limit_is_not_read(path):
    with path.open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(CutlassError, match="over the limit"):
        from_onnx(path)


def test_functions_past_the_limit_are_not_inlined(path):
    proto = model("y = local.F30(x)")
    for level in range(31):
        inner = f"local.F{level - 1}" if level else "Relu"
        text = f'<domain: "local"> F{level} (x) => (y) {{ t = {inner}(x) y = {inner}(t) }}'
        proto.functions.append(onnx.parser.parse_function(text))
    onnx.save(proto, path)
    with pytest.raises(CutlassError, match=r"number of ops.*over the limit"):
        from_onnx(path)


def test_weights_past_the_limit_are_refused_from_their_shapes(path, monkeypatch):
    proto = model(f"y = Sum(x, {', '.join(f'w{n}' for n in range(65))})")
    for n in range(65):
        tensor = proto.graph.initializer.add(name=f"w{n}", data_type=1, dims=[2**26, 4])
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value="data")
    path.write_bytes(proto.SerializeToString())
    with path.with_name("data").open("wb") as file:
        file.truncate(2**30)
    monkeypatch.setattr(np, "fromfile", lambda *_, **__: pytest.fail("A weight was read."))
    with pytest.raises(CutlassError, match=r"weights in bytes is 69,793,218,560, over the limit"):
        from_onnx(path)


def test_deep_nesting_is_not_called_damage(path):
    proto = model("y = Relu(x)")
    graph = proto.graph
    for _ in range(33):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    graph.output.extend(proto.graph.output)
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(CutlassError, match="nests its subgraphs"):
        from_onnx(path)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("?", [48, 192]), ("?", [(8, 200)] * 2), ("None", [None] * 2), ("side", [48, 192])],
)
def test_a_placeholder_does_not_tie_two_dimensions(name, sizes, path):
    onnx.save(model("y = Relu(x)", f'float["{name}", "{name}"] x'), path)
    x = np.ones((48, 192), "float32")
    np.testing.assert_array_equal(run(from_onnx(path, {"x": sizes})[0], {"x": x})[0], x)


def test_external_data(path):
    save_with_external_data(path)
    mod, params = from_onnx(path)
    np.testing.assert_array_equal(run(mod, {"x": X} | params)[0], X @ W @ -W)


def test_lost_external_data_is_listed_together(path):
    data = save_with_external_data(path)
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(CutlassError, match="truncated: b in 'poids é"):
        from_onnx(path)
    data.unlink()
    with pytest.raises(CutlassError, match="truncated: a, b in 'poids é"):
        from_onnx(path)


@pytest.mark.parametrize("location", ["../moved.bin", "..\\moved.bin", "{moved}", "link.bin"])
def test_external_data_stays_within_the_folder(location, path, tmp_path):
    moved = tmp_path / "moved.bin"
    save_with_external_data(path, location.format(moved=moved)).rename(moved)
    path.with_name("link.bin").symlink_to(moved)
    with pytest.raises(CutlassError, match="outside its folder"):
        from_onnx(path)


@pytest.mark.parametrize("blobs", ["models--me--mine/blobs", "blobs/{}"])
def test_external_data_in_the_hubs_cache(blobs, path, tmp_path):
    """The two files are links, into one folder or into one each."""
    snapshot = tmp_path / "hub" / "models--me--mine" / "snapshots" / "abc" / "onnx"
    snapshot.mkdir(parents=True)
    for index, file in enumerate([path, save_with_external_data(path)]):
        blob = tmp_path / "hub" / blobs.format(index) / f"hash{index}"
        blob.parent.mkdir(parents=True, exist_ok=True)
        (snapshot / file.name).symlink_to(file.rename(blob))
    np.testing.assert_array_equal(from_onnx(snapshot / path.name)[1]["b"], -W)


def served(path, body, opset=23, dtype=None, **inputs):
    kinds = {"float16": "float16", "float32": "float", "int64": "int64"}
    declared = ", ".join(f"{kinds[x.dtype.name]}{list(x.shape)} {k}" for k, x in inputs.items())
    onnx.save(model(body, declared, opset), path)
    return serve_on_cpu(*from_onnx(path, dtype=dtype))(**inputs)[0]


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()"


BATCH_NORM = """
    one = Constant<value = float[1] {1}>() mean = Constant<value = float[1] {-5000}>()
    variance = Constant<value = float[1] {1e6}>()
    y = BatchNormalization(x, one, one, mean, variance)"""


@pytest.mark.parametrize("is_converted", [False, True], ids=["saved", "converted"])
@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("y = Softplus(x)", [12, 15, 19, -9], [12, 15, 19, 1.234e-4]),
        ("y = Mish(x)", [12, -9], [12, -1.1106e-3]),
        ("y = Elu(x)", [-1e-4], [-1e-4]),
        ("y = Selu(x)", [-1e-4], [-1.758e-4]),
        ("y = Sigmoid(x)", [-11.5], [1.013e-5]),
        ("y = ReduceL2(x)", [10] * 768, [277.2]),
        ("y = Mean(x, x)", [6e4], [6e4]),
        ("y = ReduceMean(x)", [6e4] * 3, [6e4]),
        ("y = Gemm<alpha = 1e-5>(x, x)", [[1000]], [[10]]),
        (BATCH_NORM, [[6e4]], [[66]]),
        ("y = Attention(x, x, x)", [[[[40] * 64] * 4]], [[[[40] * 64] * 4]]),
        ("y = Attention<softcap = 1e5>(x, x, x)", [[[[40] * 64]]], [[[[40] * 64]]]),
    ],
    ids=lambda value: value.split("= ")[-1] if isinstance(value, str) else "",
)
def test_no_op_overflows_inside_in_float16(body, x, expected, is_converted, path):
    x, dtype = np.array(x, "float32" if is_converted else "float16"), "float16" * is_converted
    found = served(path, body, dtype=dtype or None, x=x)
    np.testing.assert_allclose(found, np.float16(expected), rtol=2e-3, strict=True)


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("y = ArgMax(x)", [-np.inf] * 3, [0]),
        ("y = ArgMin(x)", [np.inf] * 3, [0]),
        ("y = ReduceMax(x)", [-np.inf] * 3, [-np.inf]),
        ("y = ReduceMin(x)", [1, np.nan, 2], [np.nan]),
        ("y = Relu(x)", [np.nan, -1], [np.nan, 0]),
        ("n = Neg(x) a = Abs(n) y = Max(x, a)", [np.nan, -1], [np.nan, 1]),
        ("y = Equal(x, x)", [np.nan, 1], [False, True]),
        (
            "a = Constant<value_float = 2.0>() b = Constant<value_float = 1.0>() y = Clip(x, a, b)",
            [0],
            [1],
        ),
        (
            f"{ints('a', -100)} {ints('b', -200)} {ints('c', 0)} {ints('d', -1)} "
            "y = Slice(x, a, b, c, d)",
            [5, 6],
            [5],
        ),
    ],
    ids=lambda value: value.split("= ")[-1] if isinstance(value, str) else "",
)
def test_edges(body, x, expected, path):
    np.testing.assert_array_equal(served(path, body, x=np.float32(x)), expected)


def test_a_partial_sum_may_pass_float16(path):
    assert served(path, "n = Neg(x) y = Sum(x, x, n)", x=np.float16([6e4])) == 6e4


def test_attention_is_one_op_and_does_not_overflow_without_the_rewrites(path):
    onnx.save(model("y = Attention(x, x, x)", "float16[1, 1, 4, 64] x", 23), path)
    mod, x = from_onnx(path)[0], np.full((1, 1, 4, 64), 40, "float16")
    np.testing.assert_array_equal(run_llvm(mod, {"x": x})[0], x)
    assert count_ops(mod)["nn.attention"] == 1


@pytest.mark.parametrize("shape", [(2, 1, 8), (4, 1), (1, 1, 8), (1,)])
def test_a_norms_gain_broadcasts(shape, path):
    random = np.random.default_rng(0)
    inputs = {"x": random.standard_normal((2, 4, 8), "float32")}
    inputs["gain"] = random.standard_normal(shape, "float32")
    found = served(path, "y = LayerNormalization(x, gain, gain)", 17, **inputs)
    centred = inputs["x"] - inputs["x"].mean(-1, keepdims=True)
    normal = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(found, (normal + 1) * inputs["gain"], atol=1e-5)

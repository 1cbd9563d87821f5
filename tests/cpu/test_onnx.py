"""Exported ONNX models against onnxruntime, and their files as users keep them."""

import numpy as np
import onnx
import onnx.parser
import pytest

from tests.support.saved_models import onnx_case, onnx_export, relative_error, run
from tvm_cutlass_byoc.errors import CutlassError
from tvm_cutlass_byoc.frontend import from_onnx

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
    assert relative_error(run(case.mod, case.inputs | case.params), case.expected) < 1e-5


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

"""Whole Relay modules, and their files as users keep them."""

import gzip
import json
import re
import sys

import numpy as np
import pytest
import tvm

from tvm_cutlass_byoc.errors import CutlassError
from tvm_cutlass_byoc.frontend import from_relay
from tvm_cutlass_byoc.frontend.relay.arrays import read_params
from zoo import relay_bert
from zoo.relay_writer import RelayWriter
from zoo.saved_models import (
    RELAY,
    bert_state,
    relative_error,
    relay_case,
    run,
    tiny_encoder,
    token_inputs,
    torch_outputs,
    worst_error,
)

DENSE = gzip.decompress((RELAY / "dense_any.json.gz").read_bytes())
DENSE_PARAMS = RELAY / "dense_any.params"


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("bert_fp32", 1e-5),
        ("bert_0_19", 1e-5),
        ("bert_fp16", 5e-3),
        ("dense_any", 3e-3),
        ("batch_matmul_any", 3e-3),
    ],
)
def test_fixtures_match_their_source(name, tolerance):
    case = relay_case(name)
    assert relative_error(run(case.mod, case.inputs | case.params), case.expected) < tolerance
    names = [variable.name for variable in case.mod["main"].params]
    assert set(names[: case.mod["main"].attrs["num_input"]]) == set(case.inputs)
    assert names[len(case.inputs) :] == list(case.params)


def test_casts_of_weights_fold_away():
    params = relay_case("bert_fp16").params
    assert {array.dtype.name for array in params.values() if array.ndim == 2} == {"float16"}
    assert len(params) == len(relay_case("bert_fp32").params)


@pytest.mark.parametrize(
    ("spelling", "sizes"), [(relay_bert.FromPyTorch, (3, 11)), (relay_bert.FromOnnx, (None, None))]
)
def test_both_frontends_spellings_of_bert(spelling, sizes, tmp_path):
    model, inputs = tiny_encoder("BertModel", layers=1), token_inputs("BertModel", 3, 11)
    mod, params = from_relay(*spelling(bert_state(model), 2, *sizes).save(tmp_path))
    assert worst_error(run(mod, inputs | params), torch_outputs(model, inputs)) < 1e-5
    assert "shape_of" not in mod.script()
    assert "R.where" not in mod.script()


def test_a_range_reaches_every_input_that_shares_the_dimension():
    first, second = (p.name for p in relay_case("batch_matmul_any").mod["main"].params)
    main = relay_case("batch_matmul_any", shapes={first: [(2, 8), 5, None]}).mod["main"]
    assert main.params[0].ty.shape[0].same_as(main.params[1].ty.shape[0])
    assert dict(main.attrs["tir_var_lower_bound"]) == {f"{first}_dim0": 2}
    assert dict(main.attrs["tir_var_upper_bound"]) == {f"{first}_dim0": 8}
    assert main.params[1].name == second


def test_without_params_every_variable_is_an_input():
    mod, params = from_relay(RELAY / "dense_any.json.gz")
    assert (mod["main"].attrs["num_input"], params) == (3, {})


def test_an_input_may_follow_the_weights(tmp_path):
    op, ones = RelayWriter(), np.ones((4, 4), "float32")
    y = op("nn.dense", op.input("entrée", [4, 4]), op.weight('poids "é"', ones))
    mod, _ = from_relay(*op.save(op("add", y, op.input("residual", [4, 4])), tmp_path))
    assert [p.name for p in mod["main"].params] == ["entrée", "residual", 'poids "é"']


def test_a_deep_graph_needs_no_recursion(tmp_path):
    op, depth = RelayWriter(), 3 * sys.getrecursionlimit()
    x = op.input("x", [4])
    for _ in range(depth):
        x = op("add", x, x)
    mod, _ = from_relay(*op.save(x, tmp_path))
    assert len(mod["main"].body.blocks[0].bindings) >= depth


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(json.loads(DENSE), indent="\t", sort_keys=True).encode(),
        DENSE.replace(b"\n", b"\r\n"),
        DENSE.decode().encode("utf-8-sig"),
        DENSE.decode().encode("utf-16"),
        gzip.compress(DENSE),
    ],
    ids=["re-indented", "crlf", "bom", "utf-16", "gzipped"],
)
def test_a_resaved_file_reads_the_same(data, tmp_path):
    path = tmp_path / "mon modèle.json"
    path.write_bytes(data)
    mod, _ = from_relay(str(path), DENSE_PARAMS)
    tvm.ir.assert_structural_equal(mod, relay_case("dense_any").mod)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (DENSE[:-99], "truncated or damaged JSON"),
        (gzip.compress(DENSE)[:-99], "truncated or damaged gzip"),
        (b'#[version = "0.0.5"]\ndef @main(%x) { %x }', "text format"),
        ("\r\ndef @main(%x) { %x }".encode("utf-16"), "text format"),
        (b'{"hidden_size": 768}', "no Relay module"),
        (b'{"nodes": [], "arg_nodes": [], "heads": []}', "relay.build"),
        (tvm.ir.save_json(tvm.IRModule()).encode(), "tvm.ir.load_json"),
        (b"[" * 100_000, "not a Relay module"),
        (DENSE_PARAMS.read_bytes(), "a Relay parameter file"),
        (b"\x80\x04K\x01.", "a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (DENSE.replace(b'"main"', b'"other"'), "'main' is missing"),
        (re.sub(rb'"args": "46"', b'"args": "43"', DENSE), "depends on itself"),
        (re.sub(rb'"args": "46"', b'"args": "999"', DENSE), "no object 999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_module_file_is_named(data, cause, tmp_path):
    (tmp_path / "model.json").write_bytes(data)
    with pytest.raises(CutlassError, match=cause):
        from_relay(tmp_path / "model.json")


@pytest.mark.parametrize(
    ("data", "cause"),
    [(DENSE_PARAMS.read_bytes()[:-1], "truncated"), (DENSE, "JSON"), (b"PK\x03\x04", "zip")],
    ids=["truncated", "json", "zip"],
)
def test_a_bad_params_file_is_named(data, cause, tmp_path):
    (tmp_path / "model.params").write_bytes(data)
    with pytest.raises(CutlassError, match=cause):
        from_relay(RELAY / "dense_any.json.gz", tmp_path / "model.params")


def test_unsupported_ops_are_listed_together(tmp_path):
    op = RelayWriter()
    y = op("topk", op("nn.relu", op("argsort", op("topk", op.input("x", [4])))))
    with pytest.raises(CutlassError, match=r"ops: argsort, topk\."):
        from_relay(*op.save(y, tmp_path))


def test_a_recursive_function_is_unsupported(tmp_path):
    op = RelayWriter()
    argument = op.variable("argument")
    loop = op.function([argument], op(op.global_name("loop"), argument))
    with pytest.raises(CutlassError, match="ops: @loop"):
        from_relay(*op.save(op(op.global_name("loop"), op.input("x", [4])), tmp_path, loop=loop))


def test_missing_weights_are_listed_together():
    params = read_params(RELAY / "bert.params")
    lost = ["aten::embedding_1.weight", "aten::linear_3.weight", "aten::layer_norm_2.bias"]
    with pytest.raises(CutlassError, match=f"weights: {', '.join(lost)}. "):
        from_relay(RELAY / "bert_fp16.json.gz", {k: v for k, v in params.items() if k not in lost})


def test_misshapen_weights_are_listed_together():
    params = {name: array[1:] for name, array in read_params(DENSE_PARAMS).items()}
    with pytest.raises(CutlassError, match=r"weight is float16\[95, 64\].*bias is float16\[95\]"):
        from_relay(RELAY / "dense_any.json.gz", params)

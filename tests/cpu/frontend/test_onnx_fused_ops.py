"""The fused ops that onnxruntime's optimizer writes, against onnxruntime, and hub names."""

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.transformers import optimizer

from tests.support import models
from tvm_cutlass_byoc import CutlassError, cli
from tvm_cutlass_byoc.frontend import from_onnx
from zoo.saved_models import export, tiny_encoder, token_inputs

RANDOM = np.random.default_rng(0)


def f(*shape):
    return RANDOM.standard_normal(shape, "float32")


def i(values, dtype="int32"):
    return np.array(values, dtype)


X, ROW, MASK = f(2, 3, 16), f(16), i([[1, 1, 1], [1, 1, 0]])
PROJECTION, HEADS, ANGLES = [X, f(16, 48) / 4, f(48)], {"num_heads": 2}, [f(9, 4), f(9, 4)]
# An op, its operands, its attributes, and which of its results to compare.
CASES = [
    ("Gelu", [X], {}, [0]),
    ("BiasGelu", [X, ROW], {}, [0]),
    ("FastGelu", [X, ROW], {}, [0]),
    ("QuickGelu", [X], {"alpha": 1.5}, [0]),
    ("FusedMatMul", [X, f(2, 5, 16)], {"alpha": 0.5, "transB": 1}, [0]),
    ("FusedMatMul", [f(4, 2, 3), f(2, 4, 5)], {"transBatchA": 1, "transA": 1}, [0]),
    ("SimplifiedLayerNormalization", [X, ROW], {"epsilon": 0.1}, [0]),
    ("SkipLayerNormalization", [X, f(3, 16), ROW, f(16), f(16)], {}, [0, 3]),
    ("SkipSimplifiedLayerNormalization", [X, f(2, 3, 16), ROW], {"epsilon": 0.1}, [0, 3]),
    (
        "EmbedLayerNormalization",
        [MASK * 4, MASK, f(5, 16), f(7, 16), f(2, 16), ROW, ROW, MASK],
        {},
        [0, 1, 2],
    ),
    (
        "EmbedLayerNormalization",
        [MASK, None, f(5, 16), f(7, 16), None, ROW, ROW, None, MASK + 3],
        {"mask_index_type": 0},
        [0],
    ),
    ("Attention", [*PROJECTION, MASK, None, f(1, 2, 3, 3)], HEADS, [0]),
    ("Attention", [*PROJECTION, i([3, 1])], HEADS | {"scale": 0.7}, [0]),
    ("Attention", [*PROJECTION, i([3, 2, 1, 0])], HEADS, [0]),
    ("Attention", PROJECTION, HEADS | {"unidirectional": 1, "qkv_hidden_sizes": [8, 8, 32]}, [0]),
    ("MultiHeadAttention", [X, f(2, 3, 16), f(2, 3, 8), f(40), MASK], HEADS, [0]),
    ("MultiHeadAttention", [X, f(2, 2, 5, 8), f(2, 2, 5, 8), f(48)], HEADS, [0]),
    ("MultiHeadAttention", [X, X, X, None, i([np.tri(3)] * 2), f(2, 1, 3, 3)], HEADS, [0]),
    ("RotaryEmbedding", [X, i([2], "int64"), *ANGLES], {}, [0]),
    (
        "RotaryEmbedding",
        [f(2, 2, 3, 16), i(MASK * 5, "int64"), *ANGLES],
        HEADS | {"interleaved": 1, "rotary_embedding_dim": 8},
        [0],
    ),
]


def assert_as_onnxruntime(path, imported, inputs, limit=1e-5):
    expected = onnxruntime.InferenceSession(path).run(None, inputs)
    for pair in zip(models.serve_on_cpu(*imported)(**inputs), expected, strict=True):
        assert models.relative_error(*pair) < limit


@pytest.mark.parametrize(("op", "operands", "attributes", "kept"), CASES, ids=[c[0] for c in CASES])
def test_an_op(op, operands, attributes, kept, tmp_path):
    inputs = {f"x{n}": x for n, x in enumerate(operands) if x is not None}
    names = [f"x{n}" * (x is not None) for n, x in enumerate(operands)]
    results = [f"y{n}" * (n in kept) for n in range(max(kept) + 1)]
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    outputs = [helper.make_empty_tensor_value_info(name) for name in results if name]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "g", declared, outputs)
    onnx.save(
        helper.make_model(graph, opset_imports=opsets, ir_version=9), path := tmp_path / "m.onnx"
    )
    assert_as_onnxruntime(path, from_onnx(path), inputs)


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    path = tmp_path_factory.mktemp("repository") / "model.onnx"
    export(
        tiny_encoder("BertModel", "eager"), token_inputs("BertModel", 2, 8), path, "torchscript", 17
    )
    optimizer.optimize_model(str(path), "bert", opt_level=0).save_model_to_file(str(path))
    return path


def test_what_the_optimizer_writes_is_right_and_is_offloaded(optimized):
    assert "SkipLayerNormalization" in {node.op_type for node in onnx.load(optimized).graph.node}
    shapes = {"input_ids": [(1, 4), (1, 16)]}
    assert_as_onnxruntime(optimized, from_onnx(optimized, shapes), token_inputs("BertModel", 3, 11))
    kernels = models.kernels_of(*from_onnx(optimized, shapes, "float16"))
    assert sum(name.startswith("attention") for name in kernels) == 2


def test_a_repository_by_name(optimized, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: ["onnx/model.onnx", "b.onnx"])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: str(optimized))
    assert from_onnx("me/mine")[1].keys() == from_onnx("me/mine/b.onnx")[1].keys()
    assert cli.main(["explain", "me/mine", "--seq", "1:16"]) == 0
    assert "attention" in capsys.readouterr().out
    with pytest.raises(CutlassError, match=r"has no c\.onnx.*b\.onnx"):
        from_onnx("me/mine/c.onnx")
    with pytest.raises(CutlassError, match=r"does not exist\. Check the path"):
        from_onnx("out/model.onnx")

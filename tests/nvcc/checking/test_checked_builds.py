"""`compile_model` checks each build, and the default type and the names of outputs hold."""

import contextlib
import os

import numpy as np
import pytest
import torch
from tvm import relax
from tvm.relax import op

from tests.support import models, sentences, torch_ops
from tvm_cutlass_byoc import CutlassError, compile_model, load, optimize
from tvm_cutlass_byoc.backend import cpu
from tvm_cutlass_byoc.checking import own_graph
from tvm_cutlass_byoc.cli import main
from tvm_cutlass_byoc.frontend import from_huggingface, from_torch
from tvm_cutlass_byoc.frontend.huggingface import sentences as heads
from tvm_cutlass_byoc.frontend.sample import attach, attached
from tvm_cutlass_byoc.frontend.torch import ops
from tvm_cutlass_byoc.passes.fuse import folding
from tvm_cutlass_byoc.runtime.manifest import Manifest
from zoo.programs import program

pytestmark = pytest.mark.usefixtures("device")


def findings(mod, params, folder):
    return Manifest.read(compile_model(mod, params, folder, tune=False)).check


def loud_bert(scale=300):
    model = models.tiny_model(layers=1)
    model.encoder.layer[0].intermediate.dense.weight.data *= scale
    model.encoder.layer[0].output.dense.weight.data *= scale
    return model


def test_a_model_that_outgrows_float16_is_right_on_defaults(device, tmp_path):
    (model := loud_bert().bfloat16()).save_pretrained(tmp_path / "source")
    inputs = models.sample_inputs(model.float(), 1, 16)
    expected = models.run_torch(model, inputs)["last_hidden_state"]
    with pytest.warns(UserWarning, match=r"computes in bfloat16.*output\.dense reach"):
        mod, params = from_huggingface(tmp_path / "source", seq=16)
    found = load(compile_model(mod, params, tmp_path / "out", tune=False))(**inputs)[0]
    assert models.relative_error(found, expected) < 2e-2
    with pytest.warns(UserWarning, match="computes in bfloat16"):
        found = optimize(model)(
            **{name: torch.from_numpy(x).to(device) for name, x in inputs.items()}
        )[0]
    assert models.relative_error(found.cpu(), expected) < 2e-2


@pytest.mark.parametrize(
    ("scale", "dtype"), [(10, "float16"), (1e-7, "bfloat16"), (1e7, "bfloat16")]
)
@pytest.mark.filterwarnings("ignore:.*computes in bfloat16")
def test_float16_stays_where_it_has_room_at_both_ends(scale, dtype):
    model = models.tiny_model(layers=1)
    for table in model.embeddings.children():
        if isinstance(table, torch.nn.Embedding):
            table.weight.data *= scale
    assert from_huggingface(model, seq=8)[1]["pooler.dense.weight"].dtype == dtype


def test_a_query_that_sees_no_key_passes_though_the_source_gives_nan(tmp_path):
    class Attend(torch.nn.Module):
        def forward(self, x, bias):
            return (x @ x.mT + bias).softmax(-1) @ x

    x, bias = torch.randn(2, 2, 8, 16), torch.zeros(2, 1, 1, 8)
    bias[1] = -torch.inf
    assert "ok    output_0" in findings(*from_torch(Attend(), (x, bias)), tmp_path)
    assert not load(tmp_path)(x.numpy(), bias.numpy())[0][1].any()


def test_a_build_that_loses_a_nan_fails_where_no_softmax_explains_it(monkeypatch, tmp_path):
    monkeypatch.setitem(ops.CONVERTERS, "tanh", ops.CONVERTERS["isnan"])
    module = torch_ops.module_of(lambda x: x.tanh().float())
    imported = from_torch(module, torch.tensor([0, 0, torch.nan]))
    with pytest.raises(CutlassError, match="WRONG output_0: relative error nan"):
        findings(*imported, tmp_path)


def test_a_product_of_fp8_has_the_limit_of_float16(tmp_path):
    def body(x, weight):
        return op.linear(op.astype(x, "float32"), op.astype(weight, "float32"))

    mod = program(body, (40, 128), (128, 128), dtype="float8_e4m3fn")
    assert "limit 2e-02" in findings(mod, {}, tmp_path)


def test_a_fault_of_a_converter_shows_beside_pytorch(monkeypatch, tmp_path):
    module, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()), torch.randn(40, 8)
    mod, params = from_torch(module, (x,), {"input": [(1, 64), 8]})
    assert "against PyTorch in float32" in findings(mod, params, tmp_path)
    monkeypatch.setitem(ops.CONVERTERS, "tanh", ops.CONVERTERS["sigmoid"])
    with pytest.raises(CutlassError, match=r"(?s)fails its check.*WRONG output_0"):
        compile_model(*from_torch(module, (x,)), tmp_path, tune=False)
    assert models.relative_error(load(tmp_path)(x.numpy())[0], module(x).detach()) < 1e-5


@pytest.mark.parametrize(("tokens", "passes"), [(slice(5, 7), True), (slice(None, None, 2), False)])
def test_a_few_tokens_may_take_other_experts(tokens, passes, tmp_path):
    mod, params = from_huggingface(models.tiny_model("mixtral", layers=1), 1, 32)
    sample = attached(mod, params)
    sample.outputs[0][:, tokens] *= 1.3
    changed = attach(mod, params, sample)
    with contextlib.nullcontext() if passes else pytest.raises(CutlassError, match="WRONG"):
        assert "limit 3e-01" in findings(changed, params, tmp_path)


def test_a_dropped_setting_shows_beside_sentence_transformers(monkeypatch, tmp_path):
    source = sentences.embedder(tmp_path / "source")
    imported = from_huggingface(source, outputs=["sentence_embedding"])
    assert "against sentence-transformers" in findings(*imported, tmp_path / "out")
    monkeypatch.setattr(heads.SentenceHead, "forward", lambda _, outputs, mask: outputs[0][:, 1])
    with pytest.raises(CutlassError, match="WRONG sentence_embedding"):
        findings(*from_huggingface(source, outputs=["sentence_embedding"]), tmp_path / "out")


def test_a_fault_of_a_stage_shows_beside_a_bare_modules_own_graph(monkeypatch, tmp_path):
    def layers(x, first, gain, second):
        return op.linear(op.nn.layer_norm(op.linear(x, first), gain, gain, axes=-1), second)

    mod = program(layers, (8, 32), (32, 32), (32,), (32, 32), num_input=1)
    random = np.random.default_rng(0)
    shapes = {"x1": (32, 32), "x2": (32,), "x3": (32, 32)}
    params = {name: random.normal(0, 0.3, size).astype("float16") for name, size in shapes.items()}
    monkeypatch.setattr(cpu, "_MANY_WEIGHTS", 0)
    assert "against the imported graph in float32" in findings(mod, params, tmp_path / ".right")
    monkeypatch.setattr(folding, "_round_to_zero_sum", lambda graph, x, _: graph.call(op.abs, x))
    with pytest.raises(CutlassError, match="WRONG"):
        findings(mod, params, tmp_path)
    compile_model(mod, params, tmp_path, tune=False, check=False)
    assert Manifest.read(tmp_path).check == ""


def test_a_sample_is_not_held_against_other_weights_or_another_graph():
    mod, params = from_torch(torch.nn.Linear(8, 8), (torch.randn(2, 8),))
    assert attached(mod, dict(params))
    assert not attached(mod, params | {"bias": params["bias"] + 1})
    mod["main"] = program(op.nn.relu, (2, 8))["main"]
    assert not attached(mod, params)


def test_a_model_that_magnifies_its_own_rounding_passes(tmp_path):
    def cancelling(x):
        large = relax.const(512, "float16")
        return op.exp(op.sin(x) + large - large), op.argmax(op.tanh(x + x + x + x), 1)

    assert "WRONG" not in findings(program(cancelling, (64, 64)), {}, tmp_path)


def test_a_model_too_large_for_a_cpu_says_that_it_is_not_checked():
    with pytest.raises(own_graph.CannotRun, match="268,435,456 elements"):
        own_graph.sample_of(program(op.nn.relu, (1 << 15, 1 << 14)), {}, None)


def test_each_output_keeps_its_own_name(tmp_path):
    names = ["a.b", "a_b", "甲", "乙", "c d", "c-d", "e f"]
    mod = program(lambda x: tuple(x + relax.const(n, "int32") for n in range(7)), (1, "int32"))
    mod["main"] = mod["main"].with_attr("output_names", names)
    outputs = load(compile_model(mod, {}, tmp_path, tune=False))([0])
    assert [outputs[name].item() for name in names] == list(range(7))
    assert [getattr(outputs, name).item() for name in ("a_b", "甲", "乙", "e_f")] == [1, 2, 3, 6]
    assert not hasattr(outputs, "c_d")
    np.savez(tmp_path / ".in.npz", x0=[0])
    flags = "--inputs", f"{tmp_path}/.in.npz", "-o", f"{tmp_path}/out.npz"
    assert main(["run", str(tmp_path), *flags]) == 0
    assert {k: x.item() for k, x in np.load(tmp_path / "out.npz").items()} == {
        name: number for number, name in enumerate(names)
    }
    mod["main"] = mod["main"].with_attr("output_names", ["twice"] * 7)
    with pytest.raises(CutlassError, match="outputs are named twice"):
        compile_model(mod, {}, tmp_path)


def test_outputs_of_a_module_that_would_share_a_name_are_both_kept():
    class Nested(torch.nn.Module):
        def forward(self, x):
            return {"a": (x + 1,), "a_0": x + 2}

    mod, params = from_torch(Nested(), (torch.zeros(1),))
    names = map(str, mod["main"].attrs["output_names"])
    found = dict(zip(names, models.serve_on_cpu(mod, params)(x=np.zeros(1)), strict=True))
    assert found["a_0"] == 2
    assert sorted(x.item() for x in found.values()) == [1, 2]


def test_names_that_a_folder_cannot_hold_are_refused(tmp_path):
    module = torch.nn.Linear(4, 4)
    with pytest.raises(CutlassError, match="is not UTF-8"):
        compile_model(*from_torch(module, (torch.ones(4),)), tmp_path / os.fsdecode(b"caf\xe9"))
    module.register_parameter("__metadata__", module.bias)
    module.bias = None
    module.register_forward_hook(lambda own, _, y: y + own.__metadata__)
    with pytest.raises(CutlassError, match="keeps the name __metadata__"):
        compile_model(*from_torch(module, (torch.ones(4),)), tmp_path)
    assert not list(tmp_path.iterdir())

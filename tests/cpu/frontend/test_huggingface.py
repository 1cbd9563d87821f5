"""The ways to name a HuggingFace model, and what is refused. test_families.py has the values."""

import json
import shutil

import huggingface_hub
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from torch.nn import functional as F

from tests.support import models
from tvm_cutlass_byoc import CutlassError, cli
from tvm_cutlass_byoc.frontend import from_huggingface


@pytest.fixture
def folder(tmp_path):
    models.tiny_model("bert-answers", layers=1).save_pretrained(tmp_path / "my model é")
    return tmp_path / "my model é"


def test_a_folder_keeps_its_head_and_its_output_names(folder):
    mod, params = from_huggingface(folder, batch=(1, 4), seq=16)
    names = [var.name for var in mod["main"].params]
    assert names == ["input_ids", "attention_mask", "token_type_ids", *params]
    assert list(mod["main"].attrs["output_names"]) == ["start_logits", "end_logits"]


def test_the_callers_module_is_left_as_it_was():
    model = models.tiny_model(layers=1).train()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    for array in from_huggingface(model, dtype=None)[1].values():
        array[...] = 0
    assert model.training
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seq": (1, 513)}, "positions for 512 tokens"),
        ({"batch": 0}, "batch is 0"),
        ({"seq": (9, 3)}, r"seq is \(9, 3\)"),
        ({"dtype": "int8"}, "int8"),
    ],
)
def test_a_bad_argument_is_named(folder, arguments, message):
    with pytest.raises(CutlassError, match=message):
        from_huggingface(folder, **arguments)


def test_what_is_not_a_model_is_named(tmp_path):
    with pytest.raises(CutlassError, match=r"not a folder with a config\.json"):
        from_huggingface(tmp_path)
    with pytest.raises(CutlassError, match="Cannot load the model"):
        from_huggingface(tmp_path / "no" / "such")
    with pytest.raises(CutlassError, match="Cannot import a Linear"):
        from_huggingface(torch.nn.Linear(2, 2))


def test_truncated_weights_are_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(CutlassError, match="Cannot load the model"):
        from_huggingface(folder)


def change_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_missing_weights_are_listed_and_never_made_up(folder):
    change_config(folder, num_hidden_layers=2)
    with pytest.raises(CutlassError, match=r"lacks these weights.*layer\.1"):
        from_huggingface(folder)


def test_a_missing_weight_that_no_output_reads_is_no_fault(folder):
    change_config(folder, num_hidden_layers=2)
    assert from_huggingface(folder, outputs=["hidden_states_1"])[1]


def test_code_that_comes_with_a_model_is_not_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    change_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(CutlassError, match="never run"):
        from_huggingface(folder)
    assert not (folder / "ran").exists()


def error_of(source, reference, seq=8, **options):
    inputs = models.sample_inputs(reference, 2, seq)
    outputs = models.serve_on_cpu(*from_huggingface(source, 2, seq, "float32", **options))(**inputs)
    return models.relative_error(
        outputs[0], next(iter(models.run_torch(reference, inputs).values()))
    )


def test_a_config_that_asks_for_flash_attention(folder):
    reference = hf.BertForQuestionAnswering.from_pretrained(folder)
    change_config(folder, attn_implementation="flash_attention_2")
    assert error_of(folder, reference) < 1e-5


def test_a_subfolder_by_keyword_and_by_flag(folder, capsys):
    assert from_huggingface(folder.parent, subfolder=folder.name)[1]
    assert not cli.main(["explain", str(folder.parent), "--subfolder", folder.name, "--seq", "8"])
    assert "attention" in capsys.readouterr().out


def test_a_revision_and_a_token_reach_the_hub(folder, tmp_path, monkeypatch):
    """The hub is a cache with two revisions, of which only one holds a model."""
    repository = tmp_path / "hub" / "models--me--mine"
    shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text("a" * 40)
    tokens, download = set(), huggingface_hub.hf_hub_download

    def offline_download(*args, **options):
        tokens.add(options["token"])
        return download(*args, **options | {"local_files_only": True})

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hf.utils.hub, "hf_hub_download", offline_download)
    assert from_huggingface("me/mine", revision="v2", token="secret")[1]
    assert tokens == {"secret"}
    with pytest.raises(CutlassError, match="Cannot load the model 'me/mine'"):
        from_huggingface("me/mine")


def with_adapter(folder, **settings):
    """Saves a trained adapter beside the base weights, and returns PEFT's own model."""
    config = peft.LoraConfig(r=2, target_modules=["value"], **settings)
    model = peft.get_peft_model(hf.BertForQuestionAnswering.from_pretrained(folder), config)
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.data += torch.randn_like(weight) / 4
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["qa_outputs"]}, {"use_rslora": True}, {"use_dora": True}]
)
def test_an_adapter_is_merged(folder, settings):
    assert error_of(folder, with_adapter(folder, **settings).base_model.model) < 1e-5
    assert "bert.encoder.layer.0.attention.self.value.weight" in from_huggingface(folder)[1]


def test_an_adapter_for_another_model_is_refused(folder):
    with_adapter(folder)
    tensors = safetensors.torch.load_file(path := folder / "adapter_model.safetensors")
    safetensors.torch.save_file(tensors | {"base_model.model.classifier.bias": torch.ones(2)}, path)
    with pytest.raises(CutlassError, match=r"does not suit .* at classifier\.bias"):
        from_huggingface(folder)


def test_a_git_lfs_pointer_is_named(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CutlassError, match=r"model\.safetensors is a Git LFS pointer"):
        from_huggingface(folder)


@pytest.mark.parametrize("name", ["./modle", "model.pt", "out/bert/final", "~/no-such-model"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hf.AutoConfig, "from_pretrained", None)  # The hub is never asked.
    with pytest.raises(CutlassError, match=r"does not exist\. Check the path"):
        from_huggingface(name)


def around(function, table):
    """A model that applies `function` to the rows of `table` that its ids pick."""

    class Model(hf.PreTrainedModel):
        def __init__(self):
            super().__init__(hf.PretrainedConfig())
            self.table = torch.nn.Parameter(table)

        def forward(self, input_ids, return_dict):
            return {"y": function(torch.nn.functional.embedding(input_ids, self.table), input_ids)}

    return Model()


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        pytest.param(lambda h, ids: h[:, [0, -1]], "float32", id="negative list"),
        pytest.param(lambda h, ids: h[:, ids[0] - 3], "float32", id="negative tensor"),
        pytest.param(lambda h, ids: h / 1e5 * 1e5, "float16", id="large scalar"),
        pytest.param(lambda h, ids: (h * 200).norm(dim=-1), "float16", id="norm"),
        pytest.param(lambda h, ids: (h * 300).std(-1), "float16", id="std"),
        pytest.param(lambda h, ids: torch.celu(h, 0.5), "float32", id="celu"),
        pytest.param(lambda h, ids: (h * 1e-9).log1p(), "float32", id="log1p"),
        pytest.param(lambda h, ids: F.interpolate(h[None], (3, 7)), "float32", id="nearest"),
        pytest.param(lambda h, ids: ids**2, "float32", id="ints ** 2"),
        pytest.param(lambda h, ids: (ids > 0) + (ids > 1), "float32", id="bools + bools"),
    ],
)
def test_ops_inside_a_model_are_pytorchs(function, dtype):
    table = torch.linspace(-1.5, 2, 12).reshape(3, 4).to(getattr(torch, dtype))
    model, ids = around(function, table), torch.tensor([[2, 0, 1]])
    (found,) = models.serve_on_cpu(*from_huggingface(model, 1, 3, None))(input_ids=ids.numpy())
    expected = model(ids, True)["y"].detach().numpy()
    np.testing.assert_allclose(found, expected, rtol=2e-3 if dtype == "float16" else 1e-6)


@pytest.mark.parametrize(
    "function", [lambda h, ids: h.view(torch.int32), lambda h, ids: h[ids > 0]]
)
def test_static_sizes_are_not_advised_where_they_do_not_help(function):
    with pytest.raises(CutlassError) as caught:
        from_huggingface(around(function, torch.ones(3, 4)), (1, 4), (1, 8))
    assert "static" not in str(caught.value)

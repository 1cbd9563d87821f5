"""The ways to name a HuggingFace model, and what is refused. test_families.py has the values."""

import json

import pytest
import torch

from tests.support import models
from tvm_cutlass_byoc import CutlassError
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


def test_code_that_comes_with_a_model_is_not_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    change_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(CutlassError, match="never run"):
        from_huggingface(folder)
    assert not (folder / "ran").exists()

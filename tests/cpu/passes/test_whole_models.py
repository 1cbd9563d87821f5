"""Models that are more than one encoder, and the choice of their outputs and sizes."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

from tests.support import models
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.backend import reference
from tvm_cutlass_byoc.frontend import from_huggingface, from_torch
from tvm_cutlass_byoc.frontend.torch.calls import named_outputs
from tvm_cutlass_byoc.workloads import Gemm

TOWER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
TOWERS = {
    "text_config": TOWER | TOKENS,
    "vision_config": TOWER | {"image_size": 8, "patch_size": 4},
}
HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
} | {"d_model": 16, "decoder_start_token_id": 1, **TOKENS}
IDS = torch.tensor([[1, 7, 9, 11, 3], [1, 8, 3, 0, 0]])
TEXT = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
DECODED = {"decoder_input_ids": IDS[:, :3]}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def make(kind, **settings):
    torch.manual_seed(0)
    return models.perturb(kind(kind.config_class(**settings, use_cache=False)))


def assert_right(imported, inputs, expected):
    assert list(imported[0]["main"].attrs["output_names"]) == list(expected)
    found = models.serve_on_cpu(*imported)(**{name: x.numpy() for name, x in inputs.items()})
    for ours, theirs in zip(found, expected.values(), strict=True):
        assert models.relative_error(ours, theirs.detach()) < 1e-5


@pytest.mark.parametrize(
    ("kind", "settings", "inputs"),
    [
        (hf.CLIPModel, TOWERS, TEXT | {"pixel_values": noise(3, 3, 8, 8)}),
        (hf.SiglipModel, TOWERS, TEXT | {"pixel_values": noise(3, 3, 8, 8)}),
        (hf.BartForConditionalGeneration, HALVES, TEXT | DECODED),
        (
            hf.T5ForConditionalGeneration,
            {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, **TOKENS},
            TEXT | DECODED,
        ),
        (
            hf.WhisperForConditionalGeneration,
            HALVES | {"num_mel_bins": 8, "max_source_positions": 6},
            {"input_features": noise(2, 8, 12)} | DECODED,
        ),
    ],
    ids=["clip", "siglip", "bart", "t5", "whisper"],
)
def test_a_whole_model_with_dynamic_sizes(kind, settings, inputs):
    model = make(kind, **settings)
    imported = from_huggingface(model, (1, 4), (1, 8), "float32")
    assert_right(imported, inputs, named_outputs(model(**inputs)))


def test_chosen_outputs_come_in_their_order_and_others_cost_nothing():
    model = models.tiny_model("distilbert", layers=2)
    imported = from_huggingface(
        model, 2, 5, "float32", outputs=["hidden_states_1", "hidden_states_0"]
    )
    states = model(**TEXT, output_hidden_states=True).hidden_states
    assert_right(imported, TEXT, {"hidden_states_1": states[1], "hidden_states_0": states[0]})
    assert not any("layer.1" in name for name in imported[1])
    with pytest.raises(CutlassError, match=r"no output 'logit'\. Choose among logits"):
        from_huggingface(model, outputs=["logit"])


def test_another_size_of_image():
    model, image = make(hf.ViTModel, **TOWERS["vision_config"]), noise(1, 3, 12, 16)
    expected = model(image, interpolate_pos_encoding=True)
    imported = from_huggingface(model, dtype="float32", image_size=(12, 16))
    assert_right(imported, {"pixel_values": image}, expected)
    with pytest.raises(CutlassError, match="choices does not apply to a ViTModel"):
        from_huggingface(model, choices=3)


def test_another_number_of_choices():
    model = models.tiny_model("bert-choice", layers=1, type_vocab_size=1)
    inputs = {name: torch.stack([x, x.flip(0), x + 0], 1) for name, x in TEXT.items()}
    assert_right(from_huggingface(model, 2, 5, "float32", choices=3), inputs, model(**inputs))


class Dlrm(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.bottom, self.top = nn.Linear(4, 8), nn.Linear(11, 1)
        self.ragged = nn.EmbeddingBag(20, 8, mode=mode)
        self.even = nn.EmbeddingBag(20, 8, mode=mode, padding_idx=2)

    def forward(self, dense, indices, offsets, rows):
        x = self.bottom(dense).relu()
        features = torch.stack([x, self.ragged(indices, offsets), self.even(rows)], 1)
        pairs = (features @ features.mT)[:, [1, 2, 2], [0, 0, 1]]
        return {"score": self.top(torch.cat([x, pairs], 1)).sigmoid(), "features": features}


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_dlrm_with_empty_and_padded_bags(mode):
    model = Dlrm(mode)
    inputs = {
        "dense": noise(3, 4),
        "indices": torch.tensor([4, 7, 7, 19, 0]),
        "offsets": torch.tensor([0, 3, 3]),
        "rows": torch.tensor([[1, 2], [2, 2], [5, 6]]),
    }
    batch = (1, 8)
    shapes = {"dense": [batch, 4], "indices": [(2, 30)], "offsets": [batch], "rows": [batch, 2]}
    imported = from_torch(model, inputs, shapes, outputs=["features", "score"])
    inputs = {name: x[:2] if name != "indices" else x[:4] for name, x in inputs.items()} | {
        "offsets": torch.tensor([0, 0])
    }
    assert_right(imported, inputs, dict(reversed(model(**inputs).items())))


@pytest.mark.parametrize("drop_padding", [False, True])
def test_copies_of_a_sequence_are_computed_once_and_alike(drop_padding, monkeypatch):
    model, rows = models.tiny_model(layers=1), []
    run = models.serve_on_cpu(*from_huggingface(model, 6, 8), drop_padding)
    inputs = {name: np.tile(x, (3, 1)) for name, x in models.sample_inputs(model, 2, 8).items()}
    expected, compute = run(**inputs), Gemm.compute
    monkeypatch.setattr(reference, "_MANY_FLOPS", 0)
    monkeypatch.setattr(Gemm, "compute", lambda x, *rest: rows.append(x.m) or compute(x, *rest))
    for found, wanted in zip(run(**inputs), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-3)
    tokens = inputs["attention_mask"][:2].sum() if drop_padding else 2 * 8
    assert max(each.coefficient for each in rows) == tokens

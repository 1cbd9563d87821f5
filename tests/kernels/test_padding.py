"""Dropping padded tokens changes no kept position, and gives zeros at the others."""

import numpy as np
import pytest
import torch

from tests.support import models
from tvm_cutlass_byoc import CutlassError, compile_model, load
from tvm_cutlass_byoc.frontend import from_huggingface, from_torch

POSITIONS = np.arange(150)
MASKS = np.array(
    [POSITIONS < 70, POSITIONS >= 0, POSITIONS < 0, POSITIONS > 140, POSITIONS % 3 != 1], "int64"
)


def with_references(mod, params, _folder):
    return models.serve_on_cpu(mod, params, drop_padding=True)


def with_kernels(mod, params, folder):
    return load(compile_model(mod, params, folder, tune=False, drop_padding=True))


each_build = pytest.mark.parametrize(
    "build", [with_references, pytest.param(with_kernels, marks=pytest.mark.gpu)]
)


@each_build
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_holes_left_padding_and_empty_rows(build, is_dynamic, tmp_path):
    model = models.tiny_model(hidden=128)
    extents = ((1, 6), (1, 160)) if is_dynamic else MASKS.shape
    run = build(*from_huggingface(model, *extents), tmp_path)
    for mask in (MASKS, MASKS[::-1].copy(), *[MASKS[:2, :9], MASKS[:1, :1]] * is_dynamic):
        inputs = models.sample_inputs(model, *mask.shape) | {"attention_mask": mask}
        hidden, pooled = run(**inputs)
        expected = models.run_torch(model, inputs)
        kept = mask == 1
        assert models.relative_error(hidden[kept], expected["last_hidden_state"][kept]) < 2e-3
        assert (
            models.relative_error(pooled[kept[:, 0]], expected["pooler_output"][kept[:, 0]]) < 3e-3
        )
        assert not hidden[~kept].any()


@each_build
@pytest.mark.parametrize(
    "family", ["bert-choice", "bert-masked-lm", "roberta", "albert", "gpt2", "mpnet", "t5"]
)
def test_other_families_keep_their_kept_positions(build, family, tmp_path):
    model = models.tiny_model(family, hidden=128)
    # PyTorch 2.11 cannot export multiple choice with a dynamic length.
    seq, short = (64, 64) if family == "bert-choice" else ((1, 64), 17)
    run = build(*from_huggingface(model, (1, 4), seq), tmp_path)
    for sizes in ((4, 64), (3, short)):
        inputs = models.sample_inputs(model, *sizes)
        found, expected = run(**inputs)[0], next(iter(models.run_torch(model, inputs).values()))
        kept = inputs["attention_mask"] == 1 if found.ndim == 3 else ...
        assert models.relative_error(found[kept], expected[kept]) < 5e-3


@each_build
def test_a_fill_of_the_padded_positions_reaches_what_pools_them(build, tmp_path):
    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.score = models.tiny_model(layers=1), torch.nn.Linear(32, 1)

        def forward(self, input_ids, attention_mask):
            states, hidden = (
                self.encoder(input_ids, attention_mask)[0],
                attention_mask[..., None] == 0,
            )
            weights = (self.score(states) - 1e4 * hidden).softmax(1)
            return states.masked_fill(hidden, -torch.inf).amax(1), (weights * states).sum(1)

    model, mask = Pooled(), torch.from_numpy(MASKS[:, 67:75][:2])
    inputs = {"input_ids": 5 + torch.arange(16).reshape(2, 8), "attention_mask": mask}
    run = build(*from_torch(model, inputs, dtype="float16"), tmp_path)
    found = run(**{name: x.numpy() for name, x in inputs.items()})
    for ours, theirs in zip(found, model(**inputs), strict=True):
        assert models.relative_error(ours, theirs.detach()) < 3e-3


def test_a_model_without_a_mask_is_refused():
    mod, params = from_huggingface(models.tiny_model("vit", layers=1), batch=2)
    with pytest.raises(CutlassError, match="one padding mask"):
        models.compiled(mod, params, drop_padding=True)

"""Dropping padded tokens changes no kept position, and gives zeros at the others."""

import numpy as np
import pytest
import torch

from tests.support import encoders, models
from tvm_cutlass_byoc import CutlassError, compile_model, load
from tvm_cutlass_byoc.backend import reference
from tvm_cutlass_byoc.frontend import from_huggingface, from_torch
from tvm_cutlass_byoc.kernels.attention.projected import HopperProjectedAttention
from tvm_cutlass_byoc.report import report_on

POSITIONS = np.arange(150)
MASKS = np.array(
    [POSITIONS < 70, POSITIONS >= 0, POSITIONS < 0, POSITIONS > 140, POSITIONS % 3 != 1], "int64"
)


def with_references(mod, params, _folder):
    return models.serve_on_cpu(mod, params, drop_padding=True)


def with_kernels(mod, params, folder, sm=None):
    return load(compile_model(mod, params, folder, sm, tune=False, drop_padding=True))


def with_ampere_kernels(mod, params, folder):
    return with_kernels(mod, params, folder, sm=80)


on_gpu = [pytest.param(each, marks=pytest.mark.gpu) for each in (with_kernels, with_ampere_kernels)]
each_build = pytest.mark.parametrize("build", [with_references, *on_gpu])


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
        assert models.relative_error(pooled, expected["pooler_output"]) < 3e-3
        assert not hidden[~kept].any()


@each_build
@pytest.mark.parametrize("heads", [2, 4])
def test_packed_sequences_keep_their_joined_attention(build, heads, tmp_path):
    model, random = models.tiny_model(hidden=128, heads=heads), np.random.default_rng(0)
    module = from_huggingface(model, (1, 70), (1, 128))
    launches = models.compiled(*module, drop_padding=True).launches(
        "main", {"batch": 66, "seq": 128}
    )
    assert sum(isinstance(config, HopperProjectedAttention) for _, config in launches) == 2
    run = build(*module, tmp_path)
    for batch, seq in ((66, 128), (33, 50), (1, 9), (5, 1)):
        lengths = random.integers(1, seq + 1, (batch, 1))
        kept = (np.arange(seq) < lengths) & (np.arange(seq) % 7 != 3)
        inputs = models.sample_inputs(model, batch, seq) | {"attention_mask": kept.astype("int64")}
        expected = models.run_torch(model, inputs)["last_hidden_state"]
        assert models.relative_error(run(**inputs)[0][kept], expected[kept]) < 2e-3


@each_build
def test_a_static_length_of_one(build, tmp_path):
    model = models.tiny_model(hidden=128)
    inputs = models.sample_inputs(model, 5, 1) | {"attention_mask": np.ones((5, 1), "int64")}
    found = build(*from_huggingface(model, 5, 1), tmp_path)(**inputs)[0]
    assert models.relative_error(found, models.run_torch(model, inputs)["last_hidden_state"]) < 2e-3


@pytest.mark.parametrize("extents", [(2, 16), ((1, 64), (1, 160))])
def test_packing_leaves_no_launch_to_tvm(extents):
    module = from_huggingface(models.tiny_model(hidden=128), *extents)
    assert [x for x in models.kernels_of(*module, drop_padding=True) if "tvm:" in x] == []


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


class Ending(torch.nn.Module):
    """Each ending takes this module, the encoder's states, and the mask as a column."""

    def __init__(self, endings, encoder=None):
        super().__init__()
        self.encoder, self.endings = encoder or models.tiny_model(layers=1), endings
        self.dense = torch.nn.Linear(32, 8)

    def forward(self, ids, mask):
        states = self.encoder(input_ids=ids, attention_mask=mask)[0]
        return tuple(ending(self, states, mask[..., None]) for ending in self.endings)

    def imported(self):
        example = torch.full((3, 8), 5), torch.ones(3, 8, dtype=torch.int64)
        shapes = dict.fromkeys(("ids", "mask"), ((1, 4), (6, 160)))
        return from_torch(self.eval().requires_grad_(False), example, shapes, "float16")

    def compare(self, run, mask):
        """Returns each output beside PyTorch's."""
        ids = np.random.default_rng(0).integers(2, 120, np.shape(mask))
        expected = self(torch.from_numpy(ids), torch.tensor(mask))
        return list(zip(run(ids=ids, mask=np.array(mask)), map(np.asarray, expected), strict=True))


def gather(states, positions):
    return states.gather(1, positions[..., None].expand(-1, 1, states.shape[2]))


LEFT = [[0, 0, 1, 1, 1, 1], [1] * 6]
# Each pooling, by the one position that it reads when five of eight tokens are kept.
POOLINGS = {
    1: lambda m, y, mask: m.dense(y[:, 1]).tanh(),
    3: lambda m, y, mask: gather(y, mask.sum(1) - 2),
    4: lambda m, y, mask: (y[:, 2:5] * (mask[:, 1:4] * torch.arange(3)[:, None] == 2)).sum(1),
    6: lambda m, y, mask: y[:, -2],
}


@each_build
def test_a_hidden_position_is_computed_only_if_it_is_read(build, tmp_path, monkeypatch):
    model, counts = Ending(list(POOLINGS.values())), []
    serve = reference.serve

    def count_tokens(workload, *arguments):
        if workload.signature.packing is not None:
            counts.append(arguments[workload.signature.packing].numpy()[0])
        serve(workload, *arguments)

    monkeypatch.setattr(reference, "serve", count_tokens)
    run = build(*model.imported(), tmp_path)
    for hole in range(1, 7):
        for pair in model.compare(run, [[1] * 8, [int(n not in (0, hole, 7)) for n in range(8)]]):
            assert models.relative_error(*pair) < 3e-3
        if build is with_references:
            assert counts[-1] == 8 + (8 if hole in POOLINGS else 6)


@each_build
def test_token_outputs_are_zero_where_hidden_and_masks_read_nothing(build, tmp_path):
    def unit(y):
        return y / y.norm(dim=-1, keepdim=True)

    by_token = [
        lambda m, y, mask: unit(y),
        lambda m, y, mask: m.dense(unit(y)).softmax(-1)[..., 1],
        lambda m, y, mask: torch.cat([y, y + 1], -1),
    ]
    pooled = [
        lambda m, y, mask: (unit(y) * mask).sum(1),
        lambda m, y, mask: y.masked_fill(mask == 0, -torch.inf).amax(1),
    ]
    model = Ending(by_token + pooled)
    module = model.imported()
    assert not [x for x in report_on(models.compiled(*module, True)).unfused if "padding" in x]
    outputs, kept = model.compare(build(*module, tmp_path), LEFT), np.array(LEFT, bool)
    for found, expected in outputs[: len(by_token)]:
        assert models.relative_error(found[kept], expected[kept]) < 3e-3
        assert not found[~kept].any()
    assert all(models.relative_error(*pair) < 3e-3 for pair in outputs[len(by_token) :])


@each_build
def test_a_hidden_query_that_sees_no_key_attends_to_all(build, tmp_path):
    """DeBERTa's mask is finite, and hides queries too."""
    model = Ending([lambda m, y, mask: y.mean(1)], encoders.tiny_encoder("deberta-v2"))
    module = model.imported()
    unfused = report_on(models.compiled(*module, drop_padding=True)).unfused
    assert [line for line in unfused if "reads every position, hidden or not" in line]
    run = build(*module, tmp_path)
    for mask in (LEFT, MASKS[:4].tolist()):
        assert models.relative_error(*model.compare(run, mask)[0]) < 3e-3

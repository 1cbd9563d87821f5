"""Code that branches on the largest position."""

import numpy as np
import pytest
import torch
import transformers as hf

from tests.support import models
from tests.support.torch_ops import module_of
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.frontend import from_huggingface, from_torch

SWITCH = 16
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1, "vocab_size": models.VOCABULARY, "pad_token_id": models.PAD}
SIZES |= {"max_position_embeddings": 64, "initializer_range": 0.15}


def phi3():
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [6.0] * 16}
    config = hf.Phi3Config(**SIZES, original_max_position_embeddings=SWITCH, rope_parameters=rope)
    torch.manual_seed(0)
    return models.perturb(hf.Phi3Model(config))


def assert_right(run, model, lengths):
    for length in lengths:
        inputs = models.sample_inputs(model, 2, length)
        (expected,) = models.run_torch(model, inputs).values()
        assert models.relative_error(run(**inputs)[0], expected) < 5e-3


def test_long_rope_on_both_sides_of_its_switch_in_one_build(serve):
    model = phi3()
    run = serve(*from_huggingface(model, 2, (1, 48), "float16"))
    assert_right(run, model, [48, 1, SWITCH, SWITCH + 1, 5])


@pytest.mark.parametrize("lengths", [(2, SWITCH), (SWITCH + 1, 48)])
def test_long_rope_on_one_side_has_its_table_computed_at_load(lengths):
    imported = from_huggingface(model := phi3(), 2, lengths, "float16")
    assert not any("cos" in name for name in models.kernels_of(*imported))
    assert_right(models.serve_on_cpu(*imported), model, lengths)


def test_dynamic_rope_below_the_length_at_which_it_grows():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = models.perturb(hf.LlamaModel(hf.LlamaConfig(**SIZES, rope_parameters=rope)))
    assert_right(models.serve_on_cpu(*from_huggingface(model, 2, (1, 64))), model, [3, 64])


def halved_if_long(x):
    positions = (torch.arange(x.shape[0]) + 2)[None, :].expand(3, -1)
    return x / 2 if torch.max(positions) - 1 > SWITCH else x * positions.min().item()


@pytest.mark.parametrize("lengths", [(1, SWITCH), (SWITCH + 1, 40), (SWITCH + 1,) * 2])
def test_a_branch_that_the_range_settles(lengths):
    imported = from_torch(module_of(halved_if_long), torch.ones(5), {"x": [lengths]})
    run = models.serve_on_cpu(*imported)
    for x in map(torch.randn, lengths):
        np.testing.assert_array_equal(run(x=x.numpy())[0], halved_if_long(x))


def overwritten(x):
    positions = torch.arange(x.shape[0])
    positions[:1] += x[:1].long()
    return x / 2 if positions.max() > SWITCH else x


@pytest.mark.parametrize(
    ("function", "cause"),
    [(halved_if_long, f"other code where x_dim0 is {SWITCH + 1}"), (overwritten, "data-dependent")],
)
def test_a_branch_that_it_does_not_settle_is_refused(function, cause):
    with pytest.raises(CutlassError, match=cause):
        from_torch(module_of(function), torch.ones(5), {"x": [(2, 40)]})

"""Encoders beyond BERT's kin import at dynamic sizes, from any checkpoint's type, and are right."""

import copy

import pytest
import torch

from tests.support import models
from tests.support.encoders import ENCODERS, tiny_encoder
from tvm_cutlass_byoc.frontend import from_huggingface


def worst_error(imported, reference, sizes):
    run, errors = models.serve_on_cpu(*imported), []
    for batch, seq in sizes:
        inputs = models.sample_inputs(reference, batch, seq)
        expected = models.run_torch(reference, inputs).values()
        errors += map(models.relative_error, run(**inputs), expected)
    return torch.tensor(errors).max()


@pytest.mark.parametrize("name", ENCODERS)
def test_dynamic_sizes(name):
    model = tiny_encoder(name)
    imported = from_huggingface(model, (1, 4), (1, 48), "float32")
    assert worst_error(imported, model, [(1, 1), (3, 11), (4, 48)]) < 1e-5


def test_a_bfloat16_folder_is_not_rounded_again_in_float32(tmp_path):
    model = tiny_encoder("gemma3")
    copy.deepcopy(model).bfloat16().save_pretrained(tmp_path)
    reference = type(model).from_pretrained(tmp_path, dtype="float32")
    assert worst_error(from_huggingface(tmp_path, 2, 9, "float32"), reference, [(2, 9)]) < 4e-7


@pytest.mark.parametrize("dtype", ["float16", None])
def test_t5_that_was_loaded_in_float16(dtype, tmp_path):
    model = tiny_encoder("t5")
    model.save_pretrained(tmp_path)
    half = type(model).from_pretrained(tmp_path, dtype="float16")
    assert worst_error(from_huggingface(half, 2, 9, dtype), model, [(2, 9)]) < 5e-3


def test_a_t5_folder_keeps_its_residual_in_float32(tmp_path):
    """Its config still says that it has a decoder, as that of an encoder cut from a T5 does."""
    model = tiny_encoder("t5")
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    model.config.is_encoder_decoder = True
    model.save_pretrained(tmp_path)
    assert worst_error(from_huggingface(tmp_path, 2, 9), model, [(2, 9)]) < 5e-3

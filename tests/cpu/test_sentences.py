"""A sentence-transformers model is imported with every setting and module, or refused by name."""

import numpy as np
import torch

from tests.support import sentences
from tests.support.sentences import TEXTS
from tvm_cutlass_byoc.frontend.huggingface import import_module, load_model


def test_the_head_keeps_its_source_apart_from_the_weights(tmp_path):
    theirs = sentences.embedder(tmp_path).bfloat16().train()
    theirs.default_prompt_name = "query"
    module = load_model(theirs, "float32")
    _, params = import_module(module, 1, 8)
    found = module.sentence_head.encode_by_source(TEXTS)
    assert (theirs.training, theirs.dtype) == (True, torch.bfloat16)
    assert len(params) == len(list(theirs.parameters()))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, theirs.float().encode(TEXTS, prompt=""), atol=1e-6)

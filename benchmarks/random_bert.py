"""BERT with random weights, and requests for it. Every process that asks gets the same ones."""

import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

SIZES = {"large": (24, 1024), "base": (12, 768)}
VOCABULARY = 30522


def random_bert(size, layers=None):
    """Biases and gains are perturbed: at their initial 0 and 1, they would hide faults."""
    depth, width = SIZES[size]
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        num_hidden_layers=layers or depth,
        num_attention_heads=width // 64,
        intermediate_size=4 * width,
        use_cache=False,
    )
    with no_init_weights():
        model = transformers.BertModel(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        mean = float(name.endswith("LayerNorm.weight"))
        weight.normal_(mean, 0.02 if weight.ndim == 2 else 0.05, generator=generator)
    return model


def request(batch, seq, lengths=None):
    """Unless `lengths` are given, the last quarter of the last row is padding."""
    random = np.random.default_rng(0)
    if lengths is None:
        lengths = np.array([seq] * (batch - 1) + [seq - seq // 4])
    return {
        "input_ids": random.integers(0, VOCABULARY, (batch, seq)),
        "attention_mask": (np.arange(seq) < lengths[:, None]).astype("int64"),
        "token_type_ids": random.integers(0, 2, (batch, seq)),
    }

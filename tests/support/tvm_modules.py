"""Modules as TVM's own importers and `nn.Module` make them."""

import functools

import numpy as np
import torch
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op
from tvm.relax.frontend.torch import from_exported_program

from tvm_cutlass_byoc.frontend import from_torch
from zoo.models import perturb, tiny_model

BATCH, SEQ, WIDTH, HEAD = 2, 16, 128, 64


class HiddenStates(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False)[0]


@functools.cache
def encoder(family, key_heads=2):
    import transformers as hf

    if family == "bert":
        return HiddenStates(tiny_model(hidden=WIDTH)).eval()
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 256, "vocab_size": 100}
    heads = {"num_attention_heads": 2, "num_key_value_heads": key_heads}
    config = hf.LlamaConfig(num_hidden_layers=2, initializer_range=0.1, **sizes, **heads)
    return HiddenStates(perturb(hf.LlamaModel(config))).eval()


def ids():
    return torch.arange(BATCH * SEQ).reshape(BATCH, SEQ) % 50 + 2


def from_tvms_importer(module, *example, **settings):
    with torch.no_grad():
        return from_exported_program(torch.export.export(module, example), **settings)


def from_our_frontend(module):
    return from_torch(module, (ids(),), dtype="float16")


class Layer(nn.Module):
    """A decoder's layer with one head of keys, which may keep them in a cache."""

    def __init__(self, has_cache):
        self.norm, self.last_norm = (nn.RMSNorm(WIDTH, -1, bias=False) for _ in range(2))
        self.q, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(WIDTH, HEAD, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, 256, bias=False) for _ in range(2))
        self.down = nn.Linear(256, WIDTH, bias=False)
        if has_cache:
            self.keys, self.values = (nn.KVCache(64, [1, HEAD]) for _ in range(2))

    def forward(self, x):
        h, tokens = self.norm(x), x.shape[1]
        q, k, v = (op.reshape(f(h), (1, tokens, -1, HEAD)) for f in (self.q, self.k, self.v))
        if hasattr(self, "keys"):
            self.keys.append(op.squeeze(k, 0))
            self.values.append(op.squeeze(v, 0))
            k, v = (op.reshape(c.view(tokens), k.shape) for c in (self.keys, self.values))
        x += self.o(op.reshape(op.scaled_dot_product_attention(q, k, v), x.shape))
        h = self.last_norm(x)
        return x + self.down(op.silu(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    def __init__(self, has_cache=False, in_subroutines=False):
        kind = type("Layer", (Layer,), {"define_subroutine": in_subroutines})
        self.layers = nn.ModuleList([kind(has_cache) for _ in range(2)])

    def prefill(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def decode(self, x):
        return self.prefill(x)


def decoder(param_mode="plain", tokens="tokens", **settings):
    """Its module, and its weights under the names that `export_tvm` gives."""
    model = Decoder(**settings)
    model.to("float16")
    modes = {
        "param_mode": param_mode,
        "effect_mode": "plain" if settings.get("has_cache") else "none",
    }
    spec = {
        name: {"x": nn.spec.Tensor([1, count, WIDTH], "float16"), "$": modes}
        for name, count in {"prefill": tokens, "decode": 1}.items()
    }
    mod, named = model.export_tvm(spec)
    random = np.random.default_rng(0)
    draw = {1: lambda s: random.normal(1, 0.1, s), 2: lambda s: random.normal(0, s[1] ** -0.5, s)}
    return mod, {name: draw[p.ndim](tuple(p.shape)).astype("float16") for name, p in named}

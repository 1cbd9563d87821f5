"""BERT as a chain of cuBLASLt and cuDNN calls, fused as far as those libraries go."""

import copy

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tvm_cutlass_byoc.cli.bench.engines import in_cuda_graph


def add_and_norm(x, residual, gain, shift, epsilon):
    return functional.layer_norm(x + residual, gain.shape, gain, shift, epsilon)


def chain(model, inputs):
    """Seven launches a layer, since torch.compile makes each sum and norm one kernel."""
    embed, norm = torch.compile(model.embeddings), torch.compile(add_and_norm)
    layers = model.encoder.layer
    (batch, seq), heads = inputs["input_ids"].shape, model.config.num_attention_heads
    projections = [
        [
            torch.cat([getattr(p, name) for p in (a.query, a.key, a.value)])
            for name in ("weight", "bias")
        ]
        for a in (layer.attention.self for layer in layers)
    ]

    def output(block, x, residual):
        ending = block.LayerNorm
        return norm(block.dense(x), residual, ending.weight, ending.bias, ending.eps)

    @torch.no_grad()
    def run():
        h = embed(inputs["input_ids"], inputs["token_type_ids"]).flatten(0, 1)
        mask = torch.where(inputs["attention_mask"][:, None, None] == 1, 0, -torch.inf).to(h.dtype)
        for layer, projection in zip(layers, projections, strict=True):
            qkv = functional.linear(h, *projection).view(batch, seq, 3, heads, -1)
            attended = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), mask)
            h = output(layer.attention.output, attended.transpose(1, 2).reshape(h.shape), h)
            up = layer.intermediate.dense
            # cuBLASLt's own GELU, which is the cheaper tanh form.
            inner = torch._addmm_activation(up.bias, h, up.weight.T, use_gelu=True)
            h = output(layer.output, inner, h)
        hidden = h.view(batch, seq, -1)
        return hidden, model.pooler(hidden)

    return run


def hand_fused(model, inputs):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return in_cuda_graph(chain(copy.deepcopy(model).half(), inputs))

"""BERT on cuBLASLt, with cuDNN's attention or flash attention, fused as far as those go."""

import copy

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from tvm_cutlass_byoc.cli.bench.engines import in_cuda_graph


def add_and_norm(x, residual, gain, shift, epsilon):
    return functional.layer_norm(x + residual, gain.shape, gain, shift, epsilon)


def encoder(model):
    """Seven launches a layer, since torch.compile makes each sum and norm one kernel."""
    norm, layers = torch.compile(add_and_norm), model.encoder.layer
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

    def run(h, attend):
        """`h` has a row for each token. `attend` takes [token, Q or K or V, head, feature]."""
        for layer, projection in zip(layers, projections, strict=True):
            qkv = functional.linear(h, *projection)
            attended = attend(qkv.view(len(h), 3, model.config.num_attention_heads, -1))
            h = output(layer.attention.output, attended.reshape(h.shape), h)
            up = layer.intermediate.dense
            # cuBLASLt's own GELU, which is the cheaper tanh form.
            inner = torch._addmm_activation(up.bias, h, up.weight.T, use_gelu=True)
            h = output(layer.output, inner, h)
        return h

    return run


def hand_fused(model, inputs):
    model, shape = copy.deepcopy(model).half(), inputs["input_ids"].shape
    embed, encode = torch.compile(model.embeddings), encoder(model)

    @torch.no_grad()
    def run():
        h = embed(inputs["input_ids"], inputs["token_type_ids"]).flatten(0, 1)
        mask = torch.where(inputs["attention_mask"][:, None, None] == 1, 0, -torch.inf).to(h.dtype)

        def attend(qkv):
            by_head = qkv.unflatten(0, shape).permute(2, 0, 3, 1, 4)
            return functional.scaled_dot_product_attention(*by_head, mask).transpose(1, 2)

        hidden = encode(h, attend).unflatten(0, shape)
        return hidden, model.pooler(hidden)

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return in_cuda_graph(run)


def unpadded_chain(model, inputs):
    """As embedding servers run it. Its inputs are packed beforehand, and its tokens stay packed."""
    model, kept = copy.deepcopy(model).half(), inputs["attention_mask"].bool()
    embed, encode = torch.compile(model.embeddings), encoder(model)
    by_token = inputs["input_ids"], inputs["token_type_ids"], kept.cumsum(1) - 1
    packed, lengths = [each[kept][None] for each in by_token], kept.sum(1)
    starts, longest = functional.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())

    def attend(qkv):
        return varlen_attn(*qkv.unbind(1), starts, starts, longest, longest)

    @torch.no_grad()
    def run():
        hidden = encode(embed(*packed)[0], attend)
        return hidden, model.pooler(hidden[starts[:-1], None])

    return in_cuda_graph(run)

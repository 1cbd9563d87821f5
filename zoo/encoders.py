"""Today's encoders with random weights, at the sizes of their best-known checkpoints."""

import torch
import transformers as hf
from transformers.initialization import no_init_weights
from transformers.models.whisper.modeling_whisper import WhisperEncoder


def _sizes(layers, width, inner, heads, vocabulary, **others):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
        "pad_token_id": 0,
        **others,
    }


_NO_TOKENS = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"))
_DEBERTA = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 256,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
}
_GEMMA = {"use_bidirectional_attention": True, "sliding_window": 512}
_T5 = {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 12}
_WHISPER = {
    "d_model": 768,
    "encoder_layers": 12,
    "encoder_attention_heads": 12,
    "encoder_ffn_dim": 3072,
}

CHECKPOINTS = {
    "modernbert": (hf.ModernBertModel, _sizes(22, 768, 1152, 12, 50368, **_NO_TOKENS)),
    "nomic": (hf.NomicBertModel, _sizes(12, 768, 3072, 12, 30528)),
    "qwen3": (hf.Qwen3Model, _sizes(28, 1024, 3072, 16, 151669, num_key_value_heads=8)),
    "gemma": (
        hf.Gemma3TextModel,
        _sizes(24, 768, 1152, 3, 262144, num_key_value_heads=1, **_GEMMA),
    ),
    "deberta": (hf.DebertaV2Model, _sizes(12, 768, 3072, 12, 128100, **_DEBERTA)),
    "llama": (hf.LlamaModel, _sizes(30, 576, 1536, 9, 49152, num_key_value_heads=3)),
    "bert": (hf.BertModel, _sizes(12, 768, 3072, 12, 30522)),
    "bert-large": (hf.BertModel, _sizes(24, 1024, 4096, 16, 30522)),
    "minilm": (hf.BertModel, _sizes(6, 384, 1536, 12, 30522)),
    "t5": (hf.T5EncoderModel, _T5 | {"feed_forward_proj": "gated-gelu"}),
    "dinov2": (hf.Dinov2Model, {}),
    "swin": (hf.SwinModel, {}),
    "resnet": (hf.ResNetModel, {"image_size": 224}),
    "convnext": (hf.ConvNextModel, {}),
    "mobilenet": (hf.MobileNetV2Model, {}),
    "whisper": (WhisperEncoder, _WHISPER),
}


def random_encoder(name, **overrides):
    """Every process gets the same weights. No bias is zero and no gain is one, so faults show."""
    kind, settings = CHECKPOINTS[name]
    with no_init_weights():
        model = kind(kind.config_class(**settings | overrides, use_cache=False))
    generator = torch.Generator().manual_seed(0)
    for weight in model.eval().requires_grad_(False).parameters():
        if weight.ndim > 1:
            # Through a batch norm, a convolution must keep its activations' size by itself.
            has_batch_norms = name in ("resnet", "mobilenet")
            spread = weight[0].numel() ** -0.5 if has_batch_norms else 0.02
            weight.normal_(0, spread, generator=generator)
    for path, weight in model.named_parameters():
        if weight.ndim == 1:
            # Gemma stores its gains less one.
            is_gain = not path.endswith("bias") and name != "gemma"
            weight.normal_(float(is_gain), 0.05, generator=generator)
    for path, buffer in model.named_buffers():
        if "running" in path:
            buffer.normal_(float(path.endswith("var")), 0.1, generator=generator)
    return model

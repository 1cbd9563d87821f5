"""Tiny random HuggingFace models, and inputs for them."""

import numpy as np
import torch
import transformers as hf

VOCABULARY = 120
PAD = 1  # RoBERTa and MPNet read it in the ids.

# Each family's model, and what its configuration needs beyond the common sizes.
FAMILIES = {
    "bert": (hf.BertModel, {}),
    "bert-classifier": (hf.BertForSequenceClassification, {"num_labels": 3}),
    "bert-tagger": (hf.BertForTokenClassification, {"num_labels": 9}),
    "bert-answers": (hf.BertForQuestionAnswering, {}),
    "bert-masked-lm": (hf.BertForMaskedLM, {}),
    "bert-next-sentence": (hf.BertForNextSentencePrediction, {}),
    "bert-choice": (hf.BertForMultipleChoice, {}),
    "bert-eager": (hf.BertModel, {"attn_implementation": "eager"}),
    "minilm": (hf.BertModel, {"num_attention_heads": 4}),
    "roberta": (hf.RobertaModel, {"type_vocab_size": 1}),
    "xlm-roberta": (hf.XLMRobertaForSequenceClassification, {"type_vocab_size": 1}),
    "distilbert": (hf.DistilBertForSequenceClassification, {}),
    "mpnet": (hf.MPNetModel, {}),
    "electra": (hf.ElectraModel, {"embedding_size": 64}),
    "albert": (hf.AlbertModel, {"embedding_size": 64}),
    "vit": (hf.ViTForImageClassification, {"image_size": 56, "patch_size": 4}),
    "gpt2": (hf.GPT2LMHeadModel, {"bos_token_id": 0, "eos_token_id": 0}),
}
# These have layers of another build than BERT's.
OTHER_FAMILIES = {
    "t5": (hf.T5EncoderModel, {"d_ff": 128, "d_kv": 32, "feed_forward_proj": "gated-gelu"}),
}
_ROUTED = {"num_key_value_heads": 2, "num_experts_per_tok": 2, "bos_token_id": 0, "eos_token_id": 0}
MIXTURES = {
    "qwen3-moe": (
        hf.Qwen3MoeModel,
        {**_ROUTED, "num_experts": 8, "moe_intermediate_size": 48, "norm_topk_prob": True},
    ),
    "mixtral": (hf.MixtralModel, {**_ROUTED, "num_local_experts": 4}),
    "phimoe": (hf.PhimoeModel, {**_ROUTED, "num_local_experts": 4}),
    # Its experts have biases, and transposed matrices whose gates are every other column.
    "gpt-oss": (hf.GptOssModel, {**_ROUTED, "num_local_experts": 4, "head_dim": 16}),
    # It has a shared expert beside the routed ones.
    "qwen2-moe": (
        hf.Qwen2MoeModel,
        {
            **_ROUTED,
            "num_experts": 6,
            "moe_intermediate_size": 48,
            "shared_expert_intermediate_size": 64,
        },
    ),
}


def tiny_model(family="bert", *, hidden=32, layers=2, heads=2, seed=0, **overrides):
    """A model in fp32 and eval mode. No bias is zero and no gain is one, so faults show."""
    model_class, extras = (FAMILIES | OTHER_FAMILIES | MIXTURES)[family]
    settings = {
        "vocab_size": VOCABULARY,
        "pad_token_id": PAD,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "hidden_dim" if family == "distilbert" else "intermediate_size": 4 * hidden,
        # Wide enough that attention is far from uniform.
        "initializer_range": hidden**-0.5,
    }
    torch.manual_seed(seed)
    return perturb(model_class(model_class.config_class(**settings | extras | overrides)))


def perturb(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def sample_inputs(model, batch, seq, seed=0):
    """NumPy inputs by name, in the order of `from_huggingface`. Later rows are padded."""
    config, random = model.config, np.random.default_rng(seed)
    if model.main_input_name == "pixel_values":
        shape = (batch, config.num_channels, config.image_size, config.image_size)
        return {"pixel_values": random.standard_normal(shape, dtype="float32")}
    if model.main_input_name == "input_features":
        shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": random.standard_normal(shape, dtype="float32")}
    is_choice = type(model).__name__.endswith("ForMultipleChoice")
    shape = (batch, 2, seq) if is_choice else (batch, seq)
    lengths = np.linspace(seq, (seq + 1) // 2, np.prod(shape[:-1]), dtype=int)
    mask = (np.arange(seq) < lengths[:, None]).reshape(shape).astype("int64")
    ids = np.where(
        mask, random.integers(PAD + 1, config.vocab_size, shape), config.pad_token_id or 0
    )
    inputs = {"input_ids": ids, "attention_mask": mask}
    if getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = random.integers(0, 2, shape)
    return inputs


def run_torch(model, inputs):
    """The model's tensor outputs by name, as fp32 NumPy arrays."""
    tensors = {name: torch.from_numpy(value).to(model.device) for name, value in inputs.items()}
    tensors = {k: v.to(model.dtype) if v.is_floating_point() else v for k, v in tensors.items()}
    with torch.no_grad():
        outputs = model(**tensors)
    return {k: v.float().cpu().numpy() for k, v in outputs.items() if torch.is_tensor(v)}


def relative_error(found, expected):
    """In the L2 norm. NaN anywhere gives NaN, which fails every comparison."""
    found, expected = np.asarray(found, "float64"), np.asarray(expected, "float64")
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1)

"""The calls that people make reach a build, whole or at its towers, with the plain results."""

import pytest
import sentence_transformers as st
import torch
import transformers as hf

from tests.support import models, sentences
from tvm_cutlass_byoc import call_stats, optimize

LAYER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
SEQ2SEQ = {"d_model": 32, "vocab_size": 40} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
}


@pytest.fixture
def make(device):
    def make(kind, config):
        torch.manual_seed(0)
        plain = models.perturb(kind(config)).to(device).eval().requires_grad_(False)
        return plain, optimize(plain, batch=4, seq=16)

    return make


def tokens(device, *shape, last=None):
    ids = torch.randint(5, 30, shape, device=device)
    ids[:, -1] = last or ids[:, -1]
    return ids


def assert_close(found, expected):
    assert models.relative_error(found.cpu(), expected.cpu()) < 5e-3


def assert_all_compiled(model, calls, builds=1):
    stats = call_stats(model)
    assert (stats.compiled, stats.builds, stats.in_pytorch) == (calls, builds, {})


def test_clips_features_come_from_its_towers(make, device):
    text = LAYER | {"vocab_size": 40, "bos_token_id": 38, "eos_token_id": 39}
    config = hf.CLIPConfig(
        text_config=text, vision_config=LAYER | {"image_size": 32, "patch_size": 8}
    )
    plain, fast = make(hf.CLIPModel, config)
    for count in (2, 1):
        ids, pixels = (
            tokens(device, count, 5 + count, last=39),
            torch.randn(count, 3, 32, 32).to(device),
        )
        assert_close(*(each.get_text_features(ids).pooler_output for each in (fast, plain)))
        assert_close(*(each.get_image_features(pixels).pooler_output for each in (fast, plain)))
    assert_all_compiled(fast, 4, builds=2)


def test_a_causal_reranker(device, tmp_path):
    config = hf.Qwen3Config(
        **LAYER, vocab_size=len(sentences.WORDS) + 2, num_key_value_heads=1, head_dim=16
    )
    models.perturb(hf.Qwen3ForCausalLM(config)).save_pretrained(tmp_path)
    words = {word: number for number, word in enumerate([*sentences.WORDS, "yes", "no"])}
    hf.BertTokenizer(words, model_input_names=["input_ids", "attention_mask"]).save_pretrained(
        tmp_path
    )
    plain = st.CrossEncoder(str(tmp_path), max_length=32, device=device)
    fast, pairs = (
        optimize(plain, batch=8),
        list(zip(sentences.TEXTS, sentences.TEXTS[::-1], strict=True)),
    )
    assert_close(*(each.predict(pairs, convert_to_tensor=True) for each in (fast, plain)))
    assert_all_compiled(fast, 1)


def test_a_decoder_generates_compiled_with_no_cache_and_still_gives_one(make, device):
    config = hf.GPT2Config(
        n_embd=32, n_layer=1, n_head=2, vocab_size=40, bos_token_id=0, eos_token_id=0
    )
    plain, fast = make(hf.GPT2LMHeadModel, config)
    ids, settings = (
        tokens(device, 2, 5),
        {"max_new_tokens": 4, "min_new_tokens": 4, "use_cache": False},
    )
    assert torch.equal(fast.generate(ids, **settings), plain.generate(ids, **settings))
    assert_all_compiled(fast, 4)
    cache = fast(ids[:, :4]).past_key_values
    with pytest.warns(UserWarning, match="past_key_values"):
        assert_close(fast(ids[:, 4:], past_key_values=cache).logits, plain(ids).logits[:, 4:])


def test_whispers_generate_reaches_its_encoder(make, device):
    ends = dict.fromkeys(
        ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1
    )
    sizes = {"num_mel_bins": 8, "max_source_positions": 16, "max_target_positions": 24}
    config = hf.WhisperConfig(**SEQ2SEQ, **ends, **sizes, begin_suppress_tokens=None)
    plain, fast = make(hf.WhisperForConditionalGeneration, config)
    sound = torch.randn(2, 8, 32, device=device)
    with pytest.warns(UserWarning, match="PyTorch runs"):
        assert torch.equal(*(each.generate(sound, max_new_tokens=3) for each in (fast, plain)))
    assert_all_compiled(fast.model.encoder, 1)
    before, ids = call_stats(fast).compiled, tokens(device, 2, 5)
    assert_close(*(each(sound, decoder_input_ids=ids).logits for each in (fast, plain)))
    assert call_stats(fast).compiled == before + 1


def test_t5_with_its_decoder(make, device):
    config = hf.T5Config(vocab_size=40, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    plain, fast = make(hf.T5ForConditionalGeneration, config)
    for lengths in ((7, 4), (3, 9)):
        ids, decoded = (tokens(device, 2, each) for each in lengths)
        assert_close(*(each(ids, decoder_input_ids=decoded).logits for each in (fast, plain)))
    assert_all_compiled(fast, 2)


@pytest.mark.filterwarnings("ignore:PyTorch runs this call of BartForSequenceClassification")
def test_barts_classifier(make, device):
    plain, fast = make(hf.BartForSequenceClassification, hf.BartConfig(**SEQ2SEQ))
    for shape in ((2, 7), (3, 5)):
        ids = tokens(device, *shape, last=2)
        assert_close(fast(ids).logits, plain(ids).logits)
    assert call_stats(fast).compiled == 2


def test_detr_takes_its_processors_mask(make, device):
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_indices=[2]
    )
    config = hf.DetrConfig(backbone_config=backbone, num_queries=4, **SEQ2SEQ)
    plain, fast = make(hf.DetrForObjectDetection, config)
    pixels, mask = (
        torch.randn(2, 3, 40, 53, device=device),
        torch.ones(2, 40, 53, device=device).long(),
    )
    mask[1, :, 30:] = 0
    found, expected = (each(pixel_values=pixels, pixel_mask=mask) for each in (fast, plain))
    assert_close(found.logits, expected.logits)
    assert_close(found.pred_boxes, expected.pred_boxes)
    assert_all_compiled(fast, 1)

"""Tiny random sentence-transformers models, and texts for them."""

import sentence_transformers as st
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

from tests.support.models import tiny_model

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz,.:漢字é"]
LONGEST = 24
TEXTS = ["a b c", "", "  Z , é\t", "漢字 🙂 مرحبا", "q " * 500, "[SEP] x", "d e f g h i j k l m n"]


def save_transformer(folder, family="bert", **settings):
    tiny_model(family, **{"layers": 1} | settings).save_pretrained(folder)
    transformers.BertTokenizer({word: n for n, word in enumerate(WORDS)}).save_pretrained(folder)
    return str(folder)


def embedder(folder, mode="mean", include_prompt=True, has_dense=True, **settings):
    torch.manual_seed(0)
    base = save_transformer(folder / "base", **settings)
    transformer = modules.Transformer(base, max_seq_length=LONGEST)
    layers = [transformer, modules.Pooling(32, mode, include_prompt=include_prompt)]
    layers += [modules.Dense(32, 16), modules.Normalize()] * has_dense
    prompts = {"query": "q : ", "document": "d o c : "}
    model = st.SentenceTransformer(modules=layers, prompts=prompts, device="cpu")
    model.save(str(folder / "checkpoint"), create_model_card=False)
    return model

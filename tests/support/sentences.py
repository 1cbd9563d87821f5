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


def awkward_columns(count):
    """Arrow columns that would not survive a trip through NumPy or pandas."""
    import pyarrow as pa

    pairs = {
        "large": ([2**53 + 1, None], pa.int64()),
        "time": ([1_700_000_000_000_000_001, None], pa.timestamp("ns", "Europe/Paris")),
        "map": ([[("a", 1)], []], pa.map_(pa.string(), pa.int32())),
        "code": (["007", None], pa.large_string()),
    }
    return {name: pa.array((two * count)[:count], kind) for name, (two, kind) in pairs.items()}

"""What a `CrossEncoder` adds to a classifier: a tokenizer for pairs, prompts and an activation."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ...runtime.text import reranking
from ...runtime.text.reranking import RerankingConfig
from ...runtime.text.tokens import Tokenizer
from .sentences import PROBES, Unsupported, require_known_modules, text_settings, tokenizes_alike

_PAIRS = list(zip(PROBES, reversed(PROBES), strict=True))
# sentence-transformers leaves one of these in the config.json of a CrossEncoder.
_MARKS = ("sbert_ce_default_activation_function", "sentence_transformers")


def looks_like_reranker(module: Any) -> bool:
    is_marked = any(hasattr(module.config, name) for name in _MARKS)
    is_classifier = type(module).__name__.endswith("ForSequenceClassification")
    return is_classifier and (is_marked or module.config.num_labels == 1)


@dataclass(frozen=True)
class RerankingHead:
    config: RerankingConfig
    definition: str  # The text of its tokenizer.json.

    @classmethod
    def of(cls, model: Any) -> "RerankingHead":
        """`model` is a CrossEncoder on the CPU that nobody else uses."""
        require_known_modules(model, "CrossEncoder", later=[])
        found = text_settings(model)
        if found.output_path != (reranking.OUTPUT,):
            raise Unsupported(f"its scores are not its transformer's {reranking.OUTPUT}")
        activation = type(model.activation_fn or torch.nn.Identity())
        is_torchs = activation is getattr(torch.nn, activation.__name__, None)
        if not (is_torchs and activation.__name__ in reranking.ACTIVATIONS):
            raise Unsupported(f"its activation is a {activation.__name__}")
        config = RerankingConfig(
            found.tokenizer, found.prompts, model.default_prompt_name, activation.__name__
        )
        ours = Tokenizer(found.definition, found.tokenizer)
        if not tokenizes_alike(model[0], ours, _PAIRS):
            raise Unsupported("its pairs are not tokenized by its tokenizer.json alone")
        _require_padding_to_be_ignored(model[0].auto_model.float().eval(), ours, model[0].tokenizer)
        return cls(config, found.definition)

    def files(self, cuts_at_seq: bool) -> dict[str, bytes]:
        return replace(self.config, cuts_at_seq=cuts_at_seq).files(self.definition)


def _require_padding_to_be_ignored(module: Any, ours: Tokenizer, theirs: Any) -> None:
    """Batches are padded on the right, where a head such as XLNet's looks for the last token."""
    tokens = ours([("a", "b")])

    def logits(padding: int) -> np.ndarray:
        inputs = tokens.padded(int(tokens.lengths[0]) + padding)
        named = {name: torch.from_numpy(inputs[name]).long() for name in theirs.model_input_names}
        with torch.no_grad():
            return module(**named).logits.numpy()

    if not np.allclose(logits(0), logits(3), rtol=1e-3, atol=1e-4):
        raise Unsupported("padding on the right changes its scores")

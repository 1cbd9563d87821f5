"""Scores for pairs of texts, by a model that was compiled from a `CrossEncoder`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import CutlassError
from .encoder import Run, TextConfig, TextEncoder

OUTPUT = "logits"
HEAD = "reranking_head"  # The attribute of a loaded transformer that holds its config.
# Each has the name of its class in torch.nn.
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda x: x,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
}


@dataclass(frozen=True)
class RerankingConfig(TextConfig):
    version, folder, output = 1, "reranking", OUTPUT

    activation: str

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"its activation {self.activation} is not implemented")


class Reranker(TextEncoder[RerankingConfig]):
    kind = RerankingConfig
    lack = (
        f"does not score pairs of texts: it needs the output {OUTPUT}, and the files in "
        "reranking/. Compile it from a CrossEncoder, as in from_huggingface(CrossEncoder(name))."
    )

    def scores(self, run: Run, pairs: Any, prompt: str, apply_softmax: bool = False) -> np.ndarray:
        """A score for each pair, or a row of them if the model has several labels."""
        if isinstance(pairs, str | Mapping) or not np.iterable(pairs):
            raise CutlassError(
                f"The pairs are a {type(pairs).__name__}. Pass a list of (query, text) pairs."
            )
        pairs = pairs.tolist() if isinstance(pairs, np.ndarray) else pairs
        is_lone = isinstance(pairs, list | tuple) and pairs and isinstance(pairs[0], str)
        logits = self.rows(run, [pairs] if is_lone else pairs, prompt)
        scores = ACTIVATIONS[self._config.activation](logits)
        if apply_softmax:
            scores = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        scores = scores[:, 0] if self.width == 1 else scores
        return scores[0] if is_lone else scores

    def ranking(
        self, run: Run, query: str, documents: Iterable[str], prompt: str, top_k: int | None
    ) -> list[dict[str, Any]]:
        """The best document is first, and equal ones keep their order."""
        if self.width != 1:
            raise CutlassError(
                f"This model has {self.width} labels, so it ranks by none. Use predict."
            )
        if isinstance(documents, str | Mapping) or not np.iterable(documents):
            raise CutlassError(
                f"The documents are a {type(documents).__name__}. Pass a list of strings."
            )
        if top_k is not None and not (isinstance(top_k, int | np.integer) and top_k >= 0):
            raise CutlassError(f"top_k is {top_k!r}. Pass how many documents to keep.")
        pairs = [(query, text) for text in documents]
        scores = self.scores(run, pairs, prompt)
        best = (-scores).argsort(kind="stable")[:top_k].tolist()
        return [{"corpus_id": n, "score": float(scores[n]), "text": pairs[n][1]} for n in best]

    def _checked(self, pair: Any) -> tuple[str, ...]:
        if not (isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2):
            raise CutlassError(f"{pair!r:.60} is not a pair. Pass (query, text) pairs.")
        return tuple(map(super()._checked, pair))

    def _characters(self, pair: Any) -> int:
        return sum(map(len, pair))

    def _prompted(self, pairs: Sequence[Any], prompt: str) -> Sequence[Any]:
        return [(prompt + query, text) for query, text in pairs]

"""Texts to vectors, by a model that was compiled from a sentence-transformers checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import CutlassError
from .encoder import TextConfig, TextEncoder

OUTPUT = "sentence_embedding"
HEAD = "sentence_head"  # The names of the weights that follow the pooling start with this.


@dataclass(frozen=True)
class EmbeddingConfig(TextConfig):
    version, folder, output = 2, "embedding", OUTPUT

    pools_prompt: bool
    is_truncated: bool = True


class Embedder(TextEncoder[EmbeddingConfig]):
    kind = EmbeddingConfig
    lack = (
        f"does not embed texts: it needs the output {OUTPUT}, and the files in embedding/. "
        "Compile a sentence-transformers checkpoint into it."
    )

    def kept_width(self, truncate_dim: Any) -> int:
        """How many of a vector's first values `truncate_dim` keeps."""
        if truncate_dim is None:
            return self.width
        if not isinstance(truncate_dim, int | np.integer) or truncate_dim < 1:
            raise CutlassError(f"truncate_dim is {truncate_dim!r}. Pass a positive integer.")
        if truncate_dim > self.width and self._config.is_truncated:
            raise CutlassError(
                f"truncate_dim is {truncate_dim}, but this build computes {self.width} values. "
                "Pass at most that, or compile the model with no truncate_dim of its own."
            )
        return min(int(truncate_dim), self.width)

    def _each(self, texts: Iterable[Any]) -> Iterable[str]:
        return super()._each(_column(texts))

    def _unpooled(self, prompt: str) -> int:
        if not prompt or self._config.pools_prompt:
            return 0
        return self._tokenizers[self._config.max_length()].length_of_prompt(prompt)


def _column(texts: Any) -> Iterable[Any]:
    """The texts in a container. A table or a dict would iterate over the names of its columns."""
    if isinstance(texts, Mapping):
        raise CutlassError(
            f"The texts are a {type(texts).__name__}. Pass a string or a list of them, such as "
            'texts["text"].'
        )
    # Arrow's tables and datasets have the first, and pandas' and Polars' the second.
    if attribute := next((x for x in ("column_names", "columns") if hasattr(type(texts), x)), None):
        if len(names := list(getattr(texts, attribute))) != 1:
            raise CutlassError(f"The texts are a table with the columns {names}. Pass one of them.")
        texts = texts[names[0]]
    if not np.iterable(texts):
        return [texts]
    return texts.to_pylist() if hasattr(texts, "to_pylist") else texts

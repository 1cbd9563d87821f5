"""Finds the tokenizer that was saved with a model."""

from pathlib import Path
from typing import Any

import transformers


def load_tokenizer(model: str | Path, **hub: Any) -> Any:
    return transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False, **hub)


def tokenizer_of(model: str, **hub: Any) -> Any:
    """None if the model, a folder or a name on the hub, has none."""
    try:
        folder = Path(model).expanduser()
        tokenizer = load_tokenizer(folder if folder.exists() else model, **hub)
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # Where it finds no vocabulary, transformers makes one of the special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None

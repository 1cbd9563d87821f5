"""Finds the tokenizer that was saved with a model."""

from pathlib import Path
from typing import Any

import transformers

from .checkpoints import Checkpoint


def load_tokenizer(model: str | Path, **hub: Any) -> Any:
    return transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False, **hub)


def tokenizer_of(model: str, **hub: Any) -> Any:
    """None if the model, a folder or a name on the hub, has none."""
    folder = Path(model).expanduser()
    checkpoint = Checkpoint(str(folder) if folder.exists() else model, hub)
    with checkpoint.loading():
        if not hub.get("local_files_only"):
            checkpoint.fetch_tokenizer()
        try:
            tokenizer = load_tokenizer(checkpoint.name, **hub)
        except (OSError, ValueError, TypeError, ImportError):
            return None
    # Where it finds no vocabulary, transformers makes one of the special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None

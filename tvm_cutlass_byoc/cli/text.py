"""Turns sentences into the inputs of a compiled HuggingFace model."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import frontend
from ..errors import CutlassError
from ..runtime.manifest import TOKENIZER, Manifest


def tokenizer_of(model: str, **hub: str) -> Any:
    """None if the model has none."""
    try:
        folder = Path(model).expanduser()
        tokenizer = _load(folder if folder.exists() else model, **hub)
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # Where it finds no vocabulary, transformers makes one of the special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None


def tokenizer_files(model: str, **hub: str) -> dict[str, bytes]:
    """The model's tokenizer by its paths in a compiled folder, or nothing if it has none."""
    if not (tokenizer := tokenizer_of(model, **hub)):
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(Path(scratch, TOKENIZER))
        saved = filter(Path.is_file, Path(scratch).rglob("*"))
        return {str(path.relative_to(scratch)): path.read_bytes() for path in saved}


def tokenize(texts: Sequence[str], folder: Path, manifest: Manifest) -> dict[str, Any]:
    """With the folder's own tokenizer. Never truncates."""
    if not any(map(Path.is_file, folder.glob(f"{TOKENIZER}/*"))):
        raise CutlassError(
            "This model has no tokenizer. Compile a HuggingFace model that has one with "
            "`tvm-cutlass compile`, or pass --inputs."
        )
    try:
        tokenizer = _load(folder / TOKENIZER)
    except (OSError, ValueError) as error:
        raise CutlassError(f"Cannot read the tokenizer in {folder / TOKENIZER}: {error}") from None
    return encode(tokenizer, texts, manifest)


def encode(
    tokenizer: Any, texts: Sequence[str], manifest: Manifest, cut: int | None = None
) -> dict[str, Any]:
    """Pads up to the smallest batch and sequence that the build takes. `cut` is the most tokens."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch, *_, seq = manifest.smallest_shapes()[0]
    rows = [*texts, *[texts[-1]] * (batch - len(texts))]
    longest = max(seq, *map(len, tokenizer(rows)["input_ids"]))
    encoded = tokenizer(
        rows,
        padding="max_length",
        max_length=min(longest, cut or longest),
        truncation=bool(cut),
        return_token_type_ids=True,
        return_tensors="np",
    )
    return {spec.name: encoded[spec.name] for spec in manifest.inputs if spec.name in encoded}


def _load(model: str | Path, **hub: str) -> Any:
    frontend._require_extra("huggingface", "transformers")
    import transformers

    return transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False, **hub)

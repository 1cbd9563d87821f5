"""Turns sentences into the inputs of a compiled HuggingFace model."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import frontend
from ..errors import CutlassError
from ..runtime.manifest import TOKENIZER, Manifest
from .corpus import Corpus


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """A tokenizer by its paths in a compiled folder."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(Path(scratch, TOKENIZER))
        saved = filter(Path.is_file, Path(scratch).rglob("*"))
        return {str(path.relative_to(scratch)): path.read_bytes() for path in saved}


def tokenize(texts: Sequence[str], folder: Path, manifest: Manifest) -> dict[str, Any]:
    """With the model's own tokenizer. Only an embedding model's or a reranker's truncates."""
    from ..runtime.text.embedding import Embedder
    from ..runtime.text.reranking import Reranker

    for encoder in (Embedder, Reranker):
        if own := encoder.kind.read_files(folder, manifest):
            return encoder(folder, manifest, own).inputs_of(texts)
    files = [folder / name for name in manifest.tokenizer or ()]
    if manifest.tokenizer is None:
        files = list(filter(Path.is_file, folder.glob(f"{TOKENIZER}/*")))
    if not files:
        raise CutlassError(
            "This model has no tokenizer. Compile a HuggingFace model that has one with "
            "`tvm-cutlass compile`, or pass --inputs."
        )
    frontend._require_extra("huggingface", "torch", "transformers")
    from ..frontend.huggingface.tokenizing import load_tokenizer

    try:
        # Any other file there is an earlier model's or the user's, and transformers would read it.
        with tempfile.TemporaryDirectory() as scratch:
            for file in (each for each in files if each.parent.name == TOKENIZER):
                shutil.copy(file, scratch)
            tokenizer = load_tokenizer(scratch)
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


def texts_of(corpus: Corpus) -> Iterator[str]:
    if corpus.format == "parquet":
        from . import parquet

        return parquet.texts(corpus)
    return (text for text, _ in corpus.rows())

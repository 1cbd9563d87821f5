"""`--calibration`: a file of typical inputs, from which a build in fp8 takes its scales."""

import argparse
import itertools
from pathlib import Path
from typing import Any

from ..errors import CutlassError
from . import arrays, corpus, source, text
from .text import texts_of

_MOST_TEXTS, _TEXTS_A_BATCH = 128, 8  # Few, since the CPU runs them.


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help=f"for --quantize: texts as for embed, of which {_MOST_TEXTS} are read; or inputs.npz",
    )
    corpus.add_arguments(parser)


def read(arguments: argparse.Namespace) -> dict[str, Any] | list[str] | None:
    """Before the model is imported, so that a slip costs no time."""
    from ..backend.manifest.samples import require_use
    from ..options import Options

    require_use(path := arguments.calibration, Options.parse(source.build_options(arguments)))
    if path is None:
        return None
    if path.suffix.lower() == ".npz":
        return arrays.read(path)
    typical = corpus.Corpus.named(path, arguments)
    if not (texts := list(itertools.islice(filter(str.strip, texts_of(typical)), _MOST_TEXTS))):
        raise CutlassError(f"{typical.name} holds no text. Put some typical texts in it.")
    return texts


def batches(
    given: dict[str, Any] | list[str] | None,
    arguments: argparse.Namespace,
    model: source.ImportedModel,
) -> list[dict[str, Any]] | None:
    from ..backend.manifest import signature

    if not isinstance(given, list):
        return None if given is None else [given]
    if not (tokenizer := model.takes_text and source.tokenizer_of(model, arguments)):
        raise CutlassError("This model has no tokenizer. Give --calibration an .npz of its inputs.")
    manifest = signature.describe(model.mod["main"], model.params, 0)
    (fewest, *_), (most, *_, longest) = manifest.smallest_shapes()[0], manifest.largest_shapes()[0]
    count = max(min(_TEXTS_A_BATCH, most), fewest)
    groups = (given[first : first + count] for first in range(0, len(given), count))
    return [text.encode(tokenizer, each, manifest, longest) for each in groups]

"""Embed each text of a corpus, with a model compiled from a sentence-transformers checkpoint."""

import argparse
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..errors import CutlassError
from . import arrays, corpus
from .text import texts_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a compiled model")
    parser.add_argument(
        "texts", type=Path, metavar="FILE", help="it may be gzipped; - is the standard input"
    )
    corpus.add_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="an .npy file; or a .parquet file, which keeps the corpus's columns",
    )
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt-name", metavar="NAME", help="one of the model's, such as query")
    prompts.add_argument("--prompt", metavar="TEXT", help="what to put before each text")


def run(arguments: argparse.Namespace) -> None:
    from ..runtime.model import load

    source = corpus.Corpus.named(arguments.texts, arguments)
    output = arguments.output.expanduser()
    _require_output(output, Path("/dev/stdin") if source.path == corpus.STDIN else source.path)
    model = load(arguments.folder)
    prompt = model._embedder.prompt(arguments.prompt_name, arguments.prompt)
    with tqdm(unit=" texts", disable=None) as progress:

        def counted(vectors: Any) -> Any:
            progress.update(len(vectors))
            return vectors

        if corpus.format_of(output) == "parquet":
            from .parquet import write

            count, width = write(source, lambda x: counted(model.encode(x, prompt=prompt)), output)
        else:
            chunks = model._embedder.stream(model._embed, texts_of(source), prompt)
            count, width = arrays.write_rows(map(counted, chunks), output)
    print(f"Wrote {count} vectors of {width} values to {output}.")


def _require_output(output: Path, source: Path) -> None:
    if output.exists() and source.exists() and output.samefile(source):
        raise CutlassError(f"{output} holds the texts. Choose another file for the vectors.")
    if corpus.format_of(output) not in ("lines", "parquet") or output.suffix.lower() == ".gz":
        raise CutlassError(f"Cannot write vectors as {output.name}. Name an .npy or .parquet file.")

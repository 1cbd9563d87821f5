"""Embed each line of a text file, with a model compiled from a sentence-transformers checkpoint."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from ..errors import CutlassError
from . import arrays, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a compiled model")
    parser.add_argument("texts", type=Path, metavar="FILE", help="UTF-8, with one text a line")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.npy")
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt-name", metavar="NAME", help="one of the model's, such as query")
    prompts.add_argument("--prompt", metavar="TEXT", help="what to put before each text")


def run(arguments: argparse.Namespace) -> None:
    from ..runtime.model import load

    source, output = arguments.texts.expanduser(), arguments.output.expanduser()
    size = source.stat().st_size
    if output.exists() and output.samefile(source):
        raise CutlassError(f"{output} holds the texts. Choose another file for the vectors.")
    model = load(arguments.folder)
    prompt = model._embedder.prompt(arguments.prompt_name, arguments.prompt)
    chunks = model._encode_in_chunks(_lines(source, size), prompt)
    count, width = arrays.write_rows(chunks, output)
    print(f"Wrote {count} vectors of {width} values to {output}.")


def _lines(path: Path, size: int) -> Iterator[str]:
    with tqdm(total=size or None, unit="B", unit_scale=True, disable=None) as progress:
        for line in text.lines(path):
            progress.update(len(line.encode()) + 1)
            yield line

"""Run a compiled model beside its source, and print each output's error."""

import argparse
from pathlib import Path
from typing import Any

from ..errors import CutlassError
from ..runtime.manifest import Manifest
from . import arrays, source, text

_SENTENCES = ("A compiler is right first, and fast after that.", "Is it, though?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if an error is past the limit."
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a compiled model")
    source.add_model_arguments(parser, flag="--against")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--text", action="append", help="a sentence; repeat it for a batch")
    inputs.add_argument("--inputs", type=Path, metavar="FILE.npz", help="one array for each input")
    parser.add_argument("--limit", type=float, help="the largest relative error; default: by dtype")


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.folder.expanduser()
    manifest = Manifest.read(folder)
    inputs = arrays.read(arguments.inputs) if arguments.inputs else None
    if arguments.text:
        inputs = text.tokenize(arguments.text, folder, manifest)
    return check(folder, _import_as_compiled(arguments, manifest), inputs, arguments.limit)


def check(
    folder: Path,
    model: source.ImportedModel,
    inputs: dict[str, Any] | None = None,
    limit: float | None = None,
) -> int:
    """Prints the findings, and returns the exit status."""
    from ..checking.comparison import compare

    inputs = inputs or sample(folder, Manifest.read(folder))
    findings = compare(folder, model.mod, model.params, model.module or model.onnx, inputs, limit)
    print(findings)
    return int(not findings.passed)


def sample(folder: Path, manifest: Manifest) -> dict[str, Any]:
    """Real sentences where the model has a tokenizer and room for them, else random values."""
    from ..deploy.samples import modest_sizes, random_inputs
    from ..runtime.arguments import check_shapes

    try:
        inputs = text.tokenize(_SENTENCES[: manifest.largest_shapes()[0][0]], folder, manifest)
        check_shapes(manifest, [inputs[spec.name].shape for spec in manifest.inputs])
    except (CutlassError, LookupError):
        return random_inputs(manifest, modest_sizes(manifest))
    return inputs


def _import_as_compiled(arguments: argparse.Namespace, manifest: Manifest) -> source.ImportedModel:
    """The source at the folder's shapes and dtype, which no flag then has to repeat."""
    from ..checking.comparison import coarsest_dtype

    ranges: Any = manifest.dimensions
    shapes = {s.name: [ranges.get(size, size) for size in s.shape] for s in manifest.inputs}
    known: dict[str, Any]
    if source.kind_of(arguments) == source.HUGGINGFACE:
        known = {"outputs": [spec.name for spec in manifest.outputs], **_sizes_of(shapes)}
    else:
        known = {"shape": list(shapes.items())}
    known["dtype"] = coarsest_dtype(manifest)
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    return source.import_model(argparse.Namespace(**(vars(arguments) | known | given)))


def _sizes_of(shapes: dict[str, list[Any]]) -> dict[str, Any]:
    """The arguments of `from_huggingface` that give its inputs these shapes."""
    sizes = {"batch": first[0]} if (first := next(iter(shapes.values()), [])) else {}
    if tokens := shapes.get("input_ids") or shapes.get("input_values"):
        sizes |= {"seq": tokens[-1], "choices": tokens[1] if len(tokens) == 3 else None}
    if image := shapes.get("pixel_values"):
        sizes["image_size"] = tuple(image[2:])
    if decoded := shapes.get("decoder_input_ids"):
        sizes["decoder_seq"] = decoded[-1]
    return sizes

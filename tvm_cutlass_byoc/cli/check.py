"""Run a compiled model beside its source, and print each output's error."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CutlassError
from ..runtime.manifest import WEIGHTS, Manifest
from . import arrays, source, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if an error is past the limit."
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a compiled model")
    source.add_model_arguments(parser, flag="--against")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--text", action="append", help="a sentence; repeat it for a batch")
    inputs.add_argument("--inputs", type=Path, metavar="FILE.npz", help="one array for each input")
    parser.add_argument("--limit", type=float, help="the largest relative error; default: by dtype")


def run(arguments: argparse.Namespace) -> int:
    from ..checking.comparison import compare

    folder = arguments.folder.expanduser()
    manifest = Manifest.read(folder)
    inputs = arrays.read(arguments.inputs) if arguments.inputs else None
    if arguments.text:
        inputs = text.tokenize(arguments.text, folder, manifest)
    model = _import_as_compiled(arguments, manifest)
    sample = _sample(model, manifest, inputs, arguments.text or ())
    on_cpu = functools.partial(_simulated, folder, manifest, model)
    print(findings := compare(folder, model.mod, model.params, sample, on_cpu, arguments.limit))
    return int(not findings.passed)


def _sample(
    model: source.ImportedModel, manifest: Manifest, inputs: Any, texts: Sequence[str]
) -> Any:
    """The source's outputs for these inputs or, with none, the sample that its import brought."""
    from ..backend.manifest.samples import conforming
    from ..checking import own_graph
    from ..frontend.sample import attached

    inputs, found = inputs and conforming(manifest, inputs), None
    if not inputs:
        found = attached(model.mod, model.params)
    elif model.module is not None:
        from ..frontend.huggingface.sampling import sample_on

        found = sample_on(model.module, inputs, texts)
    elif model.onnx:
        from ..frontend.onnx.sampling import sample_of

        found = sample_of(model.onnx, [inputs], is_converted=True)
    return found or own_graph.sample_of(model.mod, model.params, manifest, inputs)


def _simulated(folder: Path, manifest: Manifest, model: source.ImportedModel, inputs: Any) -> Any:
    """The source's graph through the stages, with the folder's weights and scales."""
    from ..compiling import simulate
    from ..options import Options
    from ..runtime.weights import read_weights

    stored = read_weights(folder / WEIGHTS)
    if any(np.shape(model.params.get(name, ())) != array.shape for name, array in stored.items()):
        raise CutlassError(f"{folder} has other weights than this model. Name its own source.")
    build = Options(manifest.sm, tune=False), manifest.drops_padding, manifest.float8_recipe
    return simulate(model.mod, {**model.params, **stored}, *build)(**inputs)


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

"""Run a model on the GPU, and print or save its outputs."""

import argparse
import tempfile
from pathlib import Path

from ..errors import printable
from ..runtime.device import require_gpu
from . import arrays, calibration, source, text
from .compile import compile_into


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_model_arguments(parser, f"a compiled folder; or {source.MODEL_HELP}")
    source.add_build_arguments(parser)
    calibration.add_argument(parser)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--text", action="append", help="a sentence; repeat it for a batch")
    inputs.add_argument("--inputs", type=Path, metavar="FILE.npz", help="one array for each input")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.npz", help="save the outputs")


def run(arguments: argparse.Namespace) -> None:
    import numpy as np

    from ..runtime.model import load

    inputs = arrays.read(arguments.inputs) if arguments.inputs else {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(arguments.model).expanduser()
        if not source.is_compiled(folder):
            require_gpu(0)
            if arguments.text and arguments.batch is None:
                arguments.batch = len(arguments.text)
            folder = compile_into(Path(scratch), arguments)
        model = load(folder)
        if arguments.text:
            inputs = text.tokenize(arguments.text, folder, model.manifest)
    results = model(**inputs)
    outputs = {spec.name: x for spec, x in zip(model.manifest.outputs, results, strict=True)}
    if arguments.text:
        outputs = {name: array[: len(arguments.text)] for name, array in outputs.items()}
    for name, array in outputs.items():
        # NumPy neither prints nor saves bfloat16 and the 8-bit floats as numbers.
        outputs[name] = array if array.dtype.isbuiltin == 1 else array.astype("float32")
        shown = np.array2string(outputs[name], precision=4, threshold=24, suppress_small=True)
        print(f"{printable(name)}: {array.dtype} {array.shape}\n{shown}")
    if arguments.output:
        arrays.write(outputs, arguments.output)

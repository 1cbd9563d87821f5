"""Compile a model into a folder, and check it against its source. Needs nvcc, but no GPU."""

import argparse
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import CutlassError
from . import calibration, check, source, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_model_arguments(parser)
    source.add_build_arguments(parser)
    calibration.add_argument(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    parser.add_argument(
        "--drop-padding", action="store_true", help="skip masked tokens, which come back as zeros"
    )
    parser.add_argument("--no-check", action="store_true", help="do not compare it with its source")


def run(arguments: argparse.Namespace) -> int:
    from ..runtime.manifest import Manifest

    start = time.monotonic()
    folder, model = compile_into(arguments.output, arguments, arguments.drop_padding)
    manifest = Manifest.read(folder)
    print(f"Compiled {folder} for sm_{manifest.sm} in {time.monotonic() - start:.0f} s.")
    for kind, specs in (("input", manifest.inputs), ("output", manifest.outputs)):
        for spec in specs:
            print(f"  {kind:6} {spec.name}: {spec.dtype} {spec.describe_shape()}")
    for name, (low, high) in manifest.dimensions.items():
        print(f"  {name} may be {low} to {high}")
    return 0 if arguments.no_check else _check(folder, model, source.build_options(arguments))


def _check(folder: Path, model: source.ImportedModel, options: Mapping[str, Any]) -> int:
    from ..checking.comparison import LIMITS, coarsest_dtype, is_quick_enough
    from ..runtime.manifest import Manifest

    manifest = Manifest.read(folder)
    inputs = check.sample(folder, manifest)
    limit = None
    if options.get("float32") in ("tf32", "float16") and coarsest_dtype(manifest) == "float32":
        limit = LIMITS["float16"]  # The products keep as many bits.
    try:
        if not is_quick_enough(manifest, inputs):
            raise CutlassError("Its smallest call would take minutes on a CPU.")
        return check.check(folder, model, inputs, limit)
    except CutlassError as error:
        print(f"Not checked. {error} `tvm-cutlass check` runs the check alone.")
        return 0


def compile_into(
    folder: Path, arguments: argparse.Namespace, drop_padding: bool = False
) -> tuple[Path, source.ImportedModel]:
    """Also saves the tokenizer, where the model has one."""
    from ..pipeline import compile_model
    from ..toolchain.locate import find_nvcc

    options, typical = source.build_options(arguments), calibration.read(arguments)
    find_nvcc()
    model = source.import_model(arguments)
    hub = source.hub_options(arguments)
    files = text.tokenizer_files(arguments.model, **hub) if model.takes_text else {}
    options["calibration"] = calibration.batches(typical, arguments, model)
    folder = compile_model(
        model.mod, model.params, folder, drop_padding=drop_padding, _extra_files=files, **options
    )
    return folder, model

"""Compile a model into a folder, and check it against its source. Needs nvcc, but no GPU."""

import argparse
import atexit
import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import progress
from ..errors import printable
from ..runtime.manifest import Manifest
from . import calibration, source, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_model_arguments(parser)
    source.add_build_arguments(parser)
    calibration.add_argument(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    parser.add_argument(
        "--drop-padding", action="store_true", help="skip masked tokens, which come back as zeros"
    )
    parser.add_argument("--no-check", action="store_true", help="do not compare it with its source")


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """The collector would walk all of PyTorch and transformers again and again as they load."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_collecting_rarely()
def run(arguments: argparse.Namespace) -> int:
    from ..checking.comparison import CheckFailed
    from ..report import SLOW_PRODUCTS

    start = time.monotonic()
    try:
        with progress.printing() as steps:
            folder = compile_into(
                arguments.output, arguments, arguments.drop_padding, not arguments.no_check
            )
    except CheckFailed as failure:
        print(failure)
        return 1
    manifest, seconds = Manifest.read(folder), time.monotonic() - start
    print(f"Compiled {printable(str(folder))} for sm_{manifest.sm} in {seconds:.0f} s.")
    for kind, specs in (("input", manifest.inputs), ("output", manifest.outputs)):
        for spec in specs:
            print(f"  {kind:6} {printable(spec.name)}: {spec.dtype} {spec.describe_shape()}")
    for name, (low, high) in manifest.dimensions.items():
        print(f"  {printable(name)} may be {low} to {high}")
    if SLOW_PRODUCTS in manifest.explanation and not arguments.dtype:
        print(
            "Its products are in float32, which uses no tensor cores. --dtype float16 does, and so "
            "does -O float32=tf32."
        )
    if manifest.check:
        print(manifest.check)
    print("Seconds:", ", ".join(f"{name} {took:.1f}" for name, took in steps.items()))
    return 0


def compile_into(
    folder: Path, arguments: argparse.Namespace, drop_padding: bool = False, check: bool = True
) -> Path:
    """Also saves the tokenizer, where the model has one."""
    from ..codegen.toolchain.locate import find_nvcc
    from ..frontend.carried import files_of, with_files
    from ..pipeline import compile_model

    options, typical = source.build_options(arguments), calibration.read(arguments)
    find_nvcc()
    with progress.step("importing"):
        model = source.import_model(arguments)
    # An embedding model or a reranker has brought its own.
    needs_tokenizer = not files_of(mod := model.mod) and model.takes_text
    if needs_tokenizer and (tokenizer := source.tokenizer_of(model, arguments)):
        mod = with_files(mod, text.tokenizer_files(tokenizer))
    options |= {"calibration": calibration.batches(typical, arguments, model), "check": check}
    return compile_model(mod, model.params, folder, drop_padding=drop_padding, **options)

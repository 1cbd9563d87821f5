"""Write a compiled model with the C header and the libraries that run it with no Python."""

import argparse
from pathlib import Path

from ..errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a compiled model")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="BUNDLE")


def run(arguments: argparse.Namespace) -> None:
    from ..exporting import export_bundle

    export_bundle(arguments.folder, arguments.output)
    print(
        f"Exported {printable(str(arguments.output))}. A program opens its model/, and builds "
        "with the flags of its lib/pkgconfig/tvm-cutlass.pc."
    )

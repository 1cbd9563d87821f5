"""The `tvm-cutlass` command.

Each subcommand is a module with a docstring, `add_arguments(parser)` and `run(arguments)`. It
imports TVM inside `run`, so that --help is quick and `doctor` works where TVM does not.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata

from ..errors import CutlassError
from . import bench, check, compile, doctor, embed, explain, run, tune

_COMMANDS = (compile, check, tune, run, embed, bench, explain, doctor)
_INTERRUPTED = 130


def _version() -> str:
    try:
        return metadata.version("tvm-cutlass-byoc")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tvm-cutlass", description="A CUTLASS backend for Apache TVM.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (CutlassError, OSError) as error:
        print(f"tvm-cutlass: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED

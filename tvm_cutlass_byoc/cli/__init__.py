"""The `tvm-cutlass` command.

Each subcommand is a module with a docstring, `add_arguments(parser)` and `run(arguments)`. It
imports TVM inside `run`, so that --help is quick and `doctor` works where TVM does not.
"""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import metadata

from .. import __version__
from ..errors import CutlassError
from . import bench, cache, check, compile, doctor, embed, explain, export, run, tune

_COMMANDS = (compile, check, tune, run, embed, export, bench, explain, doctor, cache)
_SIGNALLED = 128  # A shell adds the signal's number to this, for the exit status.


class _Terminated(KeyboardInterrupt):
    """A signal that asks the command to end. Whatever cleans up after Ctrl-C does so for it too."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """By default these signals end the process at once, with its drafts and children left."""

    def unwind(number: int, _: object) -> None:
        raise _Terminated(number)

    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP):
            is_default = signal.getsignal(number) == signal.SIG_DFL  # nohup ignores SIGHUP.
            if is_default and threading.current_thread() is threading.main_thread():
                restore.callback(signal.signal, number, signal.signal(number, unwind))
        yield


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tvm-cutlass", description="A CUTLASS backend for Apache TVM.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        with _unwinding_on_termination():
            return arguments.run(arguments) or 0
    except (CutlassError, OSError) as error:
        print(f"tvm-cutlass: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        return _SIGNALLED + (stop.number if isinstance(stop, _Terminated) else signal.SIGINT)

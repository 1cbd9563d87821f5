"""The one error that users are meant to catch, and how their names appear in a message."""

from typing import Any


class CutlassError(Exception):
    """A fault that the user can mend. Its message names the cause and the remedy."""


class Overflow(CutlassError):
    """A value outgrew its type. `outputs` are those of the call, where it waited for them."""

    def __init__(self, message: str, outputs: Any = None) -> None:
        super().__init__(message)
        self.outputs = outputs

    def __reduce__(self) -> tuple[Any, ...]:
        return Overflow, self.args


def printable(name: str) -> str:
    """A name that holds a newline or an escape code is quoted, and so stays within its line."""
    return name if name.isprintable() else repr(name)

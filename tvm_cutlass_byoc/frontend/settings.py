"""Named values that change what a model computes: an op's attributes, or a module's settings.

A frontend reads them through `Settings`, which notes each read, and then refuses whatever is left.
A converter that has never heard of an attribute therefore refuses it, and cannot ignore it.
"""

from collections.abc import Iterator, Mapping
from typing import Any


class Settings(Mapping[str, Any]):
    """`neutral` gives, for any name, the value at which leaving it unread changes nothing."""

    def __init__(self, values: Mapping[str, Any], neutral: Mapping[str, Any] | None = None) -> None:
        self._values, self._neutral = dict(values), neutral or {}
        self._read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def ignore(self, *names: str) -> None:
        """Accepts any value of these, which do not change the result of inference."""
        self._read.update(names)

    def one_of(self, name: str, *choices: Any) -> Any:
        """A value that must be one of `choices`, of which the first is its default."""
        if (value := self.get(name, choices[0])) not in choices:
            raise ValueError(f"its {self._describe(name)} is not supported")
        return value

    def refuse_unread(self) -> None:
        """Raises a `ValueError` that names each value that nobody read, unless it is neutral."""
        unread = [
            self._describe(name)
            for name, value in self._values.items()
            if name not in self._read
            and (name not in self._neutral or self._neutral[name] != value)
        ]
        if unread:
            raise ValueError(f"its {' and its '.join(unread)} is not supported")

    def _describe(self, name: str) -> str:
        value = self._values[name]
        value = value.decode(errors="replace") if isinstance(value, bytes) else value
        return f"{name!r} of {value!r:.60}"

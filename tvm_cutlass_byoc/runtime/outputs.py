"""What a call returns: a named tuple that can also be read by key, and pickled."""

import functools
import re
import unicodedata
from collections import Counter, namedtuple
from collections.abc import Iterable, Sequence
from typing import Any


@functools.cache
def outputs_type(names: tuple[str, ...], length: int) -> Any:
    """The outputs past `length` are not counted or unpacked, but can be read like the others."""
    attributes = _attributes(names)
    fields: Any = namedtuple("Outputs", attributes[:length], rename=True)  # type: ignore[misc]
    labels = (*fields._fields, *attributes[length:])
    places = {name: place for each in (labels, names) for place, name in enumerate(each)}

    class Outputs(fields):
        @classmethod
        def _make(cls, iterable: Iterable[Any]) -> Any:  # type: ignore[override]
            outputs = super()._make((values := tuple(iterable))[:length])
            vars(outputs).update(zip(labels[length:], values[length:], strict=False))
            return outputs

        def _replace(self, /, **changes: Any) -> Any:
            if unknown := changes.keys() - set(labels):
                raise ValueError(f"Got unexpected field names: {sorted(unknown)}")
            return self._make(list((self._asdict() | changes).values()))

        def _asdict(self) -> dict[str, Any]:
            return super()._asdict() | vars(self)

        def __getitem__(self, key: Any) -> Any:
            place = places[key] if isinstance(key, str) else key
            if isinstance(place, int) and length <= place < len(names):
                return vars(self)[labels[place]]
            return super().__getitem__(place)

        def __contains__(self, item: object) -> bool:
            return item in places if isinstance(item, str) else super().__contains__(item)

        def __reduce__(self) -> tuple[Any, ...]:
            return _restore, (names, length, list(self._asdict().values()))

    if "keys" not in labels:
        Outputs.keys = lambda _: names  # type: ignore[attr-defined]
    return Outputs


def _attributes(names: tuple[str, ...]) -> list[str]:
    """Each name as an identifier, or else its place, if that would be another output's."""
    spelt = [re.sub(r"\W", "_", unicodedata.normalize("NFKC", name)) for name in names]
    counts = Counter(spelt)
    return [
        label if label == name or counts[label] == 1 else f"_{place}"
        for place, (name, label) in enumerate(zip(names, spelt, strict=True))
    ]


def _restore(names: tuple[str, ...], length: int, values: Sequence[Any]) -> Any:
    return outputs_type(names, length)._make(values)

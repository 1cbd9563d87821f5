"""What a call returns: a named tuple that can also be read by key, and pickled."""

import functools
import re
import unicodedata
from collections import Counter, namedtuple
from collections.abc import Sequence
from typing import Any


@functools.cache
def outputs_type(names: tuple[str, ...]) -> Any:
    fields: Any = namedtuple("Outputs", _attributes(names), rename=True)  # type: ignore[misc]
    labels = fields._fields
    places = {name: place for each in (labels, names) for place, name in enumerate(each)}

    class Outputs(fields):
        def __getitem__(self, key: Any) -> Any:
            return super().__getitem__(places[key] if isinstance(key, str) else key)

        def __contains__(self, item: object) -> bool:
            return item in places if isinstance(item, str) else super().__contains__(item)

        def __reduce__(self) -> tuple[Any, ...]:
            return _restore, (names, len(names), list(self))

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


def _restore(names: tuple[str, ...], _: int, values: Sequence[Any]) -> Any:
    """Stored pickles name this function, with these arguments."""
    return outputs_type(names)._make(values)

"""Shortens a very long text to one that truncates to the same tokens.

A tokenizer reads all of a text before it truncates, and takes about 300 bytes for each character.
"""

import itertools
from typing import Any

LONG = 1 << 18  # In characters. A shorter text is cheap enough to tokenize whole.
_PIECE = 1 << 16
# Cutting a text changes only tokens near the cut, and WordPiece's words have up to 100 characters.
_SPARE_TOKENS = 256
_CONTEXT = 128  # The characters that stay on each side of a stretch that is left out.
# The tokens at one end of a run such as "-----" depend on its length, modulo a token's. The part
# that is left out has a multiple of this many characters, which most tokens' lengths divide.
_PERIOD = 64 * 9 * 5 * 7


class Shortener:
    """`tokenizer` must not truncate. `side` is the side that truncation drops."""

    def __init__(self, tokenizer: Any, max_length: int, side: str) -> None:
        self._tokenizer, self._enough = tokenizer, max_length + _SPARE_TOKENS
        self._drops_left = side == "left"

    def __call__(self, text: str) -> str:
        """Reads pieces from the end that is kept, until they have more than enough tokens."""
        kept, read = "", 0
        while read + (size := max(_PIECE, len(kept))) < len(text):
            kept = self._joined(kept, self._part(text, read, read + size))
            read += size
            # The extra word shows where the last one ends, as the next piece will.
            encoding = self._encode(self._joined(kept, "a"))
            if len(encoding) > self._enough:
                read += max(len(text) - read - _CONTEXT, 0) // _PERIOD * _PERIOD
                break
            squeezed = _squeezed(self._joined(kept, "a"), encoding.offsets)
            if self._encode(squeezed).ids == encoding.ids:
                kept = self._part(squeezed, 0, len(squeezed) - 1)
        return self._joined(kept, self._part(text, read, len(text)))

    def _encode(self, text: str) -> Any:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _part(self, text: str, start: int, stop: int) -> str:
        """A slice, counted from the end that is kept."""
        return text[len(text) - stop : len(text) - start] if self._drops_left else text[start:stop]

    def _joined(self, near: str, far: str) -> str:
        """`near` goes toward the end that is kept."""
        return far + near if self._drops_left else near + far


def _squeezed(text: str, offsets: list[tuple[int, int]]) -> str:
    """Without the middle of each long stretch of one token or none: an unknown word, or spaces."""
    edges = sorted({0, len(text), *itertools.chain.from_iterable(offsets)})
    stretches = (text[start:stop] for start, stop in itertools.pairwise(edges))
    return "".join(x[:_CONTEXT] + x[-_CONTEXT:] if len(x) > 2 * _CONTEXT else x for x in stretches)

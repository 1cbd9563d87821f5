"""Einstein sums, as matmuls between transposes so that they can be offloaded."""

from __future__ import annotations

from collections.abc import Sequence

from . import indexing, layers, layout
from .dimensions import product, require_equal
from .values import Value

_BATCH = "".join(map(chr, range(0x100, 0x120)))  # Letters for the axes of an ellipsis.


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """Operands are multiplied from left to right."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    names = [
        term.replace("...", _BATCH[len(_BATCH) - len(x.shape) + len(term) - 3 :])
        for term, x in zip(terms.split(","), operands, strict=True)
    ]
    letters = "".join(names)
    if not arrow:
        result = "..." + "".join(
            c for c in sorted(letters) if letters.count(c) == 1 and c not in _BATCH
        )
    result = result.replace("...", "".join(c for c in _BATCH if c in letters))

    y, name = _reduced(operands[0], names[0], result + "".join(names[1:]))
    for index in range(1, len(operands)):
        needed = result + "".join(names[index + 1 :])
        y, name = _contracted(
            y, name, *_reduced(operands[index], names[index], needed + name), needed
        )
    y, name = _reduced(y, name, result)
    name += "".join(c for c in result if c not in name)
    y = layout.reshape(y, y.shape + (1,) * (len(name) - len(y.shape)))
    return layout.transpose(y, [name.index(letter) for letter in result])


def _reduced(x: Value, name: str, needed: str) -> tuple[Value, str]:
    """With each letter once, none that is not `needed`, and no axis of size 1, which broadcasts."""
    kept = [(c, dim) for c, dim in zip(name, x.shape, strict=True) if dim != 1]
    x, name = layout.reshape(x, [dim for _, dim in kept]), "".join(c for c, _ in kept)
    if len(set(name)) < len(name):
        sizes = dict(kept)
        along = {c: indexing.along(i, len(sizes), sizes[c]) for i, c in enumerate(sizes)}
        x, name = indexing.gather_nd(x, [along[c] for c in name], 0), "".join(sizes)
    summed = [axis for axis, letter in enumerate(name) if letter not in needed]
    return layers.reduce("sum", x, summed, False), "".join(c for c in name if c in needed)


def _contracted(a: Value, left: str, b: Value, right: str, needed: str) -> tuple[Value, str]:
    a, left = _reduced(a, left, needed + right)
    size = dict(zip(left, a.shape, strict=True))
    for letter, dim in zip(right, b.shape, strict=True):
        require_equal(size.setdefault(letter, dim), dim)
    order = [letter for letter in dict.fromkeys(needed) if letter in size]
    batch = [letter for letter in order if letter in left and letter in right]
    rows = [letter for letter in order if letter not in right]
    columns = [letter for letter in order if letter not in left]
    summed = [letter for letter in left if letter not in needed]

    def as_matrices(x: Value, name: str, *groups: list[str]) -> Value:
        x = layout.transpose(x, [name.index(c) for group in (batch, *groups) for c in group])
        merged = [product([size[letter] for letter in group]) for group in groups]
        return layout.reshape(x, [*x.shape[: len(batch)], *merged])

    y = layers.matmul(as_matrices(a, left, rows, summed), as_matrices(b, right, summed, columns))
    name = "".join(batch + rows + columns)
    return layout.reshape(y, [size[letter] for letter in name]), name

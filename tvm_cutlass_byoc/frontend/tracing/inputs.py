"""The model's inputs: the shapes in its file, with the user's `shapes` laid over them."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeAlias

from ...errors import CutlassError
from . import limits
from .dimensions import Dim, SizeSymbol
from .values import Tensor

Size: TypeAlias = int | tuple[int, int] | None
Shapes: TypeAlias = Mapping[str, Sequence[Size]]

_PLACEHOLDER = re.compile(r"[\W_]*|-1|none|null|unk|unknown|dynamic", re.IGNORECASE)


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: str
    # A string names a dynamic dimension, and None is one with no name.
    dims: Sequence[int | str | None] | None


def declare(inputs: Sequence[InputSpec], shapes: Shapes | None) -> dict[str, Tensor]:
    shapes = checked(shapes, [spec.name for spec in inputs])
    # A dimension's key is its name in the file, which inputs share, or else its place.
    keys: dict[str, list[Any]] = {}
    sizes: dict[Any, Size] = {}
    for spec in inputs:
        keys[spec.name] = []
        pairs = _paired(spec, shapes.get(spec.name))
        for axis, (declared, given) in enumerate(pairs):
            key = declared if _is_a_name(declared, pairs) else (spec.name, axis)
            size = declared if given is None and isinstance(declared, int) else given
            if size is not None and sizes.setdefault(key, size) != size:
                raise CutlassError(
                    f"`shapes` gives the dimension {key!r} both {sizes[key]} and {size}. "
                    "Give it one size or range."
                )
            keys[spec.name].append(key)

    dims: dict[Any, Dim] = {key: size for key, size in sizes.items() if isinstance(size, int)}
    names: set[str] = set()
    for shape in keys.values():
        for axis, key in enumerate(shape):
            if key not in dims:
                hint = key if isinstance(key, str) else f"{key[0]}_dim{axis}"
                name = unique(re.sub(r"\W|^(?=\d)", "_", hint, flags=re.ASCII), names)
                names.add(name)
                limits.check("The number of dynamic sizes", len(names), limits.DYNAMIC_DIMENSIONS)
                bounds = sizes.get(key)
                dims[key] = SizeSymbol.create(
                    name, axis, bounds if isinstance(bounds, tuple) else None
                )
    return {
        spec.name: Tensor("input", (), tuple(dims[key] for key in keys[spec.name]), spec.dtype)
        for spec in inputs
    }


def _is_a_name(declared: Any, pairs: Sequence[tuple[Any, Size]]) -> bool:
    """Exporters also write placeholders, such as "?", which only say that a size is dynamic.

    Any word is one where `shapes` gives it two sizes within an input.
    """
    if not isinstance(declared, str) or _PLACEHOLDER.fullmatch(declared):
        return False
    return len({size for dim, size in pairs if dim == declared and size}) < 2


def tie(tensors: Mapping[str, Tensor], replacements: Mapping[SizeSymbol, Dim]) -> dict[str, Tensor]:
    """Replace symbols. Two that become one keep the earlier name and the range that both allow."""
    renames = {}
    for old, new in replacements.items():
        if isinstance(new, SizeSymbol):
            new, old = sorted((old, new), key=lambda symbol: symbol.dummy_index)
            if ranges := [symbol.bounds for symbol in (old, new) if symbol.bounds]:
                new.bounds = (max(low for low, _ in ranges), min(high for _, high in ranges))
                if new.bounds[0] > new.bounds[1]:
                    raise CutlassError(
                        f"The model needs {new} to equal {old}, but their ranges in `shapes` "
                        "have no size in common. Give both the same range."
                    )
        renames[old] = new
    return {
        name: replace(tensor, shape=tuple(renames.get(dim, dim) for dim in tensor.shape))
        for name, tensor in tensors.items()
    }


def unique(name: str, taken: Container[str]) -> str:
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate


def checked(shapes: Shapes | None, names: list[str]) -> dict[str, list[Size]]:
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping):
        raise CutlassError("`shapes` must map input names to sizes, as in {'x': [(1, 8), 128]}.")
    if unknown := [name for name in shapes if name not in names]:
        raise CutlassError(f"`shapes` names {unknown}, but the model's inputs are {names}.")
    for name, dims in shapes.items():
        if isinstance(dims, str) or not isinstance(dims, Sequence):
            raise CutlassError(f"`shapes` must give {name!r} a list of sizes, not {dims!r}.")
    return {name: [_size(name, dim) for dim in dims] for name, dims in shapes.items()}


def _size(name: str, dim: Any) -> Size:
    if dim is None:
        return None
    bounds = dim if isinstance(dim, tuple | list) else (dim, dim)
    if len(bounds) == 2 and all(isinstance(bound, Integral) for bound in bounds):
        low, high = map(int, bounds)
        if 1 <= low <= high <= limits.DIMENSION:
            return low if low == high else (low, high)
    raise CutlassError(
        f"`shapes` gives {name!r} the size {dim!r}. Give an integer or a (low, high) pair, "
        f"from 1 to {limits.DIMENSION:,}."
    )


def _paired(spec: InputSpec, given: list[Size] | None) -> list[tuple[Any, Size]]:
    declared = spec.dims if spec.dims is not None or given is None else [None] * len(given)
    if declared is None:
        raise CutlassError(
            f"The model gives its input {spec.name!r} no shape. Pass it in `shapes`."
        )
    if given is not None and len(given) != len(declared):
        raise CutlassError(
            f"`shapes` gives {spec.name!r} {len(given)} dimensions, but it has {len(declared)}."
        )
    pairs = list(zip(declared, given or [None] * len(declared), strict=True))
    for axis, (dim, size) in enumerate(pairs):
        if isinstance(dim, int):
            limits.check(f"A dimension of {spec.name!r}", dim, limits.DIMENSION)
        # An exporter writes a fixed size into reshapes and divisors too, where it cannot be found.
        if isinstance(dim, int) and size not in (None, dim):
            raise CutlassError(
                f"The model fixes axis {axis} of {spec.name!r} at {dim}, but `shapes` gives "
                f"{size}. Export it again, at that size or with that axis dynamic."
            )
    return pairs

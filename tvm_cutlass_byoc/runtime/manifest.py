"""manifest.json: what a compiled folder takes, gives and needs."""

import dataclasses
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import CutlassError, printable

MANIFEST, LIBRARY, WEIGHTS = "manifest.json", "model.so", "weights.safetensors"
TOKENIZER = "tokenizer"
FORMAT_VERSION = 2
MAX_MANIFEST_BYTES = 64 << 20
# For each tensor that dense layers read, in order: its scale in fp8, or why it keeps 16 bits.
Recipe = tuple[float | str, ...]
SPECIAL_VALUES = ("nan", "+inf", "-inf")


class Lookup(NamedTuple):
    """An input's values, plus `shift`, index a table of `rows`: a size, or a dimension's name."""

    rows: int | str
    wraps: bool  # Negative indices count from the end.
    shift: int

    def range(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        rows = sizes[self.rows] if isinstance(self.rows, str) else self.rows
        return -rows * self.wraps - self.shift, rows - 1 - self.shift


class Remainders(NamedTuple):
    """A dynamic dimension takes only the sizes that leave one of these remainders."""

    period: int
    allowed: tuple[int, ...]

    @staticmethod
    def of(sizes: np.ndarray) -> "Remainders":
        """The shortest pattern that gives just these sizes between the first and the last."""
        is_kept = np.isin(np.arange(sizes[0], sizes[-1] + 1), sizes)
        periods = (int(size - sizes[0]) for size in sizes[1:])
        repeats = (n for n in periods if np.array_equal(is_kept[n:], is_kept[:-n]))
        period = next(repeats, 1)
        return Remainders(period, tuple(np.unique(sizes % period).tolist()))

    def nearest(self, size: int, direction: int) -> int:
        """`size` if it is allowed, else the next that is, upwards (1) or downwards (-1)."""
        return size + direction * min((n - size) * direction % self.period for n in self.allowed)


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int | str, ...]
    # The lowest and highest value of an input that indexes a table.
    index_range: tuple[int, int] | None = None
    # The tables whose rows are a dynamic dimension, and narrow that range at each call.
    index_dimensions: tuple[Lookup, ...] = ()
    limit: float | None = None  # The largest magnitude that a floating-point input may have.
    overflow_shows_as: tuple[str, ...] = ()  # The SPECIAL_VALUES that an output must not hold.

    def describe_shape(self) -> str:
        return f"({', '.join(printable(str(size)) for size in self.shape)})"

    def value_range(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """The values that an integer input may hold, where the dimensions have these sizes."""
        if not np.issubdtype(self.dtype, np.integer):
            return 0, 0
        limits = np.iinfo(self.dtype)
        ranges = [lookup.range(sizes) for lookup in self.index_dimensions if lookup.rows in sizes]
        ranges += [(limits.min, min(limits.max, 2**63 - 1)), *filter(None, [self.index_range])]
        return max(low for low, _ in ranges), min(high for _, high in ranges)


@dataclass(frozen=True)
class Manifest:
    sm: int
    library_sha256: str
    dimensions: dict[str, tuple[int, int]]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    weights: tuple[TensorSpec, ...]
    # The SHA-256 of each other file that the compile wrote, by its path in the folder.
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    drops_padding: bool = False
    explanation: str = ""  # What `explain` said of the build.
    float8_recipe: Recipe | None = None
    refuses_token_types: bool = False  # Its source would read them, and it has no such input.
    # The digest of each tensor of the source that is a constant of the library, by its name.
    compiled_in: dict[str, str] = dataclasses.field(default_factory=dict)
    tokenizer: tuple[str, ...] | None = ()  # Its files in TOKENIZER. None stands for all there.
    float32: str = "exact"  # The option of that name.
    grows: bool = False  # Its memory follows the shapes that it meets, and not its upper bounds.
    check: str = ""  # What the check of the build found.
    # For the dimensions that skip some sizes in their ranges, as a feature pyramid's height does.
    remainders: dict[str, Remainders] = dataclasses.field(default_factory=dict)
    nvcc: tuple[int, ...] = ()  # The major and minor version of the nvcc that built it.
    fingerprint: str = ""  # A digest of all that went into the build, but its weights.
    format_version: int = FORMAT_VERSION

    @property
    def is_float8(self) -> bool:
        """Whether any dense layer has a scale, and so runs in fp8."""
        return any(isinstance(each, float) for each in self.float8_recipe or ())

    def nearest_size(self, dimension: str, size: int, direction: int = 1) -> int:
        """A size that the build takes: `size`, or the next one upwards (1) or downwards (-1)."""
        low, high = self.dimensions[dimension]
        pattern = self.remainders.get(dimension, Remainders(1, (0,)))
        return pattern.nearest(min(max(size, low), high), direction)

    def input_shapes(self, sizes: dict[str, int]) -> tuple[tuple[int, ...], ...]:
        """The inputs' shapes when the dynamic dimensions have these sizes."""
        return tuple(
            tuple(sizes[size] if isinstance(size, str) else size for size in spec.shape)
            for spec in self.inputs
        )

    def smallest_shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.input_shapes({name: low for name, (low, _) in self.dimensions.items()})

    def largest_shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.input_shapes({name: high for name, (_, high) in self.dimensions.items()})

    def to_json(self) -> str:
        fields = {"format_version": self.format_version, **dataclasses.asdict(self)}
        return json.dumps(fields, indent=1) + "\n"

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(self.to_json(), encoding="utf-8")

    @staticmethod
    def read(folder: Path) -> "Manifest":
        refuse_lfs_pointer(path := folder / MANIFEST)
        try:
            if path.stat().st_size > MAX_MANIFEST_BYTES:
                raise ValueError(f"it is larger than {MAX_MANIFEST_BYTES >> 20} MiB")
            fields = json.loads(path.read_bytes())
            if (version := fields["format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise CutlassError(
                    f"{path} has format version {version}, and this release reads 1 to "
                    f"{FORMAT_VERSION}. Upgrade tvm-cutlass-byoc, or compile the model again."
                )
            return _parse(fields)
        except OSError as error:
            raise CutlassError(
                f"{folder} is not a compiled model: cannot read its {MANIFEST} ({error.strerror}). "
                "Make one with `tvm-cutlass compile` or compile_model."
            ) from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CutlassError(
                f"{path} is damaged ({type(error).__name__}: {error}). Compile the model again."
            ) from error


def refuse_lfs_pointer(path: Path) -> None:
    with suppress(OSError), path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise CutlassError(
                f"{path} is a Git LFS pointer, and not the file that it stands for. "
                "Run `git lfs pull` in its repository."
            )


def _parse(fields: dict[str, Any]) -> Manifest:
    def pair(values: list[int]) -> tuple[int, int]:
        low, high = values
        return int(low), int(high)

    def specs(kind: str) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(
                str(spec["name"]),
                str(spec["dtype"]),
                tuple(size if isinstance(size, str) else int(size) for size in spec["shape"]),
                spec["index_range"] and pair(spec["index_range"]),
                tuple(Lookup(*lookup) for lookup in spec.get("index_dimensions", ())),
                spec.get("limit") and float(spec["limit"]),
                tuple(each for each in SPECIAL_VALUES if each in spec.get("overflow_shows_as", ())),
            )
            for spec in fields[kind]
        )

    dimensions = {name: pair(bounds) for name, bounds in fields["dimensions"].items()}
    files, recipe = dict(fields.get("files", {})), fields.get("float8_recipe")
    # Format 1 has a tokenizer if it lists a file of one, or is too old to list any file.
    has_tokenizer = "files" not in fields or any(n.startswith(f"{TOKENIZER}/") for n in files)
    tokenizer = fields.get("tokenizer", None if has_tokenizer else ())
    manifest = Manifest(
        int(fields["sm"]),
        str(fields["library_sha256"]),
        dimensions,
        specs("inputs"),
        specs("outputs"),
        specs("weights"),
        files,
        drops_padding=bool(fields.get("drops_padding")),
        explanation=str(fields.get("explanation", "")),
        float8_recipe=recipe and tuple(x if isinstance(x, str) else float(x) for x in recipe),
        refuses_token_types=bool(fields.get("refuses_token_types")),
        compiled_in=dict(fields.get("compiled_in", {})),
        tokenizer=None if tokenizer is None else tuple(map(str, tokenizer)),
        float32=str(fields.get("float32", "exact")),
        grows=bool(fields.get("grows")),
        check=str(fields.get("check", "")),
        remainders={
            name: Remainders(int(period), tuple(map(int, allowed)))
            for name, (period, allowed) in fields.get("remainders", {}).items()
        },
        nvcc=tuple(map(int, fields.get("nvcc", ()))),
        fingerprint=str(fields.get("fingerprint", "")),
        format_version=fields["format_version"],
    )
    manifest.input_shapes(dict.fromkeys(dimensions, 1))  # Every dimension must have its range.
    return manifest

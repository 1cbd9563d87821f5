"""Reads the texts of a Parquet file, and writes any corpus as Parquet with a column of vectors."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CutlassError
from ..files import replacing_file
from ..runtime.text.encoder import in_chunks
from .corpus import TEXT, Corpus, Row

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise CutlassError(
        "Parquet needs pyarrow. Install the parquet extra: pip install 'tvm-cutlass-byoc[parquet]'"
    ) from error

VECTORS = "embedding"
# A batch is one call of `encode`, in which tokenizing should overlap the GPU's work.
_ROWS_A_BATCH, _BYTES_A_BATCH = 1 << 14, 1 << 25

Batch = tuple[list[str], Any]  # Some rows' texts, and an Arrow batch of their columns.


def texts(corpus: Corpus) -> Iterator[str]:
    with corpus.on_disk() as stored:
        for some, _ in _read(stored, needs_all_columns=False)[1]:
            yield from some


def write(corpus: Corpus, encode: Callable[[list[str]], np.ndarray], path: Path) -> tuple[int, int]:
    """The corpus's own columns, and then the vectors. Returns the shape of the vectors."""
    count, width = encode([]).shape
    with corpus.on_disk() as stored:
        is_parquet = corpus.format == "parquet"
        schema, batches = _read(stored, needs_all_columns=True) if is_parquet else _convert(stored)
        if VECTORS in schema.names:
            raise CutlassError(f"{corpus.name} has a column {VECTORS!r} already. Rename it.")
        schema = schema.append(pa.field(VECTORS, pa.list_(pa.float32(), width)))
        with (
            _naming_errors(f"Cannot write the columns of {corpus.name} as Parquet"),
            replacing_file(path) as draft,
            draft.open("wb") as file,
            pq.ParquetWriter(file, schema) as writer,
        ):
            for some, batch in batches:
                vectors = pa.FixedSizeListArray.from_arrays(encode(some).ravel(), width)
                writer.write_batch(pa.record_batch([*batch.columns, vectors], schema=schema))
                count += len(some)
    return count, width


def _read(corpus: Corpus, needs_all_columns: bool) -> tuple[Any, Iterator[Batch]]:
    failure = f"{corpus.name} cannot be read as Parquet"
    with _naming_errors(failure):
        file = pq.ParquetFile(corpus.path.open("rb"), buffer_size=1 << 20, pre_buffer=False)
    schema = file.schema_arrow
    wordy = [field.name for field in schema if not pa.types.is_primitive(field.type)]
    column = corpus.choose_column(schema.names, wordy)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    row_bytes = max((each.total_byte_size // max(each.num_rows, 1) for each in groups), default=0)
    height = min(_BYTES_A_BATCH // (row_bytes + 1) + 1, _ROWS_A_BATCH)

    def batches() -> Iterator[Batch]:
        done = 0
        with file, _naming_errors(failure):
            for batch in file.iter_batches(height, columns=None if needs_all_columns else [column]):
                values = enumerate(batch[column].to_pylist(), done + 1)
                yield [corpus.checked(value, column, f"row {n}") for n, value in values], batch
                done += len(batch)

    return schema, batches()


def _convert(corpus: Corpus) -> tuple[Any, Iterator[Batch]]:
    """A first pass finds the types, since any record of JSONL may bring a new column."""

    def chunks() -> Iterator[Iterable[Row]]:
        rows = corpus.rows(needs_all_columns=True)
        return in_chunks(rows, lambda row: len(row[0]), _ROWS_A_BATCH, _BYTES_A_BATCH)

    fields: dict[str, Any] = {}
    for chunk in chunks():
        # Arrow takes True for 1.0 among floats, so the values of each class are typed apart.
        groups = defaultdict(list)
        for name, value in itertools.chain.from_iterable(record.items() for _, record in chunk):
            groups[name, type(value)].append(value)
        for (name, _), values in groups.items():
            with _naming_errors(f"The column {name!r} of {corpus.name} has no one Parquet type"):
                field = pa.field(name, pa.array(values).type)
                both = [pa.schema([each]) for each in (fields.get(name, field), field)]
                (fields[name],) = pa.unify_schemas(both, promote_options="permissive")
    schema = pa.schema(fields.values() or [(TEXT, pa.string())])

    def batches() -> Iterator[Batch]:
        for chunk in chunks():
            some, records = map(list, zip(*chunk, strict=True))
            yield some, pa.RecordBatch.from_pylist(records, schema)

    return schema, batches()


@contextmanager
def _naming_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise CutlassError(f"{failure}: {error}") from error

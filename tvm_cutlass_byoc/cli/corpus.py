"""A file of texts: lines, JSONL, CSV, TSV or Parquet, gzipped or not, or the standard input.

The format comes from a flag or from the file's name, and never from its contents.
"""

import argparse
import csv
import gzip
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from ..errors import CutlassError

STDIN = Path("-")
TEXT = "text"  # The column that is read by default.
# Each format's suffixes. A file with any other is read as lines.
FORMATS = {
    "lines": (),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
}
_HEADERS = {
    "csv": " The first line must name the columns, with commas between them.",
    "tsv": " The first line must name the columns, with tabs between them and no quotes.",
}

Row = tuple[str, dict[str, Any]]  # A text, and all the columns of its row.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", choices=FORMATS, help="of the texts; default: by the file's suffix, else lines"
    )
    parser.add_argument("--column", metavar="NAME", help=f"that holds the texts; default: {TEXT}")


def format_of(path: Path) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return next((name for name, suffixes in FORMATS.items() if suffix in suffixes), "lines")


@dataclass(frozen=True)
class Corpus:
    name: str  # For messages.
    path: Path
    format: str
    column: str | None

    @classmethod
    def named(cls, path: Path, arguments: argparse.Namespace) -> "Corpus":
        path = path.expanduser()
        name = "The standard input" if path == STDIN else str(path)
        corpus = cls(name, path, arguments.format or format_of(path), arguments.column)
        if corpus.format == "lines" and corpus.column is not None:
            raise CutlassError(
                f"{name} is read as lines, which have no columns. Pass its --format."
            )
        if path != STDIN:
            path.stat()  # A mistyped name should not wait for a model to load.
        return corpus

    def rows(self, needs_all_columns: bool = False) -> Iterator[Row]:
        """The rows of any format but Parquet."""
        with self._open() as file:
            lines = self._decoded(file)
            if self.format == "jsonl":
                yield from self._json_rows(lines)
            elif self.format == "lines":
                yield from ((text, {TEXT: text}) for text in map(_without_end, lines))
            else:
                yield from self._table_rows(lines, needs_all_columns)

    @contextmanager
    def on_disk(self) -> Iterator["Corpus"]:
        """A copy of the corpus as a plain file, which can be read twice and in any order."""
        if self.path != STDIN and self.path.is_file() and not self._is_gzipped:
            yield self
            return
        with tempfile.TemporaryFile() as copy:  # It has no name, so no kill leaves it behind.
            with self._open() as file:
                shutil.copyfileobj(file, copy)
            copy.flush()
            yield replace(self, path=Path(f"/proc/self/fd/{copy.fileno()}"))

    def choose_column(self, names: Sequence[str], candidates: Sequence[str] = ()) -> str:
        """Without a flag or a column `text`, it is the only one of `candidates`."""
        if self.column is None and TEXT not in names and len(candidates) == 1:
            return candidates[0]
        column = TEXT if self.column is None else self.column
        if column not in names:
            header = _HEADERS.get(self.format, "")
            raise CutlassError(
                f"{self.name}, read as {self.format}, has no column {column!r}. Its columns are "
                f"{list(names)!r:.300}. Name one with --column, or pass another --format.{header}"
            )
        self._require_once(column, names)
        return column

    def checked(self, value: Any, column: str, place: str) -> str:
        """No row is ever skipped, since the vectors after it would belong to other rows."""
        if not isinstance(value, str):
            found = "no value" if value is None else f"{value!r:.60}, which is not a string,"
            raise self._error(place, f"has {found} in the column {column!r}. Give it a text")
        return value

    @property
    def _is_gzipped(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            with ExitStack() as stack:
                opener: Any = gzip.open if self._is_gzipped else open
                is_piped = self.path == STDIN
                yield sys.stdin.buffer if is_piped else stack.enter_context(opener(self.path, "rb"))
        except (OSError, EOFError, zlib.error) as error:
            raise CutlassError(f"{self.name} cannot be read: {error}.") from error

    def _decoded(self, file: IO[bytes]) -> Iterator[str]:
        """The lines, with their ends. Only a line feed ends one, as `wc -l` counts them."""
        for number, data in enumerate(file, 1):
            place = f"line {number}"
            try:
                line = data.decode("utf-8-sig" if number == 1 else "utf-8")
            except UnicodeDecodeError as error:
                raise self._error(
                    place,
                    f"is not UTF-8: {error.reason}. Save it as UTF-8, and end its name with .gz "
                    "if it is gzipped",
                ) from None
            if "\0" in line:
                raise self._error(place, "holds a NUL byte, as UTF-16 does. Save it as UTF-8")
            if number == 1 and not line.endswith("\n") and "\r" in line:
                raise self._error(place, "ends with CR alone. Save it with LF or CRLF")
            if line:  # An empty file may hold a byte order mark.
                yield line

    def _json_rows(self, lines: Iterable[str]) -> Iterator[Row]:
        column = None
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            place = f"line {number}"
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise self._error(
                    place, f"is not JSON: {cause}. Put a record on each line"
                ) from None
            record = {TEXT: record} if isinstance(record, str) else record
            if not isinstance(record, dict):
                raise self._error(place, "is not a JSON object. Put a record on each line")
            if column is None or column not in (self.column, TEXT):
                # A column that was inferred must be the only candidate in every record.
                wordy = [name for name, x in record.items() if not isinstance(x, int | float)]
                chosen = self.choose_column(list(record), wordy)
                if (column := column or chosen) != chosen:
                    raise self._error(
                        place, f"has {chosen!r} where others have {column!r}. Pass --column"
                    )
            yield self.checked(record.get(column), column, place), record

    def _table_rows(self, lines: Iterable[str], needs_all_columns: bool) -> Iterator[Row]:
        csv.field_size_limit(sys.maxsize)
        # TSV has no quoting, so a quote in it is part of the text.
        tabs: Any = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if self.format == "tsv" else {}
        reader = csv.reader(lines, strict=True, **tabs)
        try:
            if (names := next(filter(None, reader), None)) is None:
                return
            # A lone column is no candidate, since its name may be a text of a file with no header.
            column = self.choose_column(names)
            for name in names if needs_all_columns else ():
                self._require_once(name, names)
            for fields in reader:
                # A blank line is an empty text where there is one column, and otherwise no row.
                if len(fields) < 2 <= len(names) and not "".join(fields).strip():
                    continue
                if len(fields := fields or [""]) != len(names):
                    raise csv.Error(f"it has {len(fields)} fields, and the header {len(names)}")
                record = dict(zip(names, fields, strict=True))
                yield record[column], record
        except csv.Error as error:
            cause = str(error).partition(" - ")[0]  # The rest is advice for a programmer.
            raise self._error(
                f"line {reader.line_num}",
                f"is not valid {self.format.upper()}: {cause}. Mend it, or pass another --format",
            ) from None

    def _require_once(self, name: str, names: Sequence[str]) -> None:
        if names.count(name) > 1:
            raise CutlassError(f"{self.name} has two columns named {name!r}. Rename one.")

    def _error(self, place: str, fault: str) -> CutlassError:
        return CutlassError(f"{self.name}, {place}, {fault}.")


def _without_end(line: str) -> str:
    return line[: -2 if line.endswith("\r\n") else -1] if line.endswith("\n") else line

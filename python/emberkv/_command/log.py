"""Reads the ids of a log as keys, through DuckDB.

No text of the user's enters a query: columns go by number, and the rest as variables.
"""

import codecs
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from tempfile import TemporaryDirectory
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow
from numpy.typing import NDArray

Database = duckdb.DuckDBPyConnection


class Piece(NamedTuple):
    keys: NDArray[np.int64]
    left_out: int  # Rows whose id or time is empty.
    quoted_lines: int  # Line breaks inside cells.


_PIECE = 1 << 16
_SETTINGS = {"memory_limit": "1GiB", "autoinstall_known_extensions": "false"}
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_NOT_READ = (".7z", ".bz2", ".json", ".jsonl", ".lz4", ".tar", ".xls", ".xlsx", ".xz", ".zip")

# Cells stay text, or "007" would be 7 and a long id a float. Left to guess, DuckDB might take ids
# that start with # for comments, or decide from the first lines that the file has no quotes.
_CSV = {"all_varchar": True, "comment": ""}
_UNEVEN = "every line must have the same number of cells and the same ending, and close its quotes"

_MACROS = """
    CREATE MACRO text_of(cell) AS nullif(trim(cell::VARCHAR, ' ' || chr(9) || chr(160)), '');

    -- An integer in its plain spelling is its own key. Other ids are hashed, and not by hash(),
    -- which often gives long ids that differ in a few places the same value.
    CREATE MACRO key_of(id) AS CASE
        WHEN try_cast(id AS BIGINT)::VARCHAR = id THEN id::BIGINT
        ELSE md5_number_lower(id)::BIT::BIGINT END;

    CREATE MACRO breaks_in(cells) AS strlen(cells) - strlen(replace(cells, chr(10), ''));

    -- A cast alone would take 31/12/23 for a day in the year 31.
    CREATE MACRO iso_time(cell) AS
        if(regexp_matches(cell, '^\\d{4}'), try_cast(cell AS TIMESTAMPTZ), NULL);

    CREATE MACRO time_of(id, cell, parsed) AS CASE
        WHEN id IS NULL OR cell IS NULL THEN NULL
        WHEN isfinite(parsed) THEN parsed
        ELSE error('the time "' || cell || '"') END;
"""

# How times that are text sort. A double cannot tell nanoseconds since 1970 apart; an integer can.
_BY_FORMAT = "time_of(id, time, epoch(try_strptime(time, getvariable('format'))))"
_BY_VALUE = """
    time_of(id, time, coalesce(try_cast(time AS DOUBLE), epoch(iso_time(time)))),
    try_cast(time AS BIGINT)"""


@dataclass(frozen=True)
class Log:
    path: Path
    column: str
    order_by: str | None
    time_format: str | None
    skip: int | None
    header: bool
    encoding: str
    separator: str | None
    quotes: bool

    def pieces(self) -> Iterator[Piece]:
        with (
            TemporaryDirectory(prefix="emberkv-") as folder,
            duckdb.connect(config={**_SETTINGS, "temp_directory": folder}) as database,
        ):
            # DuckDB reads meaning into a name: as a glob, a URL or key=value columns.
            link = Path(folder, "log")
            try:
                pieces = self._read(database, link, *self._prepare(link))
                yield from _interruptibly(pieces, database)
            except (duckdb.Error, OSError, UnicodeError) as error:  # Arrow turns some to OSError.
                cause = self._cause(str(error).replace(str(link), self.path.name))
                raise ValueError(f"{self.path}: {cause}") from None

    def _read(
        self, database: Database, link: Path, function: str, options: dict[str, object]
    ) -> Iterator[Piece]:
        database.execute(f"SET enable_progress_bar = false; SET TimeZone = 'UTC'; {_MACROS}")
        for name, value in {"path": str(link), "format": self.time_format, **options}.items():
            database.execute(f'SET VARIABLE "{name}" = ?', [value])
        named = "".join(f""", "{name}" = getvariable('{name}')""" for name in options)
        source = f"{function}(getvariable('path'){named})"
        columns = [column[:2] for column in database.sql(f"DESCRIBE FROM {source}").fetchall()]
        cells = ", ".join(f"c{number}" for number in range(len(columns)))
        source += f" AS log({cells})"
        breaks = f"breaks_in(concat({cells}))" if options.get("quote") else "0"
        for piece in database.sql(self._query(source, columns, breaks)).to_arrow_reader(_PIECE):
            keys, quoted_lines = piece.column(0), int(piece.column(1).to_numpy().sum())
            yield Piece(keys.drop_null().to_numpy(), keys.null_count, quoted_lines)

    def _query(self, source: str, columns: list[tuple[str, str]], breaks: str) -> str:
        ids, _ = self._find(self.column, columns)
        if self.order_by is None:
            return f"SELECT key_of(text_of({ids})), {breaks} FROM {source}"

        times, kind = self._find(self.order_by, columns)
        order = "time"
        if self.time_format and kind != "VARCHAR":
            raise ValueError(f"{self.path}: --time-format is for text, and the times are {kind}")
        if kind == "VARCHAR":
            times, order = f"text_of({times})", _BY_FORMAT if self.time_format else _BY_VALUE
        cells = f"text_of({ids}) id, {times} AS time, {breaks} AS breaks, row_number() OVER () n"
        rows = f"(SELECT {cells} FROM {source})"
        return f"SELECT if(time IS NULL, NULL, key_of(id)), breaks FROM {rows} ORDER BY {order}, n"

    def _prepare(self, link: Path) -> tuple[str, dict[str, object]]:
        """Makes the link lead to the log. Returns DuckDB's function for it, and its options."""
        name, suffix = self.path.name.lower(), self.path.suffix.lower()
        is_file = S_ISREG(self.path.stat().st_mode)
        if not is_file or suffix in _NOT_READ or name.endswith(".tar.gz"):
            raise ValueError(
                f"{self.path}: a log must be a file of Parquet, CSV or TSV (.gz, .zst)"
            )
        if re.search(r"\.(parquet|parq|pq)(\.(gz|gzip|zst|zstd|snappy))?$", name):
            link.symlink_to(self.path.absolute())
            return "read_parquet", {}

        quote = '"' if self.quotes else ""
        options = {**_CSV, "header": self.header, "quote": quote, "escape": quote}
        if self.skip is not None or not self.header:  # Else DuckDB looks for the header.
            options["skip"] = self.skip or 0
        if self.separator:
            options["delim"] = self.separator
        compression = _COMPRESSIONS.get(suffix)
        if codecs.lookup(self.encoding).name != "utf-8":  # DuckDB knows few others.
            with pyarrow.input_stream(self.path, compression) as stream, link.open("wb") as copy:
                utf8 = pyarrow.transcoding_input_stream(stream, self.encoding, "utf-8")
                shutil.copyfileobj(utf8, copy)
            return "read_csv", options

        link.symlink_to(self.path.absolute())
        if compression:
            options["compression"] = compression
            # DuckDB takes a stream that was cut short for a whole one. Arrow raises.
            with pyarrow.input_stream(self.path, compression) as stream:
                while stream.read(1 << 20):
                    pass
        return "read_csv", options

    def _find(self, wanted: str, columns: list[tuple[str, str]]) -> tuple[str, str]:
        """Returns how a query names the column, and its type."""
        names = [name for name, _ in columns]
        found = [wanted] if wanted in names else [n for n in names if _plain(n) == _plain(wanted)]
        if len(found) != 1:
            count, listed = ("several columns", found) if found else ("no column", names)
            error = (
                f"{self.path} has {count} named {wanted!r}; found {', '.join(map(repr, listed))}"
            )
            if len(names) == 1 and re.search(r"[,;|\t]", names[0]):
                error += f". To be split into columns, {_UNEVEN}"
            elif self.header and any(re.fullmatch(r"column\d+", name) for name in names):
                error += ". If that is not the header, give --skip"
            raise ValueError(error)
        number = names.index(found[0])
        kind = columns[number][1]
        if re.match(r"STRUCT|MAP|.*\]$", kind):
            raise ValueError(f"{self.path}: column {found[0]!r} holds {kind}, not single values")
        return f"c{number}", kind

    def _cause(self, error: str) -> str:
        """Leaves out DuckDB's advice, which is about options that a user cannot set here."""
        if time := re.search(r'the time ".*"', error):
            if self.time_format:
                return f"{time[0]} does not match --time-format {self.time_format!r}"
            return f"{time[0]} is no number or ISO date; give --time-format, such as '%d/%m/%Y'"
        if re.search("unicode|encoded|codec|BOM", error, re.IGNORECASE):
            return f"the text is not {self.encoding}; give its --encoding, such as cp1252 or utf-16"
        if "sniffing" in error:
            return f"cannot be read as CSV: {_UNEVEN}"
        return re.split(r"\n\s*\n|Possible", error.split(" Error: ", 1)[-1])[0][:500]


def _interruptibly(pieces: Iterator[Piece], database: Database) -> Iterator[Piece]:
    """On the main thread, DuckDB would put Ctrl-C off until it had sorted, or lose it."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: None).result()  # Starts it, before there is anything to interrupt.
        try:
            while piece := thread.submit(lambda: next(pieces, None)).result():
                yield piece
        finally:
            idle = thread.submit(lambda: None)
            while not wait([idle], timeout=0.01).done:
                database.interrupt()


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()

"""`emberkv replay`: how large a table must be, going by a log of the ids that it would serve."""

import itertools
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import click
import numpy as np
from numpy.typing import NDArray

from emberkv._command import output
from emberkv._command.simulation import Result, ResultWithStore, RowMemory, Simulation
from emberkv._disk_store import DiskStore
from emberkv._optimizers import OPTIMIZERS
from emberkv._options import Policy

if TYPE_CHECKING:
    from emberkv._command.log import Log
    from emberkv._command.log_ids import IdColumn

_POLICIES = ("lru", "lfu", "no_eviction")  # The others need epochs or scores.
_CACHE_BYTES = 128 << 20  # For each simulation's store, whose rows have one byte.


def _list_of(kind: Any) -> Any:
    """Serves both `--x 1,2` and `--x 1 --x 2`."""

    def split(context: click.Context, option: click.Parameter, given: Iterable[str]) -> list[Any]:
        items = (item.strip() for item in ",".join(given).split(","))
        return [*dict.fromkeys(kind.convert(item, option, context) for item in items)]

    return split


def _check_encoding(context: click.Context, option: click.Parameter, name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise click.BadParameter(str(error)) from None
    return name


@click.command(context_settings={"show_default": True})
@click.argument("paths", metavar="LOG...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--column",
    "names",
    required=True,
    multiple=True,
    metavar="NAME",
    help="A column of ids, or of lists of them. Repeat it to size a table for each.",
)
@click.option(
    "--split",
    "splits",
    nargs=2,
    multiple=True,
    metavar="NAME SEPARATOR",
    help=r"Split this column's cells into several ids. \t and \x02 name control characters.",
)
@click.option(
    "--strip",
    "strips",
    nargs=2,
    multiple=True,
    metavar="NAME PATTERN",
    help="Remove this regular expression, such as '-[01]', from the end of this column's ids.",
)
@click.option("--whole", multiple=True, metavar="NAME", help="Take this column's ids as written.")
@click.option("--null", "nulls", multiple=True, metavar="TEXT", help="Stands for no id or time.")
@click.option("--order-by", metavar="NAME", help="A column of times. By default, the file's order.")
@click.option(
    "--capacity",
    "capacities",
    required=True,
    multiple=True,
    metavar="N,...",
    callback=_list_of(click.IntRange(min=1)),
    help="The capacities to try.",
)
@click.option(
    "--policy",
    "policies",
    default=["lru"],
    multiple=True,
    metavar="NAME,...",
    callback=_list_of(click.Choice(_POLICIES, case_sensitive=False)),
    help=f"Any of {', '.join(_POLICIES)}.",
)
@click.option("--batch", default=1024, type=click.IntRange(1, 2**30), help="Ids in each call.")
@click.option("--dim", default=32, type=click.IntRange(min=1), help="Floats a key, for the memory.")
@click.option(
    "--optimizer",
    type=click.Choice([*OPTIMIZERS], case_sensitive=False),
    help="Count its state in the memory.",
)
@click.option("--store", is_flag=True, help="Put a store behind each table, and count its traffic.")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["csv", "json", "parquet"], case_sensitive=False),
    help="By default, a file's name tells.",
)
@click.option("--time-format", metavar="FORMAT", help="As for strptime, such as '%d/%m/%Y %H:%M'.")
@click.option("--skip", type=click.IntRange(0, 2**30), help="Lines above a CSV's header.")
@click.option("--no-header", is_flag=True, help="Name a CSV's columns column0, column1 and so on.")
@click.option("--encoding", default="utf-8", callback=_check_encoding, help="Of CSV or JSON.")
@click.option("--separator", metavar="TEXT", help="Between a CSV's cells. By default it is found.")
@click.option(
    "--quotes/--no-quotes", default=None, help='Whether " in a CSV quotes a cell, or is plain text.'
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the curves in this .png, .svg or .pdf file.",
)
@output.json_option
def replay(
    paths: Sequence[Path],
    names: Sequence[str],
    splits: Sequence[tuple[str, str]],
    strips: Sequence[tuple[str, str]],
    whole: Sequence[str],
    nulls: Sequence[str],
    order_by: str | None,
    capacities: list[int],
    policies: list[Policy],
    batch: int,
    dim: int,
    optimizer: str | None,
    store: bool,
    file_format: str | None,
    time_format: str | None,
    skip: int | None,
    no_header: bool,
    encoding: str,
    separator: str | None,
    quotes: bool | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Replay a log's ids through tables of several sizes.

    LOG is a file, a folder or a glob of Parquet, CSV, TSV or JSON lines. A new id's repeats within
    a batch count as hits if it gets a row.
    """
    from emberkv._command.log import Log
    from emberkv._command.log_csv import CsvOptions

    if time_format and not order_by:
        raise click.UsageError("--time-format needs --order-by")
    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise click.UsageError(
            f"--plot must be a .png, .svg or .pdf in a folder that exists: {plot}"
        )

    columns = _id_columns(names, splits, strips, whole)
    csv = CsvOptions(skip, not no_header, separator and _unescaped(separator), quotes)
    log = Log(paths, columns, nulls, order_by, time_format, file_format, encoding, csv)
    memory = RowMemory(dim, optimizer)
    choices = [(capacity, policy) for policy in policies for capacity in sorted(capacities)]
    with TemporaryDirectory() if store else nullcontext() as folder:
        stores = (
            DiskStore(Path(folder, str(number)), cache_bytes=_CACHE_BYTES) if folder else None
            for number in itertools.count()
        )
        simulations = [
            [Simulation(column.name, *choice, memory, next(stores)) for choice in choices]
            for column in columns
        ]
        _run(log, simulations, batch)
        results = [simulation.result() for of_column in simulations for simulation in of_column]
        simulations.clear()  # Before their folders go.

    if as_json:
        output.print_json([*map(asdict, results)])
    else:
        _print(results, f"memory at dim {dim}" + (f" with {optimizer}" if optimizer else ""))
    if plot:
        _draw(results, plot)


def _unescaped(separator: str) -> str:
    r"""Control characters are hard to type, so \t, \x01 and Hive's \001 stand for them."""
    escape = r"\\(t|x[01][0-9a-fA-F]|0[0-3][0-7])"
    return re.sub(escape, lambda found: found[0].encode().decode("unicode_escape"), separator)


def _id_columns(
    names: Sequence[str],
    splits: Sequence[tuple[str, str]],
    strips: Sequence[tuple[str, str]],
    whole: Sequence[str],
) -> list["IdColumn"]:
    from emberkv._command.log_ids import IdColumn
    from emberkv._command.log_source import plain

    def column(option: str, name: str) -> str:
        for each in (name,) if name in names else names:
            if plain(each) == plain(name):
                return each
        raise click.UsageError(f"{option} names {name!r}, which no --column does")

    separators: dict[str, list[str]] = {name: [] for name in names}
    for name, text in splits:
        if not text:
            raise click.UsageError("--split needs a separator that is not empty")
        separators[column("--split", name)].append(_unescaped(text))
    suffixes: dict[str, list[str]] = {name: [] for name in names}
    for name, pattern in strips:
        suffixes[column("--strip", name)].append(pattern)
    kept = {column("--whole", name) for name in whole}
    return [IdColumn(name, its, suffixes[name], name in kept) for name, its in separators.items()]


class _Batches:
    """Holds back the keys of a batch that the next piece of the log goes on with."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._parts: list[NDArray[np.int64]] = []
        self._count = 0

    def add(self, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the batches that are now whole."""
        self._parts.append(keys)
        self._count += len(keys)
        if self._count < self._size:
            return np.empty(0, np.int64)
        whole, rest = np.split(self.rest(), [self._count - self._count % self._size])
        self._parts, self._count = [rest], len(rest)
        return whole

    def rest(self) -> NDArray[np.int64]:
        return np.concatenate([np.empty(0, np.int64), *self._parts])


def _run(log: "Log", simulations: list[list[Simulation]], batch: int) -> None:
    """Takes the simulations of each of the log's columns. Tells the user what it left out."""
    rows = quoted_lines = 0
    left_out = np.zeros(len(simulations), np.int64)
    batches = [_Batches(batch) for _ in simulations]
    with (
        output.progress_bar("Replaying") as report,
        ThreadPoolExecutor() as threads,
        closing(log.pieces()) as pieces,
    ):

        def use(columns: Iterable[NDArray[np.int64]]) -> None:
            pairs = zip(simulations, columns, strict=True)
            tasks = [threads.submit(one.use, keys, batch) for some, keys in pairs for one in some]
            for task in tasks:
                task.result()

        for piece in pieces:
            use(map(_Batches.add, batches, piece.keys))
            rows += piece.rows
            left_out += piece.left_out
            quoted_lines += piece.quoted_lines
            report(rows, None)
        use(map(_Batches.rest, batches))

    for column, count in zip(log.columns, left_out, strict=True):
        if count == rows:
            timed = f" with a time in {log.order_by!r}" if log.order_by else ""
            raise ValueError(f"{log.name} has no ids to replay in column {column.name!r}{timed}")
    for column, count in zip(log.columns, left_out, strict=True):
        if count:
            empty = f"{column.name} or {log.order_by}" if log.order_by else column.name
            output.note(f"left out {count:,} of {rows:,} rows, whose {empty} is empty")
    if quoted_lines and not log.csv.quotes:
        output.note(
            f"{quoted_lines:,} lines went on with a quoted cell. If they are rows, give --no-quotes"
        )


def _print(results: list[Result], memory: str) -> None:
    first = 0 if results[0].column != results[-1].column else 1  # One column needs no name.
    headings = ("column", "policy", "capacity", "hit rate", "evictions", "refusals", memory)
    on_disk = ("disk reads a batch", "disk writes a batch") if _disk_cells(results[0]) else ()
    rows = (
        (
            result.column,
            result.policy,
            f"{result.capacity:,}",
            f"{result.hit_rate:.4f}",
            f"{result.evictions:,}",
            f"{result.refusals:,}",
            output.spell_bytes(result.memory_bytes),
            *_disk_cells(result),
        )[first:]
        for result in results
    )
    output.print_table(headings[first:] + on_disk, rows)


def _disk_cells(result: Result) -> tuple[str, ...]:
    if not isinstance(result, ResultWithStore):
        return ()
    return f"{result.disk_reads_per_batch:,.1f}", f"{result.disk_writes_per_batch:,.1f}"


def _draw(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    columns: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for result in results:
        curve = columns.setdefault(result.column, {}).setdefault(result.policy, [])
        curve.append((result.capacity, result.hit_rate))
    figure = Figure((6.4, 1.6 + 3.2 * len(columns)), layout="constrained")
    for number, (column, curves) in enumerate(columns.items(), 1):
        axes = figure.add_subplot(len(columns), 1, number)
        for policy, curve in curves.items():
            axes.plot(*zip(*curve, strict=True), marker="o", label=policy)
        axes.set(xscale="log", xlabel="Capacity, in keys", ylabel="Hit rate")
        axes.set_title(column, parse_math=False)
        axes.grid(which="both", alpha=0.3)
        axes.legend()
    figure.savefig(path)

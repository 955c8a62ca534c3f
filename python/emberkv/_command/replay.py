"""`emberkv replay`: how large a table must be, going by a log of the ids that it would serve."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np
from numpy.typing import NDArray

from emberkv._command import output
from emberkv._hash_table import HashTable
from emberkv._options import Policy

if TYPE_CHECKING:
    from emberkv._command.log import Piece

_POLICIES = ("lru", "lfu", "no_eviction")  # The others need epochs or scores.


@dataclass(frozen=True)
class Result:
    capacity: int
    policy: str
    hit_rate: float
    lookups: int
    size: int
    evictions: int
    refusals: int
    memory_bytes: int


class _Trial:
    """A table with rows of one byte: which keys it keeps does not depend on its rows."""

    def __init__(self, capacity: int, policy: Policy, dim: int) -> None:
        self._table = HashTable(capacity, 1, policy=policy, dtype=np.int8)
        self._memory_bytes = self._table.statistics().host_bytes + capacity * (4 * dim - 1)

    def use(self, keys: NDArray[np.int64], batch: int) -> None:
        self._table._core.use_in_batches(keys, batch)

    def result(self) -> Result:
        counts = self._table.statistics()
        lookups = counts.hits + counts.misses
        missed = counts.inserts + counts.refusals  # Unlike `misses`, a key counts once a batch.
        return Result(
            capacity=counts.capacity,
            policy=self._table.policy,
            hit_rate=1 - missed / lookups,
            lookups=lookups,
            size=counts.size,
            evictions=counts.evictions,
            refusals=counts.refusals,
            memory_bytes=self._memory_bytes,
        )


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
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--column", required=True, metavar="NAME", help="The column of ids.")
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
@click.option("--time-format", metavar="FORMAT", help="As for strptime, such as '%d/%m/%Y %H:%M'.")
@click.option("--skip", type=click.IntRange(0, 2**30), help="Lines above a CSV's header.")
@click.option("--no-header", is_flag=True, help="Name a CSV's columns column0, column1 and so on.")
@click.option("--encoding", default="utf-8", callback=_check_encoding, help="Of a CSV.")
@click.option("--separator", metavar="TEXT", help="Between a CSV's cells. By default it is found.")
@click.option("--no-quotes", is_flag=True, help='Take " in a CSV for plain text.')
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the curves in this .png, .svg or .pdf file.",
)
@output.json_option
def replay(
    file: Path,
    column: str,
    order_by: str | None,
    capacities: list[int],
    policies: list[Policy],
    batch: int,
    dim: int,
    time_format: str | None,
    skip: int | None,
    no_header: bool,
    encoding: str,
    separator: str | None,
    no_quotes: bool,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Replay a log's ids through tables of several sizes.

    FILE is CSV, TSV or Parquet. A key's repeats within a batch count as hits.
    """
    from emberkv._command.log import Log

    if time_format and not order_by:
        raise click.UsageError("--time-format needs --order-by")
    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise click.UsageError(
            f"--plot must be a .png, .svg or .pdf in a folder that exists: {plot}"
        )

    trials = [_Trial(size, policy, dim) for policy in policies for size in sorted(capacities)]
    log = Log(
        file, column, order_by, time_format, skip, not no_header, encoding, separator, not no_quotes
    )
    used, left_out, quoted_lines = _run(trials, log.pieces(), batch)
    if used == 0:
        raise ValueError(f"{file} has no ids to replay in column {column!r}")
    if left_out:
        empty = f"{column} or {order_by}" if order_by else column
        output.note(f"left out {left_out:,} of {used + left_out:,} rows, whose {empty} is empty")
    if quoted_lines:
        output.note(
            f"{quoted_lines:,} lines went on with a quoted cell. If they are rows, give --no-quotes"
        )

    results = [trial.result() for trial in trials]
    if as_json:
        output.print_json([*map(asdict, results)])
    else:
        _print(results, dim)
    if plot:
        _draw(results, column, plot)


def _run(trials: list[_Trial], pieces: Iterator["Piece"], batch: int) -> tuple[int, int, int]:
    """Returns how many rows were used, and the pieces' other counts."""
    used = left_out = quoted_lines = 0
    waiting = np.empty(0, np.int64)  # A batch may span pieces.
    with output.progress_bar("Replaying") as report, ThreadPoolExecutor() as threads:

        def use(keys: NDArray[np.int64]) -> None:
            list(threads.map(lambda trial: trial.use(keys, batch), trials))

        for keys, empty, quoted in pieces:
            waiting = np.concatenate([waiting, keys])
            whole, waiting = np.split(waiting, [len(waiting) // batch * batch])
            use(whole)
            used, left_out = used + len(keys), left_out + empty
            quoted_lines += quoted
            report(used, None)
        use(waiting)
    return used, left_out, quoted_lines


def _print(results: list[Result], dim: int) -> None:
    headings = ("policy", "capacity", "hit rate", "evictions", "refusals", f"memory at dim {dim}")
    rows = (
        (
            result.policy,
            f"{result.capacity:,}",
            f"{result.hit_rate:.4f}",
            f"{result.evictions:,}",
            f"{result.refusals:,}",
            output.spell_bytes(result.memory_bytes),
        )
        for result in results
    )
    output.print_table(headings, rows)


def _draw(results: list[Result], column: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for policy in dict.fromkeys(result.policy for result in results):
        curve = [(each.capacity, each.hit_rate) for each in results if each.policy == policy]
        axes.plot(*zip(*curve, strict=True), marker="o", label=policy)
    axes.set(xscale="log", xlabel="Capacity, in keys", ylabel="Hit rate")
    axes.set_title(column, parse_math=False)
    axes.grid(which="both", alpha=0.3)
    axes.legend()
    figure.savefig(path)

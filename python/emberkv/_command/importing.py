"""`emberkv import`: makes a checkpoint of another system's files."""

import ast
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from emberkv import _core
from emberkv._checkpoint import OnProgress
from emberkv._command import output
from emberkv._command.describe import checkpoint_argument, print_info
from emberkv._optimizers import OPTIMIZERS

_PATH = click.Path(path_type=Path)
_COUNT = click.IntRange(1, 2**63)


def _parse_optimizer(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    """Reads it as Python would, but runs nothing: arguments can only be literals."""
    if text is None:
        return None
    try:
        call: Any = ast.parse(text.strip() + ("" if "(" in text else "()"), mode="eval").body
        named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        kind = OPTIMIZERS[call.func.id.lower()]
        return kind(*map(ast.literal_eval, call.args), **named)._native()
    except (AttributeError, KeyError, SyntaxError, TypeError, ValueError):
        kinds = ", ".join(kind.__name__ for kind in OPTIMIZERS.values())
        raise click.BadParameter(
            f"{text!r} is not one of {kinds} with its arguments, such as 'Adam(lr=0.01)'"
        ) from None


_policy_option = click.option(
    "--policy",
    type=click.Choice([*_core.Policy.__members__], case_sensitive=False),
    help="What the scores mean. By default what the dump records, or lru.",
)


def _options_of_one_table(command: Callable[..., None]) -> Callable[..., None]:
    dtypes = click.Choice([name for name in _core.ElementType.__members__ if name != "opaque"])
    for option in (
        output.json_option,
        click.option(
            "--optimizer",
            callback=_parse_optimizer,
            help="Such as 'Adam(lr=0.01)'. Makes it a checkpoint that a module can load.",
        ),
        _policy_option,
        click.option("--capacity", type=_COUNT, help="By default, the number of keys."),
        click.option("--dtype", type=dtypes, default="float32", help="Of the rows."),
        click.option("--dim", type=_COUNT, required=True, help="Elements in a row."),
    ):
        command = option(command)
    return command


@click.group("import", no_args_is_help=False)
def import_() -> None:
    """Make a checkpoint of HierarchicalKV's, TFRA's or DynamicEmb's files."""


@import_.command()
@checkpoint_argument
@click.option("--keys", type=_PATH, required=True)
@click.option("--values", type=_PATH, required=True)
@click.option("--scores", type=_PATH)
@click.option("--score-bytes", type=click.Choice(["8", "4"]), default="8")
@_options_of_one_table
def hkv(keys: Path, values: Path, scores: Path | None, score_bytes: str, **common: Any) -> None:
    """Import the files of HierarchicalKV's LocalKVFile."""
    files = _core.HkvFiles(keys, values, scores or "")
    _import(partial(_core.import_hkv, files, int(score_bytes)), **common)


@import_.command()
@click.argument("variable", type=_PATH)
@checkpoint_argument
@click.option(
    "--slot",
    "slots",
    type=_PATH,
    multiple=True,
    help="A variable of the optimizer's. In order: accumulator; m, v; or accumulator, linear.",
)
@click.option("--steps", type=_COUNT, help="How many steps Adam has taken.")
@_options_of_one_table
def tfra(variable: Path, slots: tuple[Path, ...], steps: int | None, **common: Any) -> None:
    """Import a TFRA variable. VARIABLE is its files' path up to _mht_ or -keys."""
    _import(partial(_core.import_tfra, variable, slots, steps or 0), **common)


@import_.command()
@click.argument("folder", type=_PATH)
@checkpoint_argument
@click.option("--table", "names", multiple=True, required=True, help="Repeat it for several.")
@click.option(
    "--dim", type=_COUNT, multiple=True, required=True, help="One, or one for each table."
)
@click.option("--capacity", type=_COUNT, multiple=True, help="The same. By default, the keys.")
@_policy_option
@output.json_option
def dynamicemb(
    folder: Path,
    checkpoint: Path,
    names: tuple[str, ...],
    dim: tuple[int, ...],
    capacity: tuple[int, ...],
    policy: str | None,
    as_json: bool,
) -> None:
    """Import DynamicEmb's tables from the FOLDER that holds their files."""

    def for_each_table(option: str, values: tuple[int, ...]) -> tuple[int, ...]:
        if len(values) not in (1, len(names)):
            raise click.UsageError(f"give {option} once, or once for each --table")
        return values * (len(names) // len(values))

    sizes = for_each_table("--dim", dim), for_each_table("--capacity", capacity or (0,))
    with output.progress_bar("Importing") as report:
        tables = [_options(report, policy, *each) for each in zip(names, *sizes, strict=True)]
        info = _core.import_dynamicemb(folder, checkpoint, tables)
    print_info(checkpoint, info.as_dict(), as_json)


def _import(
    run: Callable[[Path, _core.ImportOptions], _core.CheckpointInfo],
    checkpoint: Path,
    as_json: bool,
    **options: Any,
) -> None:
    with output.progress_bar("Importing") as report:
        info = run(checkpoint, _options(report, name="table", **options))
    print_info(checkpoint, info.as_dict(), as_json)


def _options(
    progress: OnProgress,
    policy: str | None,
    name: str,
    dim: int,
    capacity: int | None,
    dtype: str = "float32",
    optimizer: Any = None,
) -> _core.ImportOptions:
    element, chosen = _core.ElementType[dtype], _core.Policy[policy] if policy else None
    return _core.ImportOptions(dim, element, chosen, capacity or 0, optimizer, name, progress)

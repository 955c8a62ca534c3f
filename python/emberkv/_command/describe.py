"""`emberkv inspect` and `emberkv verify`."""

from pathlib import Path
from typing import Any

import click

from emberkv import _core
from emberkv._command import output

checkpoint_argument = click.argument("checkpoint", type=click.Path(path_type=Path))


@click.command()
@checkpoint_argument
@output.json_option
def inspect(checkpoint: Path, as_json: bool) -> None:
    """Describe a checkpoint, from its manifest alone."""
    _refuse_feed(checkpoint)
    print_info(checkpoint, _core.inspect(checkpoint).as_dict(), as_json)


@click.command()
@checkpoint_argument
@output.json_option
def verify(checkpoint: Path, as_json: bool) -> None:
    """Check that every file of a checkpoint is as it was saved."""
    _refuse_feed(checkpoint)
    with output.progress_bar("Verifying") as report:
        info = _core.verify(checkpoint, report).as_dict()
    if as_json:
        output.print_json(info)
    else:
        click.echo(f"{click.format_filename(checkpoint)} is whole: {_weight(info)}")


def _refuse_feed(path: Path) -> None:
    if path.is_dir() and (names := _core.list_feed(path)):
        raise ValueError(f"{path} is a feed: name one of its checkpoints, as in {path / names[-1]}")


def print_info(checkpoint: Path, info: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return output.print_json(info)
    kind = f"delta {info['sequence']}" if info["parent"] else "a full checkpoint"
    ranks = f", saved by {info['parts']} ranks" if info["parts"] > 1 else ""
    name = click.format_filename(checkpoint)
    click.echo(f"{name} is {kind} of format {info['version']}{ranks}: {_weight(info)}")
    click.echo(f"id {info['id']}" + (f", after {info['parent']}" if info["parent"] else "") + "\n")

    columns = {"name": "table", "size": "keys", "capacity": "capacity"}
    columns |= {"dim": "dim", "dtype": "dtype", "policy": "policy"}
    if info["embeddings"]:
        columns |= {"optimizer": "optimizer"}
    if info["parent"]:
        columns |= {"entries": "changed", "erased": "erased"}
    rows = ([_spell(table[field]) for field in columns] for table in info["tables"])
    output.print_table([*columns.values()], rows)


def _weight(info: dict[str, Any]) -> str:
    return f"{output.spell_bytes(info['bytes'])} in {info['files']:,} files"


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        value = value["kind"]
    if isinstance(value, int):
        return f"{value:,}"
    return str(value) if value.isprintable() else repr(value)  # Not a terminal's control codes.

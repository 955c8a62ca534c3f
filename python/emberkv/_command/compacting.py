"""`emberkv compact`."""

import shutil
from pathlib import Path

import click

from emberkv import _core
from emberkv._command import output
from emberkv._command.describe import print_info

_FOLDER = click.Path(path_type=Path)


@click.command()
@click.argument("paths", metavar="FEED | FULL DELTA...", type=_FOLDER, nargs=-1, required=True)
@click.option("-o", "--output", "result", type=_FOLDER, help="By default it goes into the feed.")
@click.option("--delete", is_flag=True, help="Then delete what the result replaces in the feed.")
@output.json_option
def compact(paths: tuple[Path, ...], result: Path | None, delete: bool, as_json: bool) -> None:
    """Fold a full checkpoint and its deltas, or a feed's newest chain, into one checkpoint."""
    feed = paths[0] if len(paths) == 1 and _core.list_feed(paths[0]) else None
    if feed is None:
        _core.newest_chain(paths[0])  # It says what is wrong with a path.
    if delete and (feed is None or result is not None):
        raise click.UsageError("--delete takes a whole feed, and no --output")
    if feed is None and result is None:
        raise click.UsageError("checkpoints that are not a feed need an --output")
    chain = [*paths] if feed is None else _core.newest_chain(feed)
    result = result or chain[-1].with_name(chain[-1].name.replace("-delta", "-full"))
    with output.progress_bar("Compacting") as report:
        if feed is not None and chain == [result]:  # It is about to be the only copy.
            info = _core.verify(result, report)
        else:
            info = _core.compact(chain, result, report)
    if feed is not None and delete:
        names = _core.list_feed(feed)
        # Another run may have replaced the result already, with a newer one.
        for name in names[: names.index(result.name) if result.name in names else 0]:
            shutil.rmtree(feed / name)
    print_info(result, info.as_dict(), as_json)

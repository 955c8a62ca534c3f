"""The `emberkv` command. Its parts import their heavier libraries only when they run."""

import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from emberkv._command.compacting import compact
from emberkv._command.describe import inspect, verify
from emberkv._command.exporting import export
from emberkv._command.importing import import_
from emberkv._command.replay import replay

_FAILED = 1
_INTERRUPTED = 130  # As a shell reports SIGINT.


@click.group(
    commands=[inspect, verify, compact, import_, export, replay],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="emberkv")
def emberkv() -> None:
    """Works with EmberKV's checkpoints, and sizes tables from logs."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        emberkv.main(arguments or ["--help"], "emberkv", standalone_mode=False)
    except click.Abort:
        _fail("interrupted", _INTERRUPTED)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "emberkv"
        _fail(f"{error.format_message()} (see {command} --help)", error.exit_code)
    except OSError as error:  # Ours have the path in their message.
        _fail(error.strerror if error.strerror and not error.filename else str(error), _FAILED)
    except (ImportError, MemoryError, ValueError) as error:
        _fail(str(error), _FAILED)
    sys.exit(0)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"emberkv: {' '.join(map(str.strip, message.splitlines()))}", err=True)
    sys.exit(status)

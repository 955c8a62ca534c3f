"""Errors that no later call is left to raise. They are reported as the process ends."""

import atexit
import os
import sys
from collections.abc import Callable

from emberkv import _core

_checks: list[Callable[[], None]] = []
_errors: list[tuple[Exception, bool]] = []


def check_at_exit(check: Callable[[], None]) -> None:
    """`check` reports through report_at_exit()."""
    _checks.append(check)


def report_at_exit(error: Exception, fails: bool = True) -> None:
    """If it `fails`, the exit status becomes 1."""
    _errors.append((error.with_traceback(None), fails))


@atexit.register
def _report() -> None:
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        return  # The program has died of something else.
    for check in _checks:
        check()
    for line in dict.fromkeys(f"{type(error).__name__}: {error}" for error, _ in _errors):
        print(line, file=sys.stderr)
    if any(fails for _, fails in _errors):
        _core.fail_at_exit()


os.register_at_fork(after_in_child=_checks.clear)
os.register_at_fork(after_in_child=_errors.clear)

"""Notices a module whose gradients nothing applies, which would otherwise just never learn."""

from __future__ import annotations

import gc
import weakref
from typing import TYPE_CHECKING

from emberkv._exit import check_at_exit, report_at_exit
from emberkv.torch._holders import find_holder

if TYPE_CHECKING:
    from emberkv.torch._engine import Engine

_MOST_BACKWARDS = 100

_MESSAGE = (
    "an EmberKV module has had gradients, but no optimizer holds its parameter and it has never "
    "been stepped, so its rows have not trained. Give its parameters() to your optimizer, or call "
    "its own optimizer.step(), or pass accumulate=False to update in backward, or freeze it with "
    "requires_grad_(False)"
)

_suspects: set[Neglect] = set()  # These outlive their modules.


class Neglect:
    def __init__(self, engine: Engine) -> None:
        self._engine = weakref.ref(engine)
        self._backwards = 0
        self._cared_for = False

    def note_backward(self, task: int) -> None:
        if self._cared_for:
            return
        self._backwards += 1
        # At once, because by the end of the program its optimizer may be gone.
        if self._backwards == 1 and self._finds_holder(task):
            return
        _suspects.add(self)
        if self._backwards >= _MOST_BACKWARDS:
            self.check()

    def note_care(self) -> None:
        self._cared_for = True
        _suspects.discard(self)

    def pardon(self) -> None:
        """For the gradients so far."""
        self._backwards = min(self._backwards, 1)
        _suspects.discard(self)

    def check(self) -> None:
        """A lone gradient that was discarded is no sign of a program that means to train."""
        engine = self._engine()
        if self not in _suspects or self._finds_holder():
            return
        if engine is not None and self._backwards == 1 and engine.pending.gradient() is None:
            return
        raise RuntimeError(_MESSAGE)

    def _finds_holder(self, task: int | None = None) -> bool:
        engine = self._engine()
        if engine is not None and (holder := find_holder(engine.anchor.parameter, task)):
            engine.rules.meet(holder)
            self.note_care()
        return self._cared_for


def _check_suspects() -> None:
    """A module that the program has let go of was a trial, which need not fail it."""
    if _suspects:
        gc.collect()
    for suspect in [*_suspects]:
        try:
            suspect.check()
        except RuntimeError as error:
            report_at_exit(error, fails=suspect._engine() is not None)


check_at_exit(_check_suspects)

"""The trainer's end of a feed."""

import os
import pathlib
from typing import Any

from emberkv import _core
from emberkv._checkpoint import OnProgress, Path, let_signals_in
from emberkv.torch._base import TablesModule


class Publisher:
    """Writes a module's rows to the folder `feed`, for replicas to follow.

    It keeps 32 bytes for each id of capacity to tell what has changed, so the module needs no
    `track_changes`, and its own saves do not disturb the feed. For a sharded module, every rank
    makes one and calls it.
    """

    def __init__(self, module: TablesModule, feed: Path) -> None:
        if not isinstance(module, TablesModule):
            raise TypeError(
                f"module must be one of EmberKV's, not {type(module).__name__}. Give each such "
                "module in it, or a TorchRec adapter's collection, a Publisher and a feed"
            )
        self._module = module
        self._feed = os.path.abspath(feed)
        self._published: _core.Embeddings | None = None

    def publish(
        self, *, metadata: Any = None, full: bool = False, progress: OnProgress | None = None
    ) -> pathlib.Path:
        """Writes the rows that have changed and the ids that have left, and returns the path.

        The first call writes all rows, as does one with `full`. The other arguments are save()'s.
        """
        engine = self._module._engine
        if full or self._published is not engine.core:
            self._publication, self._published = _core.Publication(engine.core), engine.core
        if (ranks := engine.ranks) is None:
            path, kind = self._choose()
        else:
            chosen = ranks.each(engine.device, lambda: self._choose() if ranks.own == 0 else ())
            path, kind = chosen[0]
        subject = self._publication.subject()
        self._module._save(subject, path, kind, metadata, progress or let_signals_in)
        return pathlib.Path(path)

    def _choose(self) -> tuple[Any, ...]:
        return self._publication.next_in(self._feed)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as of a model that holds it, has published nothing yet."""
        return {"_module": self._module, "_feed": self._feed, "_published": None}

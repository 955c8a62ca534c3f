"""What tables and modules share of saving and loading: see docs/pytorch.md."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import parent_process
from multiprocessing.util import Finalize
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from emberkv import _core
from emberkv._arrays import Arrays
from emberkv._checks import check_choice, check_integer

Path = str | os.PathLike[str]

#: Gets the bytes done and the total. It may raise to cancel. During a save it may read the table.
OnProgress = Callable[[int, int], Any]

_METADATA = "emberkv.metadata"


@dataclass(frozen=True)
class Share:
    """The keys that owner `index` of `count` has: by their hash, or by `key % count` unsigned."""

    index: int
    count: int
    by: Literal["hash", "remainder"] = "hash"

    def __post_init__(self) -> None:
        check_integer("index", self.index, bits=32)
        check_integer("count", self.count, least=self.index + 1, bits=32)
        check_choice("by", self.by, _core.ShareBy.__members__)

    def has(self, keys: ArrayLike) -> NDArray[np.bool_]:
        """Which of these keys, on the CPU, are in the share."""
        batch = Arrays("cpu", gives_tensors=False).keys(keys)
        owned = np.empty(len(batch), np.bool_)
        self._native().has(batch, owned)
        return owned

    def _native(self) -> _core.Share:
        return _core.Share(self.index, self.count, _core.ShareBy[self.by])


class BackgroundSave:
    """A save that is being written.

    If nobody waits for it, the process does so as it exits. A failure that neither `wait` nor
    the table's next save has raised is then printed, and makes the exit status 1.
    """

    def __init__(self, job: _core.Job) -> None:
        self._job = job
        # Unlike atexit, this also runs in the processes that multiprocessing forks, and runs only
        # in the process that has the job's thread. The priority puts it after the others.
        self._at_exit = Finalize(None, self._finish, exitpriority=-1000)

    def done(self) -> bool:
        return self._job.done()

    def wait(self) -> None:
        """Returns once the checkpoint is durable, or raises. Ctrl-C leaves the save running."""
        self._join()
        self._at_exit.cancel()
        self._job.wait()

    def _join(self) -> None:
        while not self.done():
            time.sleep(0.002)

    def _finish(self) -> None:
        self._join()
        # multiprocessing may end its processes with os._exit, which skips the library's own check.
        if parent_process() is not None and _core.report_unheard_failures():
            if isinstance(sys.exc_info()[1], Exception):
                traceback.print_exc()  # The process is dying of this, and has yet to say so.
            with suppress(AttributeError, OSError, ValueError):
                sys.stdout.flush()
            os._exit(1)


class Checkpointed:
    """The calls on a table or a module that exists already. Each of them waits."""

    def save(self, path: Path, *, metadata: Any = None, progress: OnProgress | None = None) -> None:
        """Makes the folder a checkpoint. Whatever happens, it holds the old one or the new one.

        `metadata` is anything that JSON can hold, for emberkv.read_metadata() to give back.
        """
        self._save(self._subject(), path, _core.Kind.full, metadata, progress or let_signals_in)

    def save_delta(
        self, path: Path, *, metadata: Any = None, progress: OnProgress | None = None
    ) -> None:
        """Saves what has changed since the last save or load. Needs `track_changes=True`."""
        self._save(self._subject(), path, _core.Kind.delta, metadata, progress or let_signals_in)

    def save_in_background(self, path: Path, *, metadata: Any = None) -> BackgroundSave:
        """Returns once it has copied everything to host memory, or raises MemoryError."""
        return self._start_save(path, _core.Kind.full, metadata)

    def save_delta_in_background(self, path: Path, *, metadata: Any = None) -> BackgroundSave:
        return self._start_save(path, _core.Kind.delta, metadata)

    def load_from(
        self,
        path: Path,
        *,
        merge: bool = False,
        share: Share | None = None,
        keep_highest: bool = False,
        optimizer_state: bool = True,
        table: str | None = None,
        progress: OnProgress | None = None,
    ) -> None:
        """Replaces the contents with a checkpoint's, or applies the next delta.

        The files are verified first, so a bad checkpoint changes nothing. Once the change has
        begun, Ctrl-C waits for its end.

        Args:
            merge: Keeps the keys that are there. Where both have a key, the checkpoint's row wins.
            share: Loads only these keys.
            keep_highest: Leaves out the lowest scores if the keys do not all fit. False raises.
            optimizer_state: False leaves out the optimizer's state, steps and learning rate.
            table: Loads only the saved table of this name. A collection fills its own of that name.
        """
        options = load_options(
            self._stream(), merge, share, keep_highest, optimizer_state, table, progress
        )
        with checkpoint_call():
            self._load_from(os.fspath(path), options)

    def _load_from(self, path: str, options: _core.LoadOptions) -> None:
        _core.load_into(self._subject(), _core.Location(path), options)

    def _save(
        self,
        subject: _core.Subject,
        path: Path,
        kind: _core.Kind,
        metadata: Any,
        progress: OnProgress,
    ) -> None:
        with checkpoint_call():
            options = self._save_options(kind, metadata)
            _core.save(subject, os.fspath(path), kind, options, progress)

    def _start_save(self, path: Path, kind: _core.Kind, metadata: Any) -> BackgroundSave:
        with checkpoint_call():
            options = self._save_options(kind, metadata)
            return BackgroundSave(_core.start_save(self._subject(), os.fspath(path), kind, options))

    def _save_options(self, kind: _core.Kind, metadata: Any) -> _core.SaveOptions:
        self._check_before_saving()
        notes, names = self._labels()
        if metadata is not None:
            if json.loads(json.dumps(metadata, allow_nan=False)) != metadata:
                raise ValueError(
                    "metadata would not come back the same from JSON: use lists for tuples, and "
                    "strings for keys"
                )
            notes[_METADATA] = metadata
        text = json.dumps(notes) if notes else ""
        return _core.SaveOptions(text, names if kind is _core.Kind.full else [], self._stream())

    def _check_before_saving(self) -> None:
        pass

    def _labels(self) -> tuple[dict[str, Any], list[str]]:
        """What to note in the checkpoint's metadata, and the names of its tables."""
        return {}, []

    def _subject(self) -> _core.Subject:
        raise NotImplementedError

    def _stream(self) -> int:
        raise NotImplementedError


def read_metadata(path: Path) -> Any:
    """What a save was given as `metadata`, or None. Of one from C++, it gives the text."""
    return metadata_in(_core.inspect(os.fspath(path)).as_dict())


def metadata_in(info: dict[str, Any]) -> Any:
    text = info["metadata"]
    return json.loads(text).get(_METADATA) if text.startswith('{"emberkv.') else text or None


def load_options(
    stream: int = 0,
    merge: bool = False,
    share: Share | None = None,
    keep_highest: bool = False,
    optimizer_state: bool = True,
    table: str | None = None,
    progress: OnProgress | None = None,
) -> _core.LoadOptions:
    if not isinstance(share, Share | None):
        raise TypeError(f"share must be like emberkv.Share(0, 2), not {share!r}")
    native = (share or Share(0, 1))._native()
    progress = progress or let_signals_in
    return _core.LoadOptions(native, merge, keep_highest, optimizer_state, table, progress, stream)


def find_table(info: dict[str, Any], name: str | None, path: Path) -> dict[str, Any]:
    """What the checkpoint says of the table with that name, or of its only one."""
    tables: dict[str, dict[str, Any]] = {table["name"]: table for table in info["tables"]}
    if name is None and len(tables) == 1:
        [name] = tables
    check_choice(f"{path}: table", name, tables)
    return tables[str(name)]


def overrides(
    capacity: int | None,
    max_capacity: int | None,
    hbm_budget: int | None,
    track_changes: bool | None,
    track_age: bool | None,
    stores: Iterable[_core.Store | None],
) -> _core.Overrides:
    """None keeps what was saved. `stores` has one for each table that the load makes."""
    native = _core.Overrides()
    for store in stores:
        native.add_store(store)
    if capacity is not None:
        native.capacity = check_integer("capacity", capacity, least=1)
    if max_capacity is not None:
        native.max_capacity = check_integer("max_capacity", max_capacity, least=capacity or 1)
    if hbm_budget is not None:
        native.hbm_budget = check_integer("hbm_budget", hbm_budget)
    if track_changes is not None:
        native.track_changes = bool(track_changes)
    if track_age is not None:
        native.track_age = bool(track_age)
    return native


def let_signals_in(done: int, total: int) -> None:
    """Python handles signals, Ctrl-C among them, only while it runs a function such as this."""


_thread = threading.local()


@contextmanager
def checkpoint_call() -> Iterator[None]:
    """A signal handler that saves may interrupt a save, whose lock it would wait for for ever."""
    if getattr(_thread, "busy", False):
        raise RuntimeError("a save or load cannot begin inside another, as from a signal handler")
    _thread.busy = True
    try:
        yield
    finally:
        _thread.busy = False

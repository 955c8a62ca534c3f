"""Checkpoints of all ranks together."""

import os
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

import torch

from emberkv import _core
from emberkv._checkpoint import BackgroundSave, OnProgress, Path, checkpoint_call
from emberkv.torch._config import TableConfig
from emberkv.torch._ranks import Ranks
from emberkv.torch._sharded.background import CommitProtocol
from emberkv.torch._sharded.state import StateOfRanks

Module = TypeVar("Module", bound="SavedByRanks")

# The library cuts the parts of several ranks into slices of about these sizes by itself.
_MOST_SLICES = 64
_SMALLEST_SLICE_BYTES = 256 << 10


class Shares(dict[str, TableConfig]):
    """Tables whose sizes are one rank's already."""


class SavedByRanks(StateOfRanks):
    """Every rank makes each of these calls, with a path that all of them see."""

    @classmethod
    def load(cls: type[Module], path: Path, **options: Any) -> Module:
        """Each rank takes its share, however many ranks saved. The options include `group`."""
        ranks = Ranks(options.get("group"))
        device = options.get("device", torch.get_default_device())
        for name in ("capacity", "max_capacity"):
            if options.get(name) is not None:
                options[name] = ranks.part_of(name, options[name])
        if "tables" in options:
            options["tables"] = Shares(ranks.part_of_tables(options["tables"]))
        _check_same_checkpoint(ranks, device, path)
        load, made = super().load, []
        ranks.each(device, lambda: made.append(load(path, share=ranks.share, **options)))
        made[0]._pair_state_dicts()
        return made[0]

    @classmethod
    def _arguments(cls, tables: dict[str, dict[str, Any]]) -> dict[str, Any]:
        return {"tables": Shares(super()._arguments(tables)["tables"])}

    def load_from(self, path: Path, **options: Any) -> None:
        """Every rank verifies its share before any changes, so a bad checkpoint changes none."""
        _check_same_checkpoint(self._ranks, self._engine.device, path)
        super().load_from(path, share=self._ranks.share, **options)

    def _load_from(self, path: str, options: _core.LoadOptions, *unused: Any) -> None:
        load = super()._load_from
        self._ranks.each_with_pause(self._engine.device, lambda pause: load(path, options, pause))

    def _save(
        self,
        subject: _core.Subject,
        path: Path,
        kind: _core.Kind,
        metadata: Any,
        progress: OnProgress,
    ) -> None:
        """The steps of src/checkpoint/save/parallel.h, led by rank 0."""
        ranks, device = self._ranks, self._engine.device
        with (
            checkpoint_call(),
            closing(_core.ParallelSave()) as whole,
            closing(_core.PartSave()) as part,
        ):
            arguments = self._begin_save(whole, subject, path, kind, metadata)
            fragments = ranks.each(device, lambda: part.write(*arguments, progress))
            ranks.each(device, lambda: whole.commit(fragments) if ranks.own == 0 else None)
            part.committed()

    def _start_save(self, path: Path, kind: _core.Kind, metadata: Any) -> BackgroundSave:
        whole = _core.ParallelSave()
        started: list[BackgroundSave] = []

        def start() -> None:
            try:
                started.append(BackgroundSave(start_part(protocol)))
            except BaseException as error:
                protocol("", repr(error))  # The other ranks' threads wait for a word.
                raise

        with checkpoint_call():
            arguments = self._begin_save(whole, self._subject(), path, kind, metadata)
            start_part = partial(_core.start_part_save, *arguments)
            protocol = CommitProtocol(self._ranks, whole, arguments[4])
            try:
                self._ranks.each(self._engine.device, start)
            except BaseException:
                for each in started:
                    with suppress(OSError):
                        each.wait()
                raise
        return started[0]

    def _begin_save(
        self,
        whole: _core.ParallelSave,
        subject: _core.Subject,
        path: Path,
        kind: _core.Kind,
        metadata: Any,
    ) -> tuple[_core.Subject, str, _core.Kind, _core.SaveOptions, str, _core.Share]:
        """Returns what it takes to write this rank's part."""
        ranks, device = self._ranks, self._engine.device
        options: list[_core.SaveOptions] = []

        def check() -> None:
            options.append(self._save_options(kind, metadata))
            options[0].slices = self._slices(kind)
            _core.check_save(subject, kind)

        ranks.each(device, check)
        path = os.fspath(path)
        ids = ranks.each(device, lambda: whole.begin(subject, path, kind) if ranks.own == 0 else "")
        ranks.each(device, lambda: _check_sees(path, ids[0]))
        return subject, path, kind, options[0], ids[0], ranks.share._native()

    def _slices(self, kind: _core.Kind) -> int:
        """Lets several ranks each read just their share of what a lone one has saved."""
        if self._ranks.count > 1 or kind is _core.Kind.delta:
            return 1
        largest = max(len(each) * each.dim * each.dtype.itemsize for each in self._engine.tables)
        return max(1, min(_MOST_SLICES, int(largest) // _SMALLEST_SLICE_BYTES))


def _check_same_checkpoint(ranks: Ranks, device: str | torch.device, path: Path) -> None:
    ranks.check_same(device, "checkpoint", lambda: _core.inspect(os.fspath(path)).as_dict()["id"])


def _check_sees(path: str, save_id: str) -> None:
    if not os.path.isdir(os.path.join(path, f"data-{save_id}")):
        raise _core.CheckpointError(
            f"{path} is not the folder that rank 0 has begun. All ranks write one checkpoint, so "
            "give them one path, on a file system that they share"
        )

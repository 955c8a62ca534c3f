"""Checkpoints of all ranks together, and the state_dict of one."""

import os
from contextlib import closing
from typing import Any, TypeVar

import torch

from emberkv import _core
from emberkv._checkpoint import BackgroundSave, OnProgress, Path, _checkpoint_call, _let_signals_in
from emberkv.torch._collections import Collection
from emberkv.torch._config import TableConfig
from emberkv.torch._sharded.ranks import Ranks

Module = TypeVar("Module", bound="SavedByRanks")

# The library cuts the parts of several ranks into slices of about these sizes by itself.
_MOST_SLICES = 64
_SMALLEST_SLICE_BYTES = 256 << 10


class Shares(dict[str, TableConfig]):
    """Tables whose sizes are one rank's already."""


class SavedByRanks(Collection):
    """Every rank makes each of these calls, with a path that all of them see."""

    _ranks: Ranks

    def save(self, path: Path, *, progress: OnProgress | None = None) -> None:
        self._save(path, _core.Kind.full, progress)

    def save_delta(self, path: Path, *, progress: OnProgress | None = None) -> None:
        self._save(path, _core.Kind.delta, progress)

    def save_in_background(self, path: Path) -> BackgroundSave:
        raise NotImplementedError("a sharded module cannot save in the background: use save()")

    def save_delta_in_background(self, path: Path) -> BackgroundSave:
        return self.save_in_background(path)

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
        return made[0]

    @classmethod
    def _arguments(cls, tables: dict[str, dict[str, Any]]) -> dict[str, Any]:
        return {"tables": Shares(super()._arguments(tables)["tables"])}

    def load_from(self, path: Path, **options: Any) -> None:
        """If one rank's files are damaged, all raise, but the others have loaded their shares."""
        ranks, device, load = self._ranks, self._engine.device, super().load_from
        _check_same_checkpoint(ranks, device, path)
        ranks.each(device, lambda: load(path, share=ranks.share, **options))

    def _save(self, path: Path, kind: _core.Kind, progress: OnProgress | None) -> None:
        """The steps of src/checkpoint/parallel.h, led by rank 0."""
        ranks, device = self._ranks, self._engine.device
        ranks.each(device, self._engine.check_before_saving)
        subject, path, _, options = self._saving(path, kind)
        with (
            _checkpoint_call(),
            closing(_core.ParallelSave()) as whole,
            closing(_core.PartSave()) as part,
        ):

            def begin() -> str:
                return whole.begin(subject, path, kind) if ranks.own == 0 else ""

            def write() -> str:
                where = save_id, ranks.share._native(), self._slices(kind)
                return part.write(subject, path, kind, options, *where, progress or _let_signals_in)

            save_id = ranks.each(device, begin)[0]
            fragments = ranks.each(device, write)
            ranks.each(device, lambda: whole.commit(fragments) if ranks.own == 0 else None)
            part.committed()

    def _slices(self, kind: _core.Kind) -> int:
        """Lets several ranks each read just their share of what a lone one has saved."""
        if self._ranks.count > 1 or kind is _core.Kind.delta:
            return 1
        largest = max(len(each) * each.dim * each.dtype.itemsize for each in self._engine.tables)
        return max(1, min(_MOST_SLICES, int(largest) // _SMALLEST_SLICE_BYTES))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "share"] = torch.tensor(self._own_share(), device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Rank 0's state, loaded on every rank, would lose all other keys without a word."""
        saved = state_dict.pop(prefix + "share", torch.tensor([0, 1], device="cpu")).tolist()
        if prefix + "format" in state_dict and saved != self._own_share():
            errors = rest[-1]
            errors.append(
                f"{prefix}share is that of rank {saved[0]} of {saved[1]}, but this is rank "
                f"{self._ranks.own} of {self._ranks.count}. To reshard, use save() and load()"
            )
            return
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _own_share(self) -> list[int]:
        return [self._ranks.own, self._ranks.count]

    def __getstate__(self) -> Any:
        raise TypeError("a sharded module cannot be pickled or copied: use save() or state_dict()")


def _check_same_checkpoint(ranks: Ranks, device: str | torch.device, path: Path) -> None:
    ranks.check_same(device, "checkpoint", lambda: _core.inspect(os.fspath(path)).as_dict()["id"])

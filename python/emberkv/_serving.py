"""Read-only tables that follow a trainer: see docs/serving.md."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from emberkv import _core
from emberkv._arrays import Arrays, as_buffer, is_torch
from emberkv._checkpoint import Path, metadata_in
from emberkv._checks import check_choice, check_integer, name_of
from emberkv._device import current_stream, resolve_device
from emberkv._options import place

if TYPE_CHECKING:
    import torch


def row_type_of(dtype: Any) -> _core.RowType:
    if dtype is None:
        return _core.RowType.saved
    name = np.dtype(dtype).name if isinstance(dtype, type) else name_of(dtype)
    check_choice("dtype", name, [each for each in _core.RowType.__members__ if each != "saved"])
    return _core.RowType[name]


class ServingTables:
    """A read-only copy of saved tables. Any number of threads and streams may look up at once.

    Args:
        path: A full checkpoint, or the feed that a Publisher writes to.
        dtype: What to keep the rows in: "float32", "float16", "bfloat16", "int8" or "int4". By
            default they stay as they were saved.
        device: "cpu", "cuda" or "cuda:N".
        zeros_for_unseen: By default an id without a row reads its initial value, as in the trainer.
        table: Loads only the table of this name.
        capacity: Takes room for this many keys in each table, so that updates need not grow it.
        threads: The most that a lookup uses on the CPU.
    """

    def __init__(
        self,
        path: Path,
        dtype: Any = None,
        *,
        device: str | torch.device = "cpu",
        zeros_for_unseen: bool = False,
        table: str | None = None,
        capacity: int = 0,
        threads: int | None = None,
    ) -> None:
        self.device = resolve_device(device)
        self._path = os.path.abspath(path)
        where = _core.Overrides()
        place(where, self.device, "cuda", threads)
        capacity = check_integer("capacity", capacity)
        self._core = _core.load_replica(
            self._path, row_type_of(dtype), bool(zeros_for_unseen), table, capacity, where
        )
        self._dims: dict[str, int] = {each["name"]: each["dim"] for each in self._info()["tables"]}

    def lookup(
        self,
        ids: Any,
        offsets: Any = None,
        per_sample_weights: Any = None,
        *,
        mode: Literal["sum", "mean"] | None = None,
        table: str | None = None,
    ) -> Any:
        """Returns a float32 row for each id or, given `offsets` and a `mode`, for each bag.

        The arguments are flat, and mean what nn.EmbeddingBag's do. The result is a tensor if `ids`
        is one. If there are several tables, name the `table`.
        """
        names = [*self._dims]
        name = names[0] if table is None and len(names) == 1 else table
        check_choice("table", name, names)
        arrays = Arrays(self.device, is_torch(ids))
        ids = arrays.keys(ids, "ids")
        if offsets is None and mode is not None:
            raise ValueError("mode needs offsets, which say where each bag begins")
        if offsets is not None:
            check_choice("with offsets, mode", mode, ("sum", "mean"))
            offsets = arrays.keys(offsets, "offsets")
        if (weights := per_sample_weights) is not None:
            check_choice("with per_sample_weights, mode", mode, ("sum",))
            weights = arrays.rows("per_sample_weights", weights, (len(ids),), "float32")

        rows = len(ids if offsets is None else offsets)
        output = arrays.new((rows, self._dims[str(name)]), "float32")
        buffers = [*map(as_buffer, (ids, offsets, weights)), None]
        feature = _core.Feature(
            names.index(str(name)), _core.Pooling[mode or "none"], rows if mode else 0, *buffers
        )
        self._core.lookup(_core.Input.listed([feature]), [as_buffer(output)], self._stream())
        return arrays.give(output)

    def update(self, path: Path | None = None) -> int:
        """Applies what is new in the feed, or at `path`. Returns how many checkpoints that was.

        Lookups go on meanwhile, and see all of a checkpoint or none. Raises CheckpointError for one
        that is damaged, foreign or out of order, and keeps what the one before it left.
        """
        return self._update(path, lambda info: None)

    def check(self) -> None:
        """On a GPU, bags with bad offsets are NaN. This waits, and raises if there were any."""
        self._core.check_when_idle()

    @property
    def metadata(self) -> Any:
        """That of the checkpoint which was applied last."""
        return metadata_in(self._info())

    @property
    def sizes(self) -> dict[str, int]:
        """How many keys each table has."""
        return {name: self._core.size(number) for number, name in enumerate(self._dims)}

    @property
    def memory_bytes(self) -> int:
        return self._core.memory_bytes()

    def __reduce__(self) -> Any:
        raise TypeError("a replica cannot be pickled or copied: open its path again")

    def _update(self, path: Path | None, check: Callable[[_core.CheckpointInfo], None]) -> int:
        return self._core.update(self._path if path is None else path, self._stream(), check)

    def _info(self) -> dict[str, Any]:
        return self._core.info().as_dict()

    def _stream(self) -> int:
        return current_stream(self.device)

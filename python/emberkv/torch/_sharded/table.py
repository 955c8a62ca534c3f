"""One rank's handle on its share of a table."""

from typing import Any

import torch

from emberkv._arrays import Arrays
from emberkv._checkpoint import Share
from emberkv._core import Call
from emberkv._hash_table import INSERTING, HashTable, Outcome


class TableShare(HashTable):
    """Refuses to insert another rank's keys, so every rank can be given all rows.

    Such a key would never be read or trained here, and a save would have it twice.
    """

    _share: Share

    @classmethod
    def restrict(cls, table: Any, share: Share) -> None:
        table.__class__, table._share = cls, share

    def _run(
        self,
        call: Call,
        arrays: Arrays,
        batch: Any,
        scores: Any = None,
        rows_in: Any = None,
        rows_out: Any = None,
        evicted: Any = None,
    ) -> Any:
        if call not in INSERTING:
            return super()._run(call, arrays, batch, scores, rows_in, rows_out, evicted)
        own = self._share.has(batch.cpu() if isinstance(batch, torch.Tensor) else batch)
        scores = None if scores is None else arrays.scores(scores, len(batch))[own]
        rows = rows_in[own]
        found = None if rows_out is None else rows
        outcomes = arrays.give(arrays.new((len(batch),), "uint8"))
        outcomes[...] = Outcome.REFUSED
        outcomes[own] = super()._run(call, arrays, batch[own], scores, rows, found, evicted)
        if rows_out is not None:
            rows_out[own] = rows
        return outcomes

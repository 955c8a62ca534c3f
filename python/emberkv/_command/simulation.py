"""One table that a log is replayed through, and what it would take with real rows."""

from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from emberkv import _core
from emberkv._hash_table import HashTable
from emberkv._initializers import Uniform
from emberkv._optimizers import OPTIMIZERS
from emberkv._options import Policy
from emberkv._store import Store


@dataclass(frozen=True)
class Result:
    column: str
    capacity: int
    policy: str
    hit_rate: float
    lookups: int
    size: int
    evictions: int
    refusals: int
    memory_bytes: int


@dataclass(frozen=True)
class ResultWithStore(Result):
    disk_reads_per_batch: float
    disk_writes_per_batch: float


class RowMemory:
    """What rows add to a simulation's memory, with their padding and their optimizer's state.

    It is measured on two small tables, since one of the full capacity may not fit this machine.
    """

    def __init__(self, dim: int, optimizer: str | None) -> None:
        step = 64  # So many floats fill whole units of the table's alignment.
        small, large = (
            _real_bytes(capacity, dim, optimizer) - _keys_only(capacity).statistics().host_bytes
            for capacity in (step, 2 * step)
        )
        self._per_key = (large - small) // step
        self._fixed = 2 * small - large

    def bytes_for(self, capacity: int) -> int:
        return self._fixed + capacity * self._per_key


class Simulation:
    def __init__(
        self, column: str, capacity: int, policy: Policy, rows: RowMemory, store: Store | None
    ) -> None:
        self._column = column
        self._table = _keys_only(capacity, policy, store)
        self._batches = 0
        self._memory_bytes = self._table.statistics().host_bytes + rows.bytes_for(capacity)
        self._refused_uses = 0

    def use(self, keys: NDArray[np.int64], batch: int) -> None:
        self._refused_uses += _core.use_in_batches(self._table._core, keys, batch)
        self._batches += -(-len(keys) // batch)

    def result(self) -> Result:
        """A new key misses once if it gets a row, and at each of its uses if it does not."""
        counts = self._table.statistics()
        lookups = counts.hits + counts.misses
        result = Result(
            column=self._column,
            capacity=counts.capacity,
            policy=self._table.policy,
            hit_rate=1 - (counts.inserts + counts.store.hits + self._refused_uses) / lookups,
            lookups=lookups,
            size=counts.size,
            evictions=counts.evictions,
            refusals=counts.refusals,
            memory_bytes=self._memory_bytes,
        )
        if not self._table._has_store:
            return result
        # Filters in memory answer for new keys. Training changes every row that it brings in.
        return ResultWithStore(
            **asdict(result),
            disk_reads_per_batch=counts.store.hits / self._batches,
            disk_writes_per_batch=counts.evictions / self._batches,
        )


def _keys_only(capacity: int, policy: Policy = "lru", store: Store | None = None) -> HashTable:
    """Has rows of one byte: which keys a table keeps does not depend on its rows."""
    return HashTable(capacity, 1, policy=policy, dtype=np.int8, store=store)


def _real_bytes(capacity: int, dim: int, optimizer: str | None) -> int:
    table = HashTable(capacity, dim)
    if optimizer is None:
        return table.statistics().host_bytes
    float32, rule = _core.ElementType.float32, OPTIMIZERS[optimizer]()._native()
    config = _core.EmbeddingTable(
        table._core.options(), float32, Uniform()._native(), rule, 1, 0, None
    )
    embeddings = _core.make_embeddings([config], _core.EmbeddingOptions(0, False, True))
    table._attach(embeddings.table(0, float32), table.device, table.dtype)
    return table.statistics().host_bytes

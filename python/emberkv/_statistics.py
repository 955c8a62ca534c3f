"""What HashTable.statistics() returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TierStatistics:
    """Counters for one of the two places where a table keeps rows: GPU memory (HBM) or the host.

    If no row is in host memory, every field but the HBM tier's capacity is 0.

    Attributes:
        capacity: How many rows the tier has room for.
        hits: How many hits had their row in this tier. Those of contains() are left out.
        bytes_moved_in: Bytes of rows moved here from the other tier, by use or by a prefetch.
    """

    capacity: int
    hits: int
    bytes_moved_in: int


@dataclass(frozen=True)
class StoreStatistics:
    """Counters for a table's store. Without one, all are 0.

    Attributes:
        size: How many of the table's keys are only in the store.
        reads: Keys that were asked of it, new ones included.
        hits: Keys that came back from it into the table.
        writes: Keys that were sent to it, because they were new or had changed.
    """

    size: int = 0
    reads: int = 0
    hits: int = 0
    writes: int = 0


@dataclass(frozen=True)
class Statistics:
    """A table's counters since it was made, and the memory that it holds now.

    Attributes:
        size: Keys in the table now, and in its store.
        capacity: Keys that it can hold without growing.
        hits: Occurrences of keys that were in the table when their call began.
        misses: Occurrences of keys that were not. Erasing and pinning count as neither.
        inserts: New keys that were stored.
        evictions: Keys evicted by inserts or by evict(), but not erased or expired keys.
        refusals: New keys that were not stored.
        skipped_updates: Times that training left a row alone, as its gradient was not finite.
        device_bytes: GPU memory that the table holds, scratch included.
        pinned_bytes: Page-locked host memory that it holds.
        host_bytes: Ordinary host memory that it holds.
        hbm_tier: The rows within `hbm_budget`.
        host_tier: The rows beyond it, in host memory.
        victim_age: How long the keys that inserts evicted lately had gone unused, on average, in
            the units of expire(). If your keys come back after longer than this, the table is too
            small. It is None until the first eviction, while a table with epochs is at epoch 0,
            and if the table cannot expire keys.
        store: The traffic to and from its store.
    """

    size: int
    capacity: int
    hits: int
    misses: int
    inserts: int
    evictions: int
    refusals: int
    skipped_updates: int
    device_bytes: int
    pinned_bytes: int
    host_bytes: int
    hbm_tier: TierStatistics
    host_tier: TierStatistics
    victim_age: float | None = None
    store: StoreStatistics = StoreStatistics()

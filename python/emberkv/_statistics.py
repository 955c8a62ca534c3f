"""What HashTable.statistics() returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TierStatistics:
    """One of the two places for rows. With no row in host memory, only HBM's capacity is counted.

    Attributes:
        capacity: In rows.
        hits: Those whose row was here, but for those of contains().
        bytes_moved_in: Of rows that came from the other tier, by their use or by a prefetch.
    """

    capacity: int
    hits: int
    bytes_moved_in: int


@dataclass(frozen=True)
class Statistics:
    """Counts since the table was made, and the memory that it holds now."""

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

"""How much each rank sends each other one. All ranks must work out the same."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_REMEMBERED_BATCHES = 32


class Room(NamedTuple):
    """So many ids, and so many pieces of their rows. A piece has four elements."""

    ids: int
    pieces: int

    def holds(self, other: "Room") -> bool:
        return other.ids <= self.ids and other.pieces <= self.pieces


class RoomHistory:
    """What the latest batches have needed, on the rank that needed most."""

    def __init__(self) -> None:
        self._needed: deque[Room] = deque([Room(1, 1)], _REMEMBERED_BATCHES)
        self._safe: deque[Room] = deque([Room(1, 1)], _REMEMBERED_BATCHES)

    def note(self, needed: Room, safe: Room) -> None:
        self._needed.append(needed)
        self._safe.append(safe)

    def likely(self) -> Room:
        """Too much costs bytes in every step, and too little a second exchange in one."""
        ids, pieces = _most(self._needed)
        factor = 1.02 + 4 / math.sqrt(ids)  # Four standard deviations of a random count.
        return Room(int(ids * factor), int(pieces * factor))

    def safe(self) -> Room:
        """For a CUDA graph, which has no second exchange. It holds batches without any repeats."""
        return _most(self._safe)


def _most(rooms: Sequence[Room]) -> Room:
    return Room(*[max(1, *each) for each in zip(*rooms, strict=True)])

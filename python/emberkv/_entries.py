"""The (keys, rows, scores) that a table hands out, and its export in pages of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from emberkv import _core
from emberkv._arrays import Arrays, as_buffer, is_torch
from emberkv._checks import name_of

Entries = tuple[Any, Any, Any]

_PAGE_ELEMENTS = 1 << 24


class Table(Protocol):
    """What this needs of a HashTable."""

    _core: _core.Table

    @property
    def capacity(self) -> int: ...
    @property
    def dim(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def dtype(self) -> Any: ...
    def __len__(self) -> int: ...
    def _stream(self) -> int: ...
    def _own_arrays(self) -> Arrays: ...


def rows_in_page(dim: int) -> int:
    return max(1, _PAGE_ELEMENTS // (dim + 4))  # A key and its score weigh about four elements.


class EntryBuffers:
    """Space for up to `size` keys, with their rows and scores."""

    def __init__(self, table: Table, arrays: Arrays, size: int) -> None:
        self._arrays = arrays
        self._count = arrays.new((1,), "int64")
        self._keys = arrays.new((size,), "int64")
        self._rows = arrays.new((size, table.dim), name_of(table.dtype))
        self._scores = arrays.new((size,), "int64")
        self.native = _core.EntryBuffers(
            *map(as_buffer, (self._count, self._keys, self._rows, self._scores))
        )

    def entries(self) -> Entries:
        count = int(self._count[0])
        # Copies, so that a few entries do not keep all the space alive.
        keys, rows, scores = (
            self._arrays.copy(array[:count]) for array in (self._keys, self._rows, self._scores)
        )
        return self._arrays.give(keys), self._arrays.give(rows), self._arrays.give_scores(scores)


def resident_pages(table: Table) -> Iterator[Entries]:
    """For a table without a store. There is at least one."""
    core, size = table._core, rows_in_page(table.dim)

    def page_from(first: int) -> Entries:
        buffers = EntryBuffers(table, table._own_arrays(), min(size, table.capacity - first))
        core.export_page(first, buffers.native, table._stream())
        return buffers.entries()

    writes, capacity, page = core.without_writes(
        lambda: (core.writes(), table.capacity, page_from(0))
    )
    yield page
    for first in range(size, capacity, size):
        page = page_from(first)
        if core.writes() != writes:
            raise RuntimeError(
                "the table was written to during export_pages(), so its pages would not fit "
                "together. Pause the writes, or use export() or save(), which make them wait"
            )
        yield page


def stored_pages(table: Table) -> Iterator[Entries]:
    """For a table with a store, whose entries arrive in host memory. There is at least one."""
    core, tensors = table._core, is_torch(table.dtype)
    left, export = core.without_writes(lambda: (len(table), core.export_all(table._stream())))
    # One more finds the end, where the count is checked.
    size = min(rows_in_page(table.dim), left + 1)
    buffers = EntryBuffers(table, Arrays("cpu", tensors), size)
    for _ in range(left // size + 1):
        export.next_page(buffers.native)
        keys, rows, scores = buffers.entries()
        if tensors:
            keys, rows, scores = (each.to(table.device) for each in (keys, rows, scores))
        yield keys, rows, scores

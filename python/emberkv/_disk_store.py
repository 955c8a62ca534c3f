"""A store in a local folder, on RocksDB."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from numpy.typing import ArrayLike

from emberkv import _core
from emberkv._checks import check_integer
from emberkv._store import Keys, Store, as_keys

_PART_PREFIX = "table-"


class DiskStore(Store):
    """Keeps a table's other keys in the folder `path`, which should be on a fast local disk.

    The folder is scratch space: only a checkpoint carries the keys from one run to the next. In a
    collection, each table and each rank gets a subfolder, so they can all be given one DiskStore.

    The table makes the folder and locks it. It raises StoreError, and changes nothing, if the
    folder is in use, belongs to another table, or holds anything else. A table that load() makes
    may take the folder of the table that was saved, and empties it.

    Args:
        cache_bytes: Host memory, for each table, for RocksDB's indexes and filters and for rows
            that were read lately. A read takes one access to the disk while they fit.
        overwrite: Lets a table take a folder that another table has left, and discard what is in
            it. A folder that is in use, or that no DiskStore made, is still refused.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        cache_bytes: int = _core.default_cache_bytes,
        overwrite: bool = False,
    ) -> None:
        if not os.fspath(path) or "://" in os.fspath(path):
            raise ValueError(f"path must name a local folder, not {path!r}")
        self.path = Path(path).expanduser().absolute()
        self.cache_bytes = check_integer("cache_bytes", cache_bytes)
        self.overwrite = bool(overwrite)
        self._core = _core.disk_store(self.path, self.cache_bytes, self.overwrite)

    def get(self, keys: ArrayLike) -> list[bytes | None]:
        return self._core.get(as_keys(keys))

    def put(self, keys: ArrayLike, values: list[bytes]) -> None:
        self._core.put(as_keys(keys), [*values])

    def erase(self, keys: ArrayLike) -> None:
        self._core.erase(as_keys(keys))

    def scan(self) -> Iterator[tuple[Keys, list[bytes]]]:
        scan = self._core.scan()
        while (page := scan.next_page())[1]:
            yield page

    def clear(self) -> None:
        self._core.clear()

    def open(self, owner: int) -> None:
        self._core.open(owner)

    def close(self) -> None:
        self._core.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_core"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._core = _core.disk_store(self.path, self.cache_bytes, self.overwrite)

    def _part(self, name: str) -> Store:
        for entry in os.listdir(self.path) if self.path.is_dir() else ():
            if not entry.startswith(_PART_PREFIX) and entry != "lost+found":
                raise _core.StoreError(
                    f"{self.path}: it holds {entry}, which no collection's DiskStore made. Give "
                    "the store a new or empty folder"
                )
        part = type(self).__new__(type(self))
        part.__setstate__(vars(self) | {"path": self.path / (_PART_PREFIX + quote(name, safe=""))})
        return part

    def _native(self) -> _core.Store:
        if type(self) is not DiskStore:  # Its methods may do more.
            return super()._native()
        return _core.disk_store(self.path, self.cache_bytes, self.overwrite)

    def _seems_in_use(self) -> bool:
        return self.path.exists()

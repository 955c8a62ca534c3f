"""What can stand behind a table, to hold the keys that it has no room for: see docs/store.md."""

from __future__ import annotations

import atexit
import gc
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from emberkv import _core
from emberkv._arrays import Arrays

Keys = NDArray[np.int64]


class Store(ABC):
    """Maps keys to bytes, a batch at a time. Use DiskStore, or implement this for your own store.

    A store serves one table, which calls it from several threads at once. A call must see what the
    calls that have returned did. Nothing need be durable, because checkpoints hold the keys.

    A call that fails must raise. The table raises that exception too, and repeats the call later.
    `keys` is an array of distinct int64, in rising order.
    """

    @abstractmethod
    def get(self, keys: Keys) -> Sequence[bytes | None]:
        """Returns each key's value, in their order, or None if the key is absent."""

    @abstractmethod
    def put(self, keys: Keys, values: list[bytes]) -> None:
        """Stores the values, in place of any that the keys had."""

    @abstractmethod
    def erase(self, keys: Keys) -> None:
        """Removes those of the keys that are present."""

    @abstractmethod
    def scan(self) -> Iterable[tuple[ArrayLike, Sequence[bytes]]]:
        """Yields all keys, once each and in any order, in pages of (keys, values).

        Meanwhile the table may erase keys that it has yielded.
        """

    def clear(self) -> None:
        """Removes all keys. By default it scans and erases them."""
        for keys, _ in self.scan():
            self.erase(np.sort(as_keys(keys)))

    def open(self, owner: int) -> None:  # noqa: B027
        """Comes before all other calls. `owner` identifies the table and those loaded from it.

        The table then clears the store if it has that owner's keys, and refuses it if any others.
        """

    def close(self) -> None:  # noqa: B027
        """Comes after all other calls, if open() has succeeded."""

    def _part(self, name: str) -> Store:
        """The store for the table of this name in a collection."""
        return self

    def _native(self) -> _core.Store:
        return _core.python_store(_CheckedStore(self))

    def _seems_in_use(self) -> bool:
        return id(self) in _in_use


@dataclass(frozen=True)
class StoreUse:
    """How one table uses a store. Inside the package, it can stand wherever a store is given."""

    store: Store
    part: str | None = None
    origin: _core.StoreOrigin | None = None  # If it goes on from another, or has other ranks.

    @staticmethod
    def of(store: Any, **changes: Any) -> Any:
        """None stays None."""
        if not isinstance(store, Store | StoreUse | None):
            raise TypeError(f"store must be like emberkv.DiskStore(path), not {store!r}")
        use = StoreUse(store) if isinstance(store, Store) else store
        return use and replace(use, **changes)

    def native(self) -> _core.Store:
        store = self.store if self.part is None else self.store._part(self.part)
        if store._seems_in_use():
            gc.collect()  # A table that the program has dropped may still have it.
        return store._native()


def as_keys(keys: ArrayLike) -> Keys:
    converted: Keys = Arrays("cpu", gives_tensors=False).keys(keys)
    return converted


_in_use: dict[int, _CheckedStore] = {}


class _CheckedStore:
    """What C++ calls. It turns a store's mistakes into errors that name them."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def open(self, owner: int) -> None:
        if _in_use.setdefault(id(self._store), self) is not self:
            raise _core.StoreError(
                "the store is in use by another table. Delete that, or give each a store of its own"
            )
        try:
            self._store.open(owner)
        except BaseException:
            del _in_use[id(self._store)]
            raise

    def close(self) -> None:
        try:
            self._store.close()
        finally:
            del _in_use[id(self._store)]

    def get(self, keys: Keys) -> list[bytes | None]:
        return self._values("get", self._store.get(keys))

    def scan(self) -> Iterator[tuple[Keys, list[bytes | None]]]:
        """It ends with an empty page."""
        for keys, values in self._store.scan():
            if len(page := as_keys(keys)):
                yield page, self._values("scan", values)
        yield np.empty(0, np.int64), []

    def _values(self, call: str, values: Any) -> list[bytes | None]:
        name = f"{type(self._store).__name__}.{call}()"
        if not isinstance(values, Iterable):
            raise TypeError(f"{name} must give a value for each key, not {values!r}")
        values = [
            bytes(each) if isinstance(each, bytearray | memoryview) else each for each in values
        ]
        for each in values:
            if not (each is None or (isinstance(each, bytes) and each)):
                raise TypeError(f"{name} must give the bytes that were put, or None, not {each!r}")
        return values  # type: ignore[no-any-return]


atexit.register(_core.close_gate)
os.register_at_fork(after_in_child=_core.renew_gate)

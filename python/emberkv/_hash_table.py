"""The hash table, for NumPy arrays and PyTorch tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from emberkv import _core
from emberkv._arrays import Arrays, as_buffer, is_torch
from emberkv._checkpoint import (
    Checkpointed,
    OnProgress,
    Path,
    Share,
    find_table,
    load_options,
    overrides,
)
from emberkv._checks import DTYPES, check_choice, check_integer, check_scores, name_of
from emberkv._core import Call
from emberkv._device import capturing, current_stream, resolve_device
from emberkv._entries import EntryBuffers, resident_pages, stored_pages
from emberkv._filter import native_filter
from emberkv._options import AllocatorName, Policy, native_options, place, resolve_dtype
from emberkv._prefetch import Prefetcher
from emberkv._statistics import Statistics, StoreStatistics, TierStatistics
from emberkv._store import Store, StoreUse

if TYPE_CHECKING:
    import torch

Array = TypeVar("Array", NDArray[Any], "torch.Tensor")

INSERTING = (Call.insert_or_assign, Call.insert_and_evict, Call.find_or_insert)


class Outcome(IntEnum):
    """What a call did with one key."""

    ABSENT = 0  #: Not in the table, and the call did not try to insert it.
    FOUND = 1  #: In the table before the call.
    INSERTED = 2  #: New, and now in the table.
    REFUSED = 3  #: New, and there was no row for it. Or pinned, and so not erased.


class HashTable(Checkpointed):
    """Maps 64-bit keys to rows of `dim` elements, and evicts low-scoring keys when full.

    `keys` is a flat array of any integers, which may repeat. `values` and `deltas` have the shape
    (len(keys), dim) and the table's dtype. `scores` has one score for each key, and is only for the
    "custom" policy, under which inserts require it. Scores are unsigned: uint64 in NumPy, and the
    same bits as int64 in PyTorch.

    Results are new NumPy arrays or tensors, as the keys were; a call without keys returns tensors
    if `dtype` is PyTorch's. Outcomes come as a uint8 array, with one for each key.

    A table on a GPU needs PyTorch, and works on its current stream. With tensors, only calls marked
    "Waits" block the host, and inserts into a table that may have to grow.

    The constructor and every call raise TypeError for an argument of the wrong type or dtype,
    ValueError for a wrong shape, device or value, and MemoryError if the table cannot allocate;
    the table is then as it was. They raise RuntimeError if the GPU is missing or CUDA fails.

    Args:
        capacity: How many keys the table holds.
        dim: Elements in a row.
        policy: Which keys a full table evicts: "lru", "lfu", "epoch_lru", "epoch_lfu", "custom"
            (those with the lowest `scores`) or "no_eviction" (it refuses new keys).
        device: "cpu", "cuda" or "cuda:N".
        dtype: The rows' NumPy or PyTorch dtype. A bfloat16 table always returns tensors.
        max_capacity: If given, the table grows to this before it evicts anything.
        allocator: "torch" takes GPU memory from PyTorch's caching allocator, and "cuda" from
            cudaMallocAsync.
        track_changes: Lets save_delta() tell what has changed, for 32 bytes a key.
        track_age: Records the epoch of each key's last use, for 4 bytes a key, so that set_epoch()
            and expire() work under every policy.
        hbm_budget: The most bytes of padded rows to keep in GPU memory. The rest are in host
            memory.
        store: Such as emberkv.DiskStore(path). It takes the keys that the table has no room for,
            and gives them back when a call names them. The table then loses and refuses no key,
            but every call waits, and raises what the store fails with.
        hash_seed: Keeps outsiders from choosing keys that collide; 0 draws one at random. It
            changes no result.
        lfu_half_life: Under "lfu", counts halve after this many times `capacity` uses; 0 is never.
        threads: The most threads that a call uses on the CPU. By default it follows the process's
            cores, its container's quota and OMP_NUM_THREADS.
    """

    def __init__(
        self,
        capacity: int,
        dim: int,
        *,
        policy: Policy = "lru",
        device: str | torch.device = "cpu",
        dtype: Any = np.float32,
        max_capacity: int | None = None,
        allocator: AllocatorName = "torch",
        track_changes: bool = False,
        track_age: bool = False,
        hbm_budget: int | None = None,
        store: Store | None = None,
        hash_seed: int = 0,
        lfu_half_life: int = _core.Options().lfu_half_life,
        threads: int | None = None,
    ) -> None:
        dtype = resolve_dtype(dtype)
        element = _core.ElementType.__members__.get(name_of(dtype), _core.ElementType.opaque)
        device = resolve_device(device)
        options = native_options(locals())
        self._attach(_core.make_table(options, element, dtype.itemsize), device, dtype)

    @classmethod
    def load(
        cls,
        path: Path,
        *,
        device: str | torch.device = "cpu",
        allocator: AllocatorName = "torch",
        threads: int | None = None,
        dtype: Any = None,
        capacity: int | None = None,
        max_capacity: int | None = None,
        hbm_budget: int | None = None,
        track_changes: bool | None = None,
        track_age: bool | None = None,
        store: Store | None = None,
        share: Share | None = None,
        keep_highest: bool = False,
        table: str | None = None,
        progress: OnProgress | None = None,
    ) -> HashTable:
        """Makes a table from the full checkpoint at `path`, with the saved options. Waits.

        The arguments are the constructor's and load_from's; None keeps what was saved. `dtype` must
        name the saved type, and only chooses between NumPy's and PyTorch's. A table that had a
        store and gets none holds all its keys itself, and grows rather than evict.

        Raises CheckpointError if the checkpoint is damaged, is a delta, or has more keys than fit
        without `keep_highest`, and OSError if the system cannot read a file.
        """
        device = resolve_device(device)
        stores = [None if store is None else StoreUse.of(store).native()]
        changes = overrides(capacity, max_capacity, hbm_budget, track_changes, track_age, stores)
        place(changes, device, allocator, threads)
        options = load_options(
            current_stream(device), False, share, keep_highest, False, table, progress
        )
        core, info = _core.load_table(os.fspath(path), options, changes)
        saved = find_table(info.as_dict(), table, path)["dtype"]
        check_choice(f"{path}: its dtype", saved, DTYPES)
        dtype = resolve_dtype(saved if dtype is None else dtype)
        check_choice(f"{path}: dtype", name_of(dtype), [saved])
        loaded = cls.__new__(cls)
        loaded._attach(core, device, dtype)
        return loaded

    def _attach(self, core: _core.Table, device: str, dtype: Any) -> None:
        options = core.options()
        self._core = core
        self._dim = options.dim
        self._max_capacity = options.max_capacity
        self._policy = options.policy.name
        self._has_store = options.has_store
        self._device = device
        self._dtype = dtype
        self._prefetcher = Prefetcher(device)

    # Reading. These leave scores alone.

    def find(self, keys: Array) -> tuple[Array, Array]:
        """Returns the keys' rows, and a bool for each key that says whether it was found.

        The rows of absent keys are zeros. It changes no score: see find_and_update().
        """
        return self._find(Call.find, keys)

    def contains(self, keys: Array) -> Array:
        """Returns a bool for each key: whether it is in the table. It changes no score."""
        found: Array = self._run(Call.locate, *self._take(keys)) == Outcome.FOUND
        return found

    def prefetch(self, keys: Array) -> None:
        """Starts to fetch the keys' rows, for a coming call on them. It changes no result.

        It reads from the store, and copies to GPU memory what `hbm_budget` leaves in host memory.
        It waits if there is a store, and the first time that it gets this many keys. Raises
        RuntimeError during CUDA graph capture.
        """
        _, batch = self._take(keys)
        self._prefetcher.run([batch], lambda stream: self._core.prefetch(as_buffer(batch), stream))
        self.contains(batch[:0])

    # Inserting. A new key takes a free row, else a colder key's row, else it is refused.

    def insert_or_assign(self, keys: Array, values: Array, scores: Array | None = None) -> Array:
        """Stores each key with its row of `values`, and returns an Outcome for each.

        A key that is already in the table is overwritten. If a key repeats, its last row counts. A
        full table evicts keys with low scores to make room, or else refuses the new key.
        """
        return self._write(Call.insert_or_assign, keys, "values", values, scores)

    def insert_and_evict(
        self, keys: Array, values: Array, scores: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Inserts as insert_or_assign() does, and returns what did not stay in the table. Waits.

        The result is (keys, rows, scores): first those that were evicted, then those refused.
        """
        arrays, batch = self._take(keys)
        rows = self._rows(arrays, "values", values, batch)
        buffers = EntryBuffers(self, arrays, len(batch))
        self._run(Call.insert_and_evict, arrays, batch, scores, rows, evicted=buffers.native)
        return buffers.entries()

    def find_or_insert(
        self, keys: Array, values: Array, scores: Array | None = None
    ) -> tuple[Array, Array]:
        """Inserts the absent keys with their `values`, and returns each key's row and Outcome.

        A refused key's row is its row of `values`. `values` itself is not changed.
        """
        arrays, batch = self._take(keys)
        rows = arrays.copy(self._rows(arrays, "values", values, batch))
        outcomes = self._run(Call.find_or_insert, arrays, batch, scores, rows, rows)
        return arrays.give(rows), outcomes

    # Updating. Absent keys stay absent.

    def find_and_update(self, keys: Array, scores: Array | None = None) -> tuple[Array, Array]:
        """Returns what find() does, and updates the scores, so that keys read often stay."""
        return self._find(Call.find_and_update, keys, scores)

    def assign(self, keys: Array, values: Array, scores: Array | None = None) -> Array:
        """Overwrites the rows of the keys that are in the table, and returns an Outcome for each.

        Absent keys stay absent. If a key repeats, its last row counts.
        """
        return self._write(Call.assign, keys, "values", values, scores)

    def scatter_add(self, keys: Array, deltas: Array, scores: Array | None = None) -> Array:
        """Adds each row of `deltas` to its key's row, and returns an Outcome for each key.

        Absent keys stay absent. The deltas of a repeated key are summed in an order that depends
        only on the batch. Raises ValueError unless the dtype is a float, int8, int32 or int64.
        """
        return self._write(Call.scatter_add, keys, "deltas", deltas, scores)

    def pin(self, keys: Array) -> Array:
        """Keeps the keys from being evicted or erased, and returns an Outcome for each.

        Pins add up: a key stays pinned until it has been unpinned as often. clear() still removes
        it.
        """
        return self._mark(Call.pin, keys)

    def unpin(self, keys: Array) -> Array:
        """Removes one pin for each occurrence of a key, down to 0, and returns their Outcomes."""
        return self._mark(Call.unpin, keys)

    # Removing.

    def erase(self, keys: Array) -> Array:
        """Removes the keys. Returns FOUND for each one erased, REFUSED if pinned, or ABSENT."""
        return self._mark(Call.erase, keys)

    def erase_if(
        self,
        *,
        min_score: int | None = None,
        max_score: int | None = None,
        min_key: int | None = None,
        max_key: int | None = None,
        key_mask: int | None = None,
        key_pattern: int | None = None,
    ) -> int:
        """Erases the unpinned keys that meet all conditions given, and returns how many. Waits.

        Ranges include both ends, and keys compare as int64. `key & key_mask` must be `key_pattern`.

        Raises TypeError if there is no condition, or only one of `key_mask` and `key_pattern`, and
        ValueError if `key_pattern` has bits outside `key_mask`.
        """
        conditions = native_filter(min_score, max_score, min_key, max_key, key_mask, key_pattern)
        count = self._own_arrays().new((1,), "int64")
        self._core.erase_if(conditions, as_buffer(count), self._stream())
        return int(count[0])

    def evict(self, count: int) -> tuple[Any, Any, Any]:
        """Removes the `count` unpinned keys with the lowest scores, or all if there are fewer.

        Waits, and returns their (keys, rows, scores), unsorted. Raises ValueError with a store.
        """
        buffers = EntryBuffers(
            self, self._own_arrays(), min(check_integer("count", count), self.capacity)
        )
        self._core.evict(buffers.native, self._stream())
        return buffers.entries()

    def expire(self, age: int) -> Any:
        """Erases the unpinned keys that were last used more than `age` ago, and returns how many.

        With `track_age` or an epoch policy, `age` counts epochs. Otherwise it counts the calls that
        inserted or updated keys, and under "lfu" and "custom" this raises ValueError.

        Waits, except while a CUDA graph is being captured: the count is then a tensor.
        """
        count = self._own_arrays().new((1,), "int64")
        self._core.expire(check_integer("age", age), as_buffer(count), self._stream())
        return count[0] if capturing(self.device) else int(count[0])

    def clear(self) -> None:
        """Removes every key, pinned or not. The capacity, epoch and statistics stay."""
        self._core.clear(self._stream())

    # The table as a whole.

    def export(self) -> tuple[Any, Any, Any]:
        """Returns a copy of the whole table as (keys, rows, scores). Waits.

        Other threads' writes wait meanwhile, so the copy shows the table at one moment.
        """
        pages = self._core.without_writes(lambda: list(self.export_pages()))
        keys, rows, scores = zip(*pages, strict=True)
        if is_torch(self.dtype):
            import torch

            return torch.cat(keys), torch.cat(rows), torch.cat(scores)
        return np.concatenate(keys), np.concatenate(rows), np.concatenate(scores)

    def export_pages(self) -> Iterator[tuple[Any, Any, Any]]:
        """Yields (keys, rows, scores) in pieces of bounded size, for a table too large to copy.

        Waits for each piece. Raises RuntimeError if the table is written to between the first piece
        and the last.
        """
        return stored_pages(self) if self._has_store else resident_pages(self)

    def reserve(self, capacity: int) -> None:
        """Grows the table to hold `capacity` keys, or does nothing if it already can.

        Waits if it grows past `hbm_budget`. Raises ValueError if `capacity` is over max_capacity.
        """
        self._core.reserve(check_integer("capacity", capacity), self._stream())

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch that later inserts and updates record, such as int(time.time()).

        It starts at 0, and goes up to 2**32 - 1. Keys that were used before the first date count
        as used then, and not in 1970. "Ages" in docs/contract.md says what a date is, and which
        epoch the keys get around a load. Raises ValueError without `track_age` or an epoch policy.
        """
        self._core.set_epoch(check_integer("epoch", epoch, bits=32), self._stream())

    def statistics(self) -> Statistics:
        """Returns the table's size, counters and memory use. Waits."""
        counts, hbm, host, store = self._core.statistics(self._stream())
        tiers = {"hbm_tier": TierStatistics(*hbm), "host_tier": TierStatistics(*host)}
        return Statistics(**counts | tiers, store=StoreStatistics(*store))

    def __len__(self) -> int:
        """Returns how many keys are in the table and its store. Waits."""
        return self.statistics().size

    @property
    def capacity(self) -> int:
        """How many keys the table can hold without growing."""
        return self._core.capacity()

    @property
    def max_capacity(self) -> int:
        """The capacity at which the table stops growing and starts to evict or refuse keys."""
        return self._max_capacity

    @property
    def dim(self) -> int:
        """How many elements each row has."""
        return self._dim

    @property
    def policy(self) -> str:
        """The name of the eviction policy, such as "lru"."""
        return self._policy

    @property
    def device(self) -> str:
        """Where the table runs: "cpu" or "cuda:N"."""
        return self._device

    @property
    def dtype(self) -> Any:
        """The rows' element type, as a NumPy or a PyTorch dtype."""
        return self._dtype

    def __repr__(self) -> str:
        return (
            f"HashTable(capacity={self.capacity}, dim={self.dim}, policy={self.policy!r}, "
            f"device={self.device!r}, dtype={name_of(self.dtype)})"
        )

    def _subject(self) -> _core.Subject:
        return _core.Subject(self._core, name_of(self.dtype))

    def _stream(self) -> int:
        return current_stream(self.device)

    def _has_room_for(self, keys: int) -> bool:
        return self._has_store or keys <= self.max_capacity

    def _own_arrays(self) -> Arrays:
        return Arrays(self.device, is_torch(self.dtype))

    def _take(self, keys: Any) -> tuple[Arrays, Any]:
        arrays = Arrays(self.device, is_torch(keys) or name_of(self.dtype) == "bfloat16")
        return arrays, arrays.keys(keys)

    def _rows(self, arrays: Arrays, name: str, rows: Any, batch: Any) -> Any:
        return arrays.rows(name, rows, (len(batch), self.dim), name_of(self.dtype))

    def _find(self, call: Call, keys: Array, scores: Any = None) -> tuple[Array, Array]:
        arrays, batch = self._take(keys)
        rows = arrays.new((len(batch), self.dim), name_of(self.dtype), zeroed=True)
        outcomes = self._run(call, arrays, batch, scores, rows_out=rows)
        return arrays.give(rows), outcomes == Outcome.FOUND

    def _mark(self, call: Call, keys: Array) -> Array:
        outcomes: Array = self._run(call, *self._take(keys))
        return outcomes

    def _write(self, call: Call, keys: Array, name: str, rows: Array, scores: Any) -> Array:
        arrays, batch = self._take(keys)
        outcomes: Array = self._run(
            call, arrays, batch, scores, self._rows(arrays, name, rows, batch)
        )
        return outcomes

    def _run(
        self,
        call: Call,
        arrays: Arrays,
        batch: Any,
        scores: Any = None,
        rows_in: Any = None,
        rows_out: Any = None,
        evicted: _core.EntryBuffers | None = None,
    ) -> Any:
        check_scores("scores", scores, self.policy, needed=call in INSERTING)
        if scores is not None:
            scores = arrays.scores(scores, len(batch))
        outcomes = arrays.new((len(batch),), "uint8")
        buffers = map(as_buffer, (batch, scores, rows_in, rows_out, outcomes))
        self._core.run(call, self._stream(), evicted, *buffers)
        return arrays.give(outcomes)

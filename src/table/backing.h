// Makes a table and its store act as one table with room for everything.
//
// Before a call runs, the host brings in those of its keys that are in the store, and makes room
// for them and for its new keys. The call itself then runs as in any table, and never evicts.
//
// A key that is in the table may have an older copy in the store. A call on the whole table first
// *flushes* those that have changed, and then goes through the store alone.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "src/memory/scratch.h"
#include "src/store/stored_entries.h"
#include "src/sync/table_lock.h"
#include "src/table/passes/entries.h"
#include "src/table/passes/spill.h"
#include "src/table/storage/storage.h"

namespace emberkv::detail {

/// Every call waits. Those that take a guard need the write lock, except for flush() and scan().
template <class Backend>
class Backing {
  using Guard = typename Backend::StreamGuard;

 public:
  Backing(const Guard& guard, const Options& options, const StoreOrigin* from, Storage& storage,
          const MemorySource& memory)
      : options_(options),
        storage_(storage),
        scratch_(memory),
        staging_(memory.of_kind(Backend::kSharedMemory)) {
    const StoreOrigin origin = from != nullptr ? *from : StoreOrigin{};
    entries_ = origin.entries != nullptr
                   ? origin.entries
                   : std::make_shared<StoredEntries>(options.store, origin.owner,
                                                     layout().row_bytes, layout().state_bytes);
    only_stored_ = origin.size;
    fill(guard.queue(), &root()->pool.halvings, 1, origin.halvings);
  }

  void release(Stream stream) noexcept {
    scratch_.release(stream);
    staging_.release(stream);
  }

  StoredEntries& entries() const { return *entries_; }

  /// It rises whenever keys leave the table.
  uint64_t departures() const { return departures_; }

  StoreStatistics statistics() const {
    return {only_stored_, entries_->client().keys_read(), hits_, writes_};
  }

  /// Afterwards the table has all of these keys that exist and, if the call `adds`, free rows for
  /// the others. If it throws, some keys may have moved, but none has changed.
  void bring_in(const Guard& guard, const Batch& batch, bool adds, bool skips_padding = false) {
    read_in(guard, absent_among(guard, batch, skips_padding), batch, adds);
  }

  void read_ahead(const Guard& guard, const Batch& batch) {
    entries_->client().read_ahead(absent_among(guard, batch, true));
  }

  /// For a new table. This key never goes to the store, so no batch needs to ask for it there.
  void set_padding(const Guard& guard, Key key) {
    if (only_stored_ > 0) read_in(guard, {key}, {}, false);
    padding_ = key;
  }

  /// remove() takes keys out of the table. This takes their copies out of the store.
  template <class Remove>
  void erase(const Guard& guard, const Remove& remove) {
    entries_->client().wait_for_room();
    take_staging(guard);  // While the allocator may still refuse.
    ++departures_;
    remove();
    const size_t removed = fetch(guard.queue(), &root()->just_freed);
    whole_or_stale([&] {
      in_pages(guard, removed,
               [&](size_t first, const Columns& page) { erase_copies(guard, first, page); });
    });
  }

  /// Erases the unpinned keys for which test(entry, pool) holds, and returns how many. The table
  /// itself must have no such key.
  template <class Test>
  size_t erase_stored(const Guard& guard, const Test& test) {
    const Pool pool = fetch(guard.queue(), &root()->pool);
    const StoredEntries::Cursor next = scan(guard);
    const uint64_t before = only_stored_;
    std::vector<Key> keys;
    for (const StoredEntry* entry = next(); entry != nullptr || !keys.empty();) {
      for (; entry != nullptr && keys.size() < kMostInPage; entry = next()) {
        if (entry->pins == 0 && test(*entry, pool)) keys.push_back(entry->key);
      }
      entries_->client().wait_for_room();
      only_stored_ -= keys.size();
      whole_or_stale([&] { entries_->erase(std::exchange(keys, {})); });
    }
    return before - only_stored_;
  }

  /// For a table that has just been emptied.
  void clear() {
    ++departures_;
    only_stored_ = 0;
    stored_prints_.clear();
    entries_->clear();
  }

  /// Returns the origin of a table that is to take this one's place.
  StoreOrigin flush(const Guard& guard) {
    const std::scoped_lock lock(flushing_);
    const Pool pool = fetch(guard.queue(), &root()->pool);
    in_pages(guard, pool.size > 0 ? pool.capacity : 0, [&](size_t first, const Columns& page) {
      write_changed(guard, {first, nullptr}, page, pool);
    });
    return {entries_->owner(), entries_, pool.size + only_stored_, pool.halvings};
  }

  /// Goes through all keys, wherever they are.
  StoredEntries::Cursor scan(const Guard& guard) {
    const StoreOrigin flushed = flush(guard);
    return entries_->scan(flushed.size, flushed.halvings);
  }

  /// The cursor needs no guard, and may outlive the table.
  EntryCursor export_all(const Guard& guard, const std::shared_ptr<const TableLock>& lock) {
    return [next = scan(guard), entries = entries_, writes = lock->writes(), lock](
               const Entries<void>& out, size_t n) {
      const Columns to{n,       out.keys, out.scores,
                       nullptr, nullptr,  static_cast<std::byte*>(out.rows)};
      for (size_t given = 0; lock->writes() == writes; ++given) {
        const StoredEntry* entry = given < n ? next() : nullptr;
        if (entry == nullptr) return given;
        entries->copy(*entry, to, given);
      }
      throw Error(
          "the table was written to during its export, so the pages would not fit together");
    };
  }

  std::shared_ptr<StoreBaseline> begin_baseline(const Guard& guard) {
    flush(guard);
    const std::scoped_lock lock(flushing_);
    return entries_->begin_baseline();
  }

  /// The table's own, under Options::track_changes.
  std::shared_ptr<StoreBaseline> baseline;

 private:
  static constexpr size_t kMostInPage = size_t{1} << 16;
  static constexpr size_t kPageBytes = size_t{16} << 20;
  static constexpr uint64_t kUnknownCopy = ~uint64_t{0};

  Root* root() const { return storage_.root(); }
  const RowLayout& layout() const { return storage_.layout(); }

  template <class LayOut>
  static void take(Scratch& scratch, const Guard& guard, const LayOut& lay_out) {
    const size_t bytes = measure(lay_out);
    if (!scratch.holds(bytes)) scratch.grow(bytes, guard.stream());
    Arena arena(scratch.data());
    lay_out(arena);
  }

  /// A page in memory that both the host and the device can reach.
  Columns take_staging(const Guard& guard) {
    const size_t fit = kPageBytes / (layout().row_bytes + layout().state_bytes);
    const size_t n = std::clamp<size_t>(fit, 1, std::min(kMostInPage, storage_.capacity()));
    Columns page{n};
    take(staging_, guard, [&](Arena& arena) {
      page.keys = arena.take<Key>(n);
      page.scores = arena.take<Score>(n);
      page.pins = arena.take<uint32_t>(n);
      page.numbers = arena.take<uint32_t>(n);
      page.rows = arena.take<std::byte>(n * layout().row_bytes);
      page.state = arena.take<std::byte>(n * layout().state_bytes);
      if (options_.track_age) page.epochs = arena.take<uint32_t>(n);
    });
    stored_prints_.resize(storage_.capacity());
    return page;
  }

  /// Calls body(first, page) for each page of n entries.
  template <class Body>
  void in_pages(const Guard& guard, size_t n, const Body& body) {
    if (n == 0) return;
    Columns page = take_staging(guard);
    for (size_t first = 0, most = page.size; first < n; first += most) {
      page.size = std::min(most, n - first);
      body(first, page);
    }
  }

  void read_in(const Guard& guard, const std::vector<Key>& absent, const Batch& spared, bool adds) {
    if (absent.empty()) return;
    const Store::Values values = entries_->client().read(absent);
    std::vector<size_t> stored;
    for (size_t i = 0; i < absent.size(); ++i) {
      if (entries_->is_entry(absent[i], values[i])) stored.push_back(i);
    }
    if (stored.empty() && !adds) return;

    const Pool pool = fetch(guard.queue(), &root()->pool);
    make_room(guard, pool, spared, adds ? absent.size() : stored.size());
    in_pages(guard, stored.size(), [&](size_t first, const Columns& page) {
      for (size_t j = 0; j < page.size; ++j) {
        const size_t i = stored[first + j];
        entries_->copy(entries_->decode(absent[i], values[i], pool.halvings), page, j);
      }
      restore(guard, page);
    });
  }

  /// They are distinct, and in rising order.
  std::vector<Key> absent_among(const Guard& guard, const Batch& batch, bool skips_padding) {
    const auto& queue = guard.queue();
    ListAbsent pass{root(), batch, skips_padding && padding_, padding_.value_or(0)};
    take(scratch_, guard, [&](Arena& arena) {
      pass.count = arena.take<uint32_t>(1);
      pass.absent = arena.take<Key>(batch.size);
    });
    fill(queue, pass.count, 1, 0U);
    queue.for_each(batch.size, pass);
    std::vector<Key> absent(fetch(queue, pass.count));
    if (absent.empty()) return absent;
    queue.copy_and_wait(absent.data(), pass.absent, absent.size() * sizeof(Key));
    std::sort(absent.begin(), absent.end());
    absent.erase(std::unique(absent.begin(), absent.end()), absent.end());
    return absent;
  }

  /// If the call's own keys and the pinned ones leave too little, it adds rows beyond the capacity.
  void make_room(const Guard& guard, const Pool& pool, const Batch& batch, size_t rows) {
    const size_t most = options_.max_capacity;
    size_t size = pool.size + rows;
    if (size > most) size -= evict(guard, pool, batch, std::min<size_t>(size - most, pool.size));
    if (size <= pool.capacity) return;
    if (size > kMaxCapacity)
      throw OutOfMemory("a call's keys and the pinned ones are more than kMaxCapacity");
    const size_t larger = size <= most ? std::clamp(2 * size_t{pool.capacity}, size, most)
                                       : std::min(size + (size - most) / 4, kMaxCapacity);
    storage_.grow(guard.queue(), guard.stream(), larger);
  }

  /// Returns how many of the n it found.
  size_t evict(const Guard& guard, const Pool& pool, const Batch& spared, size_t n) {
    if (n == 0) return 0;
    const auto& queue = guard.queue();
    PickVictims pick{root(), static_cast<uint32_t>(n), nullptr, nullptr, nullptr};
    take(scratch_, guard, [&](Arena& arena) {
      pick.count = arena.take<uint32_t>(1);
      pick.victims = arena.take<RowNumber>(n);
      pick.scores = arena.take<Score>(n);
    });
    if (!pool.ever_pinned) fill(queue, &root()->pool.ever_pinned, 1, true);  // So that marks count.
    const size_t marks = spared.size + (padding_ ? 1 : 0);
    queue.for_each(marks, MarkSpared{root(), spared, padding_.value_or(0), true});
    run_team(queue, team_work(n, pool.capacity), pick);
    queue.for_each(marks, MarkSpared{root(), spared, padding_.value_or(0), false});

    const size_t picked = fetch(queue, pick.count);
    ++departures_;
    in_pages(guard, picked, [&](size_t first, const Columns& page) {
      write_changed(guard, {0, pick.victims + first}, page, pool);
      run_team(queue, page.size,
               RemoveVictims{root(), static_cast<uint32_t>(page.size), pick.victims + first});
      for (size_t j = 0; j < page.size; ++j) stored_prints_[page.numbers[j]] = 0;
      only_stored_ += page.size;
    });
    return picked;
  }

  void write_changed(const Guard& guard, RowList rows, const Columns& page, const Pool& pool) {
    entries_->client().wait_for_room();
    read_entries(guard.queue(), layout(), {root(), rows, page, 0}, page.size);
    guard.queue().wait();
    std::vector<size_t> changed;
    std::vector<uint64_t> prints(page.size);
    for (size_t j = 0; j < page.size; ++j) {
      if (page.pins[j] == Pool::kFree) continue;
      prints[j] = entries_->fingerprint(page, j);
      if (stored_prints_[page.numbers[j]] != prints[j]) changed.push_back(j);
    }
    for (const size_t j : changed) stored_prints_[page.numbers[j]] = kUnknownCopy;
    entries_->write(page, changed, pool.halvings);
    for (const size_t j : changed) stored_prints_[page.numbers[j]] = prints[j];
    writes_ += changed.size();
  }

  /// For one page of the keys that the latest call has removed.
  void erase_copies(const Guard& guard, size_t first, const Columns& page) {
    guard.queue().for_each(page.size, ReadFreed{root(), first, page});
    guard.queue().wait();
    std::vector<Key> copied;
    for (size_t j = 0; j < page.size; ++j) {
      if (std::exchange(stored_prints_[page.numbers[j]], 0) != 0) copied.push_back(page.keys[j]);
    }
    entries_->erase(std::move(copied));
  }

  /// The keys already count as gone. If their copies stayed, they would come back.
  template <class Erase>
  void whole_or_stale(const Erase& erase) {
    try {
      erase();
    } catch (...) {
      entries_->client().mark_stale();
      throw;
    }
  }

  void restore(const Guard& guard, const Columns& page) {
    const auto& queue = guard.queue();
    queue.for_each(page.size, TakeFreeRow{root(), page});
    write_entries(queue, layout(), {root(), page, page.numbers, nullptr});
    queue.for_each(1, CountRestored{root(), static_cast<uint32_t>(page.size)});
    queue.wait();
    for (size_t j = 0; j < page.size; ++j)
      stored_prints_[page.numbers[j]] = entries_->fingerprint(page, j);
    only_stored_ -= page.size;
    hits_ += page.size;
  }

  const Options& options_;
  Storage& storage_;
  Scratch scratch_;
  Scratch staging_;
  std::shared_ptr<StoredEntries> entries_;

  /// By row: the fingerprint of its copy, 0 if it has none, or kUnknownCopy if a write broke off.
  std::vector<uint64_t> stored_prints_;
  std::optional<Key> padding_;
  uint64_t only_stored_ = 0;
  uint64_t departures_ = 0;
  uint64_t hits_ = 0;
  std::atomic<uint64_t> writes_ = 0;
  ForkSafe<std::mutex> flushing_;  // A save and an export may overlap.
};

}  // namespace emberkv::detail

#pragma once

#include "emberkv/detail/table/index.h"
#include "emberkv/detail/table/pool.h"
#include "emberkv/detail/table/rows.h"

namespace emberkv::detail {

/// The ages of some of the latest victims: at least kEnough of them, once there were so many.
struct VictimAges {
  static constexpr uint32_t kOneIn = 256;  // Of a call's victims, beginning with the first.
  static constexpr uint64_t kEnough = 8;

  EMBERKV_SHARED void note(uint32_t j, const Pool& pool, RowNumber row, Score score) {
    constexpr uint64_t kOldest = uint64_t{1} << 41;  // So that no call overflows the sum.
    if (j % kOneIn == 0) atomic_add(&sum, lesser(pool.age(row, score), kOldest));
  }

  EMBERKV_SHARED void end_call(uint32_t victims) {
    count += divide_up(victims, kOneIn);
    if (count >= kEnough) *this = {0, 0, sum, count};
  }

  uint64_t sum;
  uint64_t count;
  uint64_t earlier_sum;
  uint64_t earlier_count;
};

struct Counters {
  uint64_t hits;
  uint64_t misses;
  uint64_t inserts;
  uint64_t evictions;
  uint64_t refusals;
  uint64_t skipped_updates;
  uint64_t hbm_hits;
  uint64_t host_hits;
  uint64_t swaps;  // Each took one row into HBM and one out.
  VictimAges victim_ages;
};

struct SavedRow;

/// What the table held when it was last saved.
struct Baseline {
  SavedRow* saved_rows;  // Null unless changes are tracked.
  uint64_t halvings;
};

/// What statistics() reads, copied while it has the lock.
struct StatisticsCopy {
  uint32_t epoch;
  uint32_t size;
  Counters counters;
};

/// The root of a table, in the table's own memory. Passes reach everything through it, and its
/// address never changes, so a captured graph or a DeviceView stays valid when the table grows.
struct Root {
  /// While this stays the same, no key has come or gone.
  EMBERKV_SHARED uint64_t turnover() const {
    return (uint64_t{restores} << 40) + 2 * counters.inserts - pool.size;
  }

  Index index;
  Rows rows;
  Pool pool;

  /// How many rows the latest call freed. They are the top of the pool's free stack.
  uint32_t just_freed;

  uint32_t restores;  // From checkpoints or a store, whose keys do not count as inserts.

  Baseline baseline;

  /// Whether the running call has named a key that is not in the table.
  alignas(128) uint32_t missed;

  alignas(128) Counters counters;  // Atomics hit these, so they keep off the lines above.
  StatisticsCopy statistics_copy;
};

EMBERKV_SHARED inline void note_miss(Root& root) {
  if (peek(&root.missed) == 0) poke(&root.missed, 1);
}

/// The pool already lists the row under its key, and does not change during the pass.
EMBERKV_SHARED inline void link_row(const Index& index, const Pool& pool, Key key, RowNumber row) {
  index.link(key, row,
             [&](RowNumber other) { return pool.in_use(other) && pool.keys[other] == key; });
}

}  // namespace emberkv::detail

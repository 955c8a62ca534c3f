// The ways to take keys out: by name, by a mark that a sweep left, or because they are coldest.
// Each lists the rows on the pool's free stack through a scan, so their order repeats.
#pragma once

#include "src/pool/victims.h"
#include "src/table/passes/write.h"

namespace emberkv::detail {

/// A removal's last step, once `freed` rows are listed and unlinked.
EMBERKV_SHARED inline void finish_removal(Root& root, uint32_t freed, size_t* count) {
  root.pool.shrink(freed);
  root.just_freed = freed;
  if (count != nullptr) *count = freed;
}

template <class Team>
EMBERKV_SHARED void unlink_freed(Team& team, const Root& root, uint32_t freed) {
  team.for_each(freed, [&](size_t j) {
    const RowNumber row = root.pool.freed(j);
    root.pool.holds[row] = Pool::kFree;
    root.index.unlink(root.pool.keys[row], row);
  });
}

struct UnlinkNamed : Write {
  EMBERKV_SHARED void operator()(size_t position) const {
    RowNumber row = kNoRow;
    if (!look_up(position, Outcome::kAbsent, row)) return;
    // After a false promise of distinct keys two threads may get here. Only one may free the row.
    const uint32_t holds = atomic_compare_swap(&root->pool.holds[row], 0, Pool::kFree);
    if (holds == 0) {
      root->index.unlink(batch.keys[position], row);
    } else {
      batch.outcomes[position] = holds == Pool::kFree ? Outcome::kAbsent : Outcome::kRefused;
    }
  }
};

struct FreeNamed : Write {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    const uint64_t freed = team.scan(
        batch.size,
        [&](size_t i) -> uint64_t { return batch.outcomes[i] == Outcome::kFound ? 1 : 0; },
        [&](size_t i, uint64_t, uint64_t j) { root->pool.freed(j) = batch.rows[i]; });
    team.finish([&] { finish_removal(*root, static_cast<uint32_t>(freed), nullptr); });
  }
};

template <class Queue>
void erase_batch(const Queue& queue, const Write& write) {
  queue.for_each(write.batch.size, UnlinkNamed{write});
  run_team(queue, write.batch.size, FreeNamed{write});
}

struct RemoveMarked {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    const Pool& pool = root->pool;
    const auto freed = static_cast<uint32_t>(team.scan(
        pool.capacity,
        [&](size_t row) -> uint64_t { return pool.holds[row] == Pool::kMarked ? 1 : 0; },
        [&](size_t row, uint64_t, uint64_t j) { pool.freed(j) = static_cast<RowNumber>(row); }));
    unlink_freed(team, *root, freed);
    team.finish([&] { finish_removal(*root, freed, count); });
  }

  Root* root;
  size_t* count;
};

struct Unmark {
  EMBERKV_SHARED void operator()(size_t row) const {
    if (root->pool.holds[row] == Pool::kMarked) root->pool.holds[row] = 0;
  }

  Root* root;
};

struct RemoveColdest {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    const Pool& pool = root->pool;
    const uint32_t freed = pick_coldest(
        team, pool, n, [&](size_t row, size_t j) { pool.freed(j) = static_cast<RowNumber>(row); });
    unlink_freed(team, *root, freed);
    team.finish([&] {
      finish_removal(*root, freed, nullptr);
      root->counters.evictions += freed;
    });
  }

  Root* root;
  uint32_t n;
};

}  // namespace emberkv::detail

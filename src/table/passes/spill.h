// The passes that move keys between a table and its store: see src/table/backing.h.
#pragma once

#include "src/pool/shortlist.h"
#include "src/store/columns.h"
#include "src/table/passes/remove.h"

namespace emberkv::detail {

/// Lists every occurrence of an absent key, in any order.
struct ListAbsent {
  EMBERKV_SHARED void operator()(size_t i) const {
    const Key key = batch.keys[i];
    if (ignores && key == ignored) return;
    if (root->index.find(key) == kNoRow) absent[atomic_add(count, 1)] = key;
  }

  void prefetch(size_t i) const { root->index.prefetch(batch.keys[i]); }

  const Root* root;
  Batch batch;
  bool ignores;
  Key ignored;
  Key* absent = nullptr;
  uint32_t* count = nullptr;
};

/// The item after the batch's last is the padding.
struct MarkSpared {
  EMBERKV_SHARED Key key(size_t i) const { return i < batch.size ? batch.keys[i] : padding; }

  EMBERKV_SHARED void operator()(size_t i) const {
    const RowNumber row = root->index.find(key(i));
    if (row == kNoRow) return;
    uint32_t* holds = &root->pool.holds[row];
    poke(holds, marked ? peek(holds) | Pool::kMarked : peek(holds) & ~Pool::kMarked);
  }

  void prefetch(size_t i) const { root->index.prefetch(key(i)); }

  const Root* root;
  Batch batch;
  Key padding;
  bool marked;
};

/// Lists n cold rows that are not held, or as many as there are.
struct PickVictims {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    Pool& pool = root->pool;
    const bool by_recency = goes_by_recency(pool.policy) || scores_are_clocks(pool.policy);
    const bool listed = by_recency ? ShortlistEviction<Team>::has_room(pool, n) &&
                                         ShortlistEviction<Team>(team, pool).take(n, victims)
                                   : sample_candidates(team, pool, n, victims, scores);
    const uint32_t picked = listed ? n : pick_coldest(team, pool, n, [&](size_t row, size_t j) {
      victims[j] = static_cast<RowNumber>(row);
    });
    team.finish([&] { *count = picked; });
  }

  Root* root;
  uint32_t n;
  RowNumber* victims;
  Score* scores;  // Scratch.
  uint32_t* count;
};

struct RemoveVictims {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    VictimAges& ages = root->counters.victim_ages;
    team.for_each(n, [&](size_t j) {
      const RowNumber row = root->pool.freed(j) = victims[j];
      ages.note(static_cast<uint32_t>(j), root->pool, row, root->pool.scores[row]);
    });
    unlink_freed(team, *root, n);
    team.finish([&] {
      finish_removal(*root, n, nullptr);
      root->counters.evictions += n;
      ages.end_call(n);
    });
  }

  Root* root;
  uint32_t n;
  const RowNumber* victims;
};

/// Gives an entry a free row, and leaves that in its `numbers`.
struct TakeFreeRow {
  EMBERKV_SHARED void operator()(size_t i) const {
    Pool& pool = root->pool;
    const RowNumber row = entries.numbers[i] = pool.next_free(i);
    pool.keys[row] = entries.keys[i];
    pool.scores[row] = entries.scores[i];
    pool.holds[row] = entries.pins[i];
    if (pool.epochs != nullptr) pool.epochs[row] = entries.epochs[i];
    if (entries.pins[i] > 0) poke(&pool.ever_pinned, true);
  }

  Root* root;
  Columns entries;
};

struct CountRestored {
  EMBERKV_SHARED void operator()(size_t /*once*/) const {
    root->pool.size += n;
    ++root->restores;
  }

  Root* root;
  uint32_t n;
};

/// Lists some of the keys that the latest call has removed, with their rows.
struct ReadFreed {
  EMBERKV_SHARED void operator()(size_t j) const {
    to.numbers[j] = root->pool.next_free(first + j);
    to.keys[j] = root->pool.keys[to.numbers[j]];
  }

  const Root* root;
  size_t first;
  Columns to;
};

}  // namespace emberkv::detail

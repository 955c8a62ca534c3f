// The passes that follow a native call, and turn its results into HierarchicalKV's. A lock is a
// pin.
#pragma once

#include "src/merlin/scores.h"

namespace emberkv::detail {

struct AnswerPosition {
  EMBERKV_SHARED void operator()(size_t position) const {
    Pool& pool = root->pool;
    const RowNumber row = rows[position];
    const bool leads = groups.leader(position) == position;
    if (made_scores != nullptr && leads && outcomes[position] == Outcome::kInserted) {
      pool.scores[row] = made_scores[position] & ~kNewKeyBit;
    }
    if (was_found != nullptr) was_found[position] = outcomes[position] == Outcome::kFound;
    if (scores.data != nullptr && row != kNoRow) scores.set(position, pool.scores[row]);
    if (locks == nullptr) return;

    if (position == 0) pool.ever_pinned = true;
    const bool got = row != kNoRow && lock(&pool.holds[row]);
    locks[position] = got ? &pool.keys[row] : nullptr;
    if (locked != nullptr) locked[position] = got;
  }

  EMBERKV_SHARED bool lock(uint32_t* pins) const {
    if (!shares_locks) return atomic_compare_swap(pins, 0, 1) == 0;
    atomic_add(pins, 1);
    return true;
  }

  Root* root;
  const RowNumber* rows;
  const Outcome* outcomes;
  Groups groups;
  const Score* made_scores;  // The scores that were made, if they may hold kNewKeyBit.

  bool* was_found;
  CallerScores<void> scores;
  Key** locks;
  bool* locked;
  bool shares_locks;
};

/// It goes by the key, since growth may have moved what the lock points to.
struct Unlock {
  EMBERKV_SHARED void operator()(size_t position) const {
    const RowNumber row = locks[position] != nullptr ? root->index.find(keys[position]) : kNoRow;
    const bool done = row != kNoRow && take_a_pin(&root->pool.holds[row]);
    if (done) root->pool.shortlist.note_unpinned(root->pool.scores[row]);
    if (unlocked != nullptr) unlocked[position] = done;
  }

  EMBERKV_SHARED static bool take_a_pin(uint32_t* pins) {
    for (uint32_t expected = 1; expected != 0;) {
      const uint32_t seen = atomic_compare_swap(pins, expected, expected - 1);
      if (seen == expected) return true;
      expected = seen;
    }
    return false;
  }

  Root* root;
  const Key* keys;
  Key* const* locks;
  bool* unlocked;
};

/// For 32-bit scores, and for LFU, where a refused key leaves with its kNewKeyBit bit.
struct AnswerEvictedScore {
  EMBERKV_SHARED void operator()(size_t j) const {
    if (j < *count) to.set(j, from[j] & ~kNewKeyBit);
  }

  const size_t* count;
  const Score* from;
  CallerScores<void> to;
};

template <class From, class To>
struct CopyCount {
  EMBERKV_SHARED void operator()(size_t /*once*/) const { *to = static_cast<To>(*from); }

  const From* from;
  To* to;
};

}  // namespace emberkv::detail

// The passes that put saved items back. They trust nothing that a file says: an item that does not
// fit is skipped and noted, and an audit at the end repairs the free stack if it must.
#pragma once

#include "src/checkpoint/snapshot/changes.h"
#include "src/table/passes/remove.h"

namespace emberkv::detail {

/// Items on their way into a table.
struct Restoring {
  EMBERKV_SHARED void reject() const { poke(rejected, 1); }

  /// Only one of several threads that name a row gets to free it.
  EMBERKV_SHARED bool release(RowNumber row) const {
    const Pool& pool = root->pool;
    if ((atomic_or(&pool.holds[row], Pool::kFree) & Pool::kFree) != 0) return false;
    poke(&pool.holds[row], Pool::kFree);
    root->index.unlink(pool.keys[row], row);
    return true;
  }

  Root* root;
  Columns items;
  uint32_t* rejected;
  RowNumber* rows;  // By item, as are the outcomes.
  Outcome* outcomes;
};

struct SetCounters {
  EMBERKV_SHARED void operator()(size_t /*once*/) const {
    Pool& pool = root->pool;
    pool.uses_since_decay = counters.uses_since_decay;
    pool.halvings = counters.halvings;
    pool.shortlist.forget();
    if (training.steps == nullptr) return;
    *training.steps = counters.steps;
    *training.counted_since_halving = counters.counted_since_halving;
    *training.lr = counters.lr;
  }

  Root* root;
  Training training;
  TableCounters counters;
};

struct HalveScores {
  EMBERKV_SHARED void operator()(size_t row) const {
    root->pool.scores[row] = halved(root->pool.scores[row], times);
  }

  Root* root;
  uint64_t times;
};

struct IsPresent : Restoring {
  EMBERKV_SHARED void operator()(size_t i) const {
    found[i] = root->index.find(items.keys[i]) != kNoRow;
  }
  void prefetch(size_t i) const { root->index.prefetch(items.keys[i]); }

  bool* found;
};

// By row. These leave the size to the audit.

struct VacateRow : Restoring {
  EMBERKV_SHARED void operator()(size_t i) const {
    const RowNumber row = items.numbers[i];
    if (row >= root->pool.capacity || !release(row)) reject();
  }
};

/// A row may be free, or have the same key already. Its mark shows if a second item names it.
struct ClaimRow : Restoring {
  EMBERKV_SHARED void operator()(size_t i) const {
    const Pool& pool = root->pool;
    const RowNumber row = items.numbers[i];
    rows[i] = row;
    outcomes[i] = Outcome::kAbsent;
    if (row >= pool.capacity) return reject();
    const uint32_t holds = atomic_or(&pool.holds[row], Pool::kMarked);
    if ((holds & Pool::kMarked) != 0) return reject();
    if (holds == Pool::kFree) {
      pool.keys[row] = items.keys[i];
      outcomes[i] = Outcome::kInserted;
    } else {
      outcomes[i] = pool.keys[row] == items.keys[i] ? Outcome::kFound : Outcome::kRefused;
    }
  }
};

struct SetFreeRow : Restoring {
  EMBERKV_SHARED void operator()(size_t i) const {
    const Pool& pool = root->pool;
    if (first >= pool.capacity || i >= pool.capacity - first) return reject();
    if (items.numbers[i] >= pool.capacity) return reject();
    pool.free_rows[first + i] = items.numbers[i];
  }

  size_t first;
};

struct SetRefusal : Restoring {
  EMBERKV_SHARED void operator()(size_t i) const {
    Pool& pool = root->pool;
    if (i == 0) pool.remembers_refusals = pool.refusal_slots > 0;
    if (items.numbers[i] < pool.refusal_slots)
      poke(&pool.refusals[items.numbers[i]], items.scores[i]);
  }
};

// By key.

struct ReleaseKey : Restoring {
  EMBERKV_SHARED void operator()(size_t i) const {
    rows[i] = root->index.find(items.keys[i]);
    outcomes[i] = rows[i] != kNoRow && release(rows[i]) ? Outcome::kFound : Outcome::kAbsent;
  }
};

struct LookUpKey : Write {
  EMBERKV_SHARED void operator()(size_t i) const {
    RowNumber row = kNoRow;
    look_up(i, Outcome::kInserted, row);
  }
  void prefetch(size_t i) const { root->index.prefetch(batch.keys[i]); }
};

struct GiveRowsToNewKeys : Restoring {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    Pool& pool = root->pool;
    const uint64_t room = pool.free_count();
    const uint64_t wanted = team.scan(
        items.size, [&](size_t i) -> uint64_t { return outcomes[i] == Outcome::kInserted ? 1 : 0; },
        [&](size_t i, uint64_t, uint64_t j) {
          if (j >= room) {
            outcomes[i] = Outcome::kAbsent;
            return reject();
          }
          rows[i] = pool.next_free(j);
          pool.keys[rows[i]] = items.keys[i];
        });
    team.finish([&] { pool.size += static_cast<uint32_t>(lesser(wanted, room)); });
  }
};

// Either way, once each entry has its row.

struct SetBookkeeping : Restoring {
  EMBERKV_SHARED void operator()(size_t i) const {
    if (outcomes[i] == Outcome::kAbsent) return;
    Pool& pool = root->pool;
    uint32_t& holds = pool.holds[rows[i]];
    const uint32_t own_pins = holds & kMaxPins;
    if (outcomes[i] == Outcome::kRefused) {
      holds = own_pins;
      return reject();
    }
    holds = items.pins != nullptr ? lesser(items.pins[i], uint32_t{kMaxPins}) : 0;
    if (merges && own_pins > holds) holds = own_pins;
    // A delta knows nothing of the uses that its follower has made.
    const bool was_there = (merges || pool.calendar.has_own_uses) && outcomes[i] == Outcome::kFound;
    const Score saved_score = lesser(items.scores[i], pool.highest_score());
    Score& score = pool.scores[rows[i]];
    const bool was_used_later = was_there && scores_have_epochs(pool.policy) &&
                                pool.calendar.epoch_in(score) > pool.calendar.epoch_in(saved_score);
    if (!was_used_later) score = saved_score;
    if (pool.epochs == nullptr) return;
    uint32_t& own = pool.epochs[rows[i]];
    own = greater(saved_epoch(i), was_there ? own : 0);
  }

  /// A key that is undated, or was saved without its age, counts as just used.
  EMBERKV_SHARED uint32_t saved_epoch(size_t i) const {
    const Calendar& calendar = root->pool.calendar;
    if (items.epochs == nullptr && !scores_have_epochs(root->pool.policy))
      return calendar.use_epoch;
    const uint32_t saved =
        items.epochs != nullptr ? items.epochs[i] : calendar.late_uses.date_of(items.scores[i]);
    return saved == kNextEpoch || calendar.is_undated(saved) ? calendar.use_epoch : saved;
  }

  bool merges;
};

struct SetAdmissionWord : Restoring {
  EMBERKV_SHARED void operator()(size_t i) const {
    const size_t block = items.numbers[i / kBlockWords];
    if (block >= blocks) return reject();
    uint32_t* word = &words[block * kBlockWords + i % kBlockWords];
    const uint32_t own = merges ? peek(word) : 0;
    const auto saved = load_piece<uint32_t>(items.rows, i);
    const auto merged = [&](uint32_t half) { return greater(own & half, saved & half); };
    poke(word, merged(0xffff) | merged(0xffff0000));
  }

  uint32_t* words;
  size_t blocks;
  bool merges;
};

/// Counts the keys, and checks that the free stack has each other row once: two sets of rows are
/// the same if their hashes, with a salt that no file can foresee, have the same sum.
struct Audit : Restoring {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    Pool& pool = root->pool;
    const auto is_free = [&](size_t row) -> uint64_t {
      return pool.in_use(static_cast<RowNumber>(row)) ? 0 : 1;
    };
    const uint64_t counts = team.sum(pool.capacity, [&](size_t row) -> uint64_t {
      return is_free(row) != 0 ? 1 : (pool.holds[row] != 0 ? uint64_t{1} << 32 : 0);
    });
    const uint32_t size = pool.capacity - static_cast<uint32_t>(counts);
    const uint64_t imbalance = team.sum(pool.capacity, [&](size_t i) -> uint64_t {
      return is_free(i) * mix_bits(salt + i) - (i >= size ? mix_bits(salt + pool.free_rows[i]) : 0);
    });
    if (imbalance != 0) {
      team.scan(pool.capacity, is_free, [&](size_t row, uint64_t, uint64_t j) {
        pool.free_rows[size + j] = static_cast<RowNumber>(row);
      });
    }
    team.finish([&] {
      pool.size = size;
      ++root->restores;
      if (counts >> 32 != 0) pool.ever_pinned = true;
      if (imbalance != 0) reject();
    });
  }

  uint64_t salt;
};

}  // namespace emberkv::detail

// Brings the occurrences of each id together, without a write to any table.
//
// The forward has left each id's row number, which is a key of few bits to sort by. Only ids that
// had no row need more: they get numbers beyond the table's, by their last position.
#pragma once

#include "src/batch/leader_slots.h"
#include "src/embedding/passes/step.h"

namespace emberkv::detail {

/// Gives a slice's positions their keys, where some are misses.
struct MissNumbers {
  template <class Team>
  EMBERKV_SHARED EMBERKV_RARE static void run(Team& team, MissNumbers own) {
    const size_t groups = Words::groups(own.size);
    team.for_each(own.slots.distinct, [&](size_t i) { own.slots.clear(i); });
    team.for_each(groups, [&](size_t g) { own.claim({own.found, own.size, groups - 1 - g, 0}); });
    team.for_each(groups, [&](size_t g) { own.number({own.found, own.size, g, 0}); });
  }

  EMBERKV_SHARED void claim(const Words& rows) const {
    for (uint32_t misses = rows.equal_to(kNoRow); misses != 0;) {
      const int last = bit_width(misses) - 1;
      slots.claim(rows.place(last), ids);
      misses ^= 1U << last;
    }
  }

  /// The slots' places become the keys.
  EMBERKV_SHARED void number(const Words& rows) const {
    EMBERKV_UNROLL(8)
    for (uint32_t u = 0; u < kWordsAtOnce; ++u) {
      const uint32_t i = rows.place(u);
      if (i < size && rows.words[u] != kNoRow) slots.places[i] = rows.words[u];
    }
    for (uint32_t misses = rows.equal_to(kNoRow); misses != 0; misses &= misses - 1) {
      const uint32_t i = rows.place(lowest_bit(misses));
      slots.places[i] = capacity + slots.leader(i);
    }
  }

  const RowNumber* found;
  uint32_t size;
  uint32_t capacity;
  SaltedKeys ids;
  LeaderSlots slots;
};

/// A scan skips items whose value is 0, so each counts itself in the low half.
template <class Team>
EMBERKV_SHARED EMBERKV_RARE void add_up_uses(Team& team, const Step& step, Slice slice) {
  const Record& record = step.record;
  team.scan(
      slice.size,
      [&](size_t i) {
        return uint64_t{record.uses[record.runs.positions[slice.first + i]]} << 32 | 1;
      },
      [&](size_t i, uint64_t own, uint64_t before) {
        step.uses_through[slice.first + i] = static_cast<uint32_t>((before + own) >> 32);
      });
}

/// How many of a slice's positions had no row. A forward has counted them already.
template <class Team>
EMBERKV_SHARED uint32_t count_misses(Team& team, const Record& record, size_t number, Slice slice) {
  const uint32_t noted = record.noted_misses(number);
  if (noted != TableNote::kUncounted) return noted;
  return static_cast<uint32_t>(team.sum(Words::groups(slice.size), [&](size_t g) {
    const Words rows(record.rows + slice.first, slice.size, g, 0);
    return static_cast<uint64_t>(bits_set(rows.equal_to(kNoRow)));
  }));
}

/// Fills in the record's runs for one slice that has ids. The runs of its misses come last. It
/// calls meet(key) at least once for each run.
template <class Team, class Meet>
EMBERKV_SHARED void group_slice(Team& team, const Step& step, size_t number, Slice slice,
                                uint32_t misses, const Meet& meet) {
  const Record& record = step.record;
  const Root& root = *step.trainers[slice.table].root;
  const uint32_t noted = record.fresh_capacity(number, root);
  const uint32_t capacity = noted > 0 ? noted : root.pool.capacity;
  const uint32_t* keys = record.rows + slice.first;
  uint32_t* spare = step.spare_of(slice);
  if (misses > 0) {
    const SaltedKeys ids{record.ids + slice.first, root.index.seed};
    // A warp is as slow as its longest probe, so the slots are sparse where there is room.
    const uint32_t room = misses <= slice.size / 4 ? 4 * misses : slice.size;
    MissNumbers::run(team,
                     {keys, slice.size, capacity, ids, {spare, step.rows + slice.first, room}});
    keys = step.rows + slice.first;
  }
  team.sort(keys, slice.first, slice.size, bit_width(capacity - 1 + (misses > 0 ? slice.size : 0)),
            record.runs.from(slice.first), {spare, spare + slice.size}, meet);
  if (record.uses != nullptr) add_up_uses(team, step, slice);
}

/// The same calls for keys that were sorted earlier.
template <class Team, class Meet>
EMBERKV_SHARED void meet_runs(Team& team, const uint32_t* keys, uint32_t n, const Meet& meet) {
  team.for_each(Words::groups(n), [&](size_t g) {
    const Words some(keys, n, g, kNoRow);
    const Words next(keys, n, g + 1, kNoRow);  // Each word's successor.
    EMBERKV_UNROLL(8)
    for (uint32_t u = 0; u < kWordsAtOnce; ++u) {
      if (some.words[u] != next.words[u]) meet(some.words[u]);
    }
  });
}

}  // namespace emberkv::detail

// Brings the occurrences of each id together, without a write to any table.
//
// The forward has left each id's row number, which is a key of few bits to sort by. Only ids that
// had no row need more: they get numbers beyond the table's, by their last position.
#pragma once

#include "src/batch/leader_slots.h"
#include "src/embedding/step.h"

namespace emberkv::detail {

/// A team's program for one slice, which fills in the record's runs.
struct GroupIds : Step {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team, size_t job) const {
    if (!record.sealed()) return;
    const Slice slice = lineup.slice(job);
    if (slice.size == 0) return;
    const State& state = *learners[slice.table].state;
    const uint32_t* keys = record.rows + slice.first;
    uint32_t* own_spare = spare + size_t{2} * slice.first;
    uint32_t key_count = state.pool.capacity;

    const auto misses = static_cast<uint32_t>(
        team.sum(slice.size, [&](size_t i) -> uint64_t { return keys[i] == kNoRow ? 1 : 0; }));
    if (misses > 0) {
      number_misses(team, slice, state, {own_spare, rows + slice.first, misses});
      keys = rows + slice.first;
      key_count += slice.size;
    }
    team.sort(keys, slice.first, slice.size, bit_width(key_count - 1),
              record.runs.from(slice.first), {own_spare, own_spare + slice.size});
    if (record.uses != nullptr) add_up_uses(team, slice);
  }

  /// Leaves every position's key in the slots' places.
  template <class Team>
  EMBERKV_SHARED void number_misses(Team& team, const Slice& slice, const State& state,
                                    const LeaderSlots& slots) const {
    const RowNumber* found = record.rows + slice.first;
    const TableKeys ids{record.ids + slice.first, nullptr, state.index.seed};
    const uint32_t capacity = state.pool.capacity;
    team.for_each(slots.distinct, [&](size_t i) { slots.clear(i); });
    team.for_each(slice.size, [&](size_t i) {
      if (found[slice.size - 1 - i] == kNoRow) slots.claim(slice.size - 1 - i, ids);
    });
    team.for_each(slice.size, [&](size_t i) {
      slots.places[i] = found[i] != kNoRow ? found[i] : capacity + slots.leader(i);
    });
  }

  /// A scan skips items whose value is 0, so each counts itself in the low half.
  template <class Team>
  EMBERKV_SHARED void add_up_uses(Team& team, const Slice& slice) const {
    team.scan(
        slice.size,
        [&](size_t i) {
          return uint64_t{record.uses[record.runs.positions[slice.first + i]]} << 32 | 1;
        },
        [&](size_t i, uint64_t own, uint64_t before) {
          uses_through[slice.first + i] = static_cast<uint32_t>((before + own) >> 32);
        });
  }

  uint32_t* spare;  // Two words for each position.
};

template <class Queue>
void group_ids(const Queue& queue, const Step& step, size_t most_ids, uint32_t* spare) {
  constexpr size_t kIdsAThread = 8;
  queue.run_teams(step.lineup.slice_count, most_ids / kIdsAThread, GroupIds{step, spare});
}

}  // namespace emberkv::detail

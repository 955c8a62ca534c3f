// Groups a batch that spans many tables, with less sorting than groups.h needs.
//
// A scratch hash table first finds each occurrence's leader: the last position with the same key
// and table. Sorting by leader then takes 20 bits for a million keys, where the keys have 64. The
// sort is stable, so the runs depend on the batch alone, and not on the hash or on how threads
// race.
#pragma once

#include "src/batch/groups.h"

namespace emberkv::detail {

struct LeaderRuns {
  LeaderRuns() = default;
  LeaderRuns(Arena& arena, size_t n)
      : leaders(arena.take<uint32_t>(n)),
        positions(arena.take<uint32_t>(n)),
        starts(arena.take<uint32_t>(n)),
        count(arena.take<uint32_t>(1)),
        size(static_cast<uint32_t>(n)) {}

  EMBERKV_SHARED Run run(size_t r) const {
    return {starts[r], r + 1 < *count ? starts[r + 1] : size};
  }

  uint32_t* leaders = nullptr;  // By entry, as are the positions.
  uint32_t* positions = nullptr;
  uint32_t* starts = nullptr;  // By run.
  uint32_t* count = nullptr;   // Of runs.
  uint32_t size = 0;
};

/// The runs, and what is needed to find them.
struct LeaderSearch {
  LeaderSearch() = default;
  LeaderSearch(const LeaderRuns& runs, Arena& arena)
      : runs(runs),
        slots(arena.take<uint32_t>(size_t{2} * runs.size)),
        places(arena.take<uint32_t>(runs.size)),
        leaders(arena.take<uint32_t>(runs.size)),
        heads(arena.take<uint8_t>(runs.size)) {}

  /// A pass before the search must call this for every position.
  EMBERKV_SHARED void prepare(size_t position) const {
    slots[2 * position] = slots[2 * position + 1] = 0;
  }

  LeaderRuns runs;
  uint32_t* slots = nullptr;    // 1 + the last position so far of some key, or 0.
  uint32_t* places = nullptr;   // By position: first its slot, and then itself, for the sort.
  uint32_t* leaders = nullptr;  // By position.
  uint8_t* heads = nullptr;
};

/// The keys of a batch, and for each the table that it belongs to.
struct TableKeys {
  EMBERKV_SHARED uint32_t table(size_t position) const {
    return tables != nullptr ? tables[position] : 0;
  }

  const Key* keys;
  const uint32_t* tables;  // Null if there is just one.
  uint64_t salt;
};

namespace batch {

struct ClaimSlot : LeaderSearch {
  /// Going backwards, a key's first claim is usually its highest, and the rest need no atomic.
  EMBERKV_SHARED void operator()(size_t i) const {
    const auto position = static_cast<uint32_t>(runs.size - 1 - i);
    const Key key = batch.keys[position];
    const uint32_t table = batch.table(position);
    const uint32_t claim = position + 1;
    const uint32_t slot_count = 2 * runs.size;
    uint32_t slot =
        scale_hash(mix_bits(static_cast<uint64_t>(key) ^ mix_bits(batch.salt + table)), slot_count);
    for (;; slot = slot + 1 < slot_count ? slot + 1 : 0) {
      uint32_t seen = peek(&slots[slot]);
      if (seen == 0) seen = atomic_compare_swap(&slots[slot], 0, claim);
      if (seen == 0) break;
      const Key other_key = batch.keys[seen - 1];
      const uint32_t other_table = batch.table(seen - 1);
      if (other_key != key || other_table != table) continue;
      if (seen < claim) atomic_max(&slots[slot], claim);
      break;
    }
    places[position] = slot;
  }

  TableKeys batch;
};

struct ReadLeader : LeaderSearch {
  EMBERKV_SHARED void operator()(size_t position) const {
    leaders[position] = slots[places[position]] - 1;
    places[position] = static_cast<uint32_t>(position);
  }
};

struct FlagNewLeader : LeaderSearch {
  EMBERKV_SHARED void operator()(size_t entry) const {
    heads[entry] = entry == 0 || runs.leaders[entry] != runs.leaders[entry - 1] ? 1 : 0;
  }
};

}  // namespace batch

/// Fills in search.runs and search.leaders. The batch is not empty.
template <class Queue>
void group_by_leader(const Queue& queue, const TableKeys& keys, const LeaderSearch& search,
                     Temporary temporary) {
  const LeaderRuns& runs = search.runs;
  queue.for_each(runs.size, batch::ClaimSlot{search, keys});
  queue.for_each(runs.size, batch::ReadLeader{search});
  queue.sort_ranks({search.leaders, search.places}, {runs.leaders, runs.positions}, runs.size,
                   temporary);
  queue.for_each(runs.size, batch::FlagNewLeader{search});
  queue.select(search.heads, runs.starts, runs.count, runs.size, temporary);
}

}  // namespace emberkv::detail

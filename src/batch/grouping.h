// The batch stage brings the occurrences of each key together.
//
// Sorted, a key's occurrences form a *run*. One of them, the last in the batch, is its *leader*.
// Later stages walk the batch in its own order and act for leaders alone, so a batch without
// repeats gives the same result whether or not it was sorted. A small batch that needs no runs
// finds the same leaders by hashing.
#pragma once

#include "emberkv/detail/table/groups.h"
#include "emberkv/types.h"
#include "src/backend/arena.h"
#include "src/backend/backend.h"
#include "src/batch/leader_slots.h"

namespace emberkv::detail {

/// The groups, and what is needed to find them.
struct Grouping {
  Grouping() = default;
  Grouping(Arena& arena, size_t n)
      : groups{arena.take<uint32_t>(n), arena.take<uint32_t>(n), arena.take<uint32_t>(n),
               arena.take<uint32_t>(n), arena.take<uint32_t>(n + 1)},
        sorted_keys(arena.take<uint64_t>(n)),
        heads(arena.take<uint8_t>(n)),
        best_claims(arena.take<uint32_t>(n)),
        size(static_cast<uint32_t>(n)) {}

  Groups groups;
  uint64_t* sorted_keys = nullptr;
  uint8_t* heads = nullptr;         // By entry: whether it begins a run.
  uint32_t* best_claims = nullptr;  // By run.
  uint32_t size = 0;
};

namespace batch {

/// A run's highest claim leads it. A claim is a position, with this bit unless the entry yields.
inline constexpr uint32_t kInsists = 1U << 31;

struct PairKeysWithPositions : Grouping {
  EMBERKV_SHARED void operator()(size_t i) const {
    sorted_keys[i] = static_cast<uint64_t>(keys[i]);
    groups.positions[i] = static_cast<uint32_t>(i);
  }

  const Key* keys;
};

struct FlagHeads : Grouping {
  EMBERKV_SHARED void operator()(size_t entry) const {
    heads[entry] = entry == 0 || sorted_keys[entry] != sorted_keys[entry - 1] ? 1 : 0;
    best_claims[entry] = 0;

    // What holds for a key that does not repeat. It also brings both arrays into the cache, where
    // NameLeaders can write here and there at little cost.
    groups.leaders[entry] = static_cast<uint32_t>(entry);
    groups.occurrences[entry] = 1;
  }
};

struct ClaimRuns : Grouping {
  EMBERKV_SHARED uint32_t claim(size_t entry) const {
    const uint32_t position = groups.positions[entry];
    return yields != nullptr && yields[position] ? position : position | kInsists;
  }

  EMBERKV_SHARED void operator()(size_t entry) const {
    const uint32_t run = groups.run_numbers[entry] - 1;
    const bool at_end = entry + 1 == size;
    if (heads[entry] != 0) groups.starts[run] = static_cast<uint32_t>(entry);
    if (at_end) groups.starts[run + 1] = size;
    // An entry that its neighbour beats need not try, which spares a hot key's word most atomics.
    if (at_end || heads[entry + 1] != 0 || claim(entry) > claim(entry + 1)) {
      atomic_max(&best_claims[run], claim(entry));
    }
  }

  const bool* yields;
};

struct NameLeaders : Grouping {
  EMBERKV_SHARED void operator()(size_t entry) const {
    const uint32_t run = groups.run_numbers[entry] - 1;
    const uint32_t leader = best_claims[run] & ~kInsists;
    const uint32_t position = groups.positions[entry];
    if (position != leader) {
      groups.leaders[position] = leader;
    } else if (const Range whole = groups.run(run); whole.end - whole.begin > 1) {
      groups.occurrences[leader] = whole.end - whole.begin;
    }
  }
};

/// A team's program that fills in only the leaders and their occurrences.
struct HashLeaders : Grouping {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    const LeaderSlots slots{reinterpret_cast<uint32_t*>(sorted_keys), groups.positions, size};
    team.for_each(size, [&](size_t position) {
      slots.clear(position);
      groups.occurrences[position] = 1;
    });
    team.for_each(size, [&](size_t i) { slots.claim(size - 1 - i, batch); });
    team.for_each(size, [&](size_t position) {
      const uint32_t leader = groups.leaders[position] = slots.leader(position);
      if (leader != position) atomic_add(&groups.occurrences[leader], 1);
    });
  }

  SaltedKeys batch;
};

}  // namespace batch

/// Fills in grouping.groups. A stable sort keeps each run in batch order, which sums need. A
/// position whose `yields` is set (the array is optional) leads only if all its key's positions do.
template <class Queue>
void group_keys(const Queue& queue, const Key* keys, const bool* yields, Stability stability,
                const Grouping& grouping, Temporary temporary) {
  const size_t n = grouping.size;
  queue.for_each(n, batch::PairKeysWithPositions{grouping, keys});
  queue.sort(grouping.sorted_keys, grouping.groups.positions, n, stability, temporary);
  queue.for_each(n, batch::FlagHeads{grouping});
  queue.scan(grouping.heads, grouping.groups.run_numbers, n, temporary);
  queue.for_each(n, batch::ClaimRuns{grouping, yields});
  queue.for_each(n, batch::NameLeaders{grouping});
}

/// For calls that need no runs: fills in at least the leaders and their occurrences. A small batch
/// gets them in one launch, where the sort would take a dozen. So does one that should have
/// `few_repeats`, because only a hot key's atomics make hashing slower than sorting.
template <class Queue>
void find_leaders(const Queue& queue, const Key* keys, uint64_t salt, bool few_repeats,
                  const Grouping& grouping, Temporary temporary) {
  constexpr size_t kSmallBatch = 65536;
  if (grouping.size > kSmallBatch && !few_repeats) {
    return group_keys(queue, keys, nullptr, Stability::kAnyOrder, grouping, temporary);
  }
  run_team(queue, grouping.size, batch::HashLeaders{grouping, {keys, salt}});
}

}  // namespace emberkv::detail

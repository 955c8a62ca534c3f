// Passes over keys and scores alone, to learn how many entries need a row and which get one.
#pragma once

#include <cstdint>
#include <vector>

#include "src/checkpoint/load/chunk_reader.h"

namespace emberkv::detail::checkpoint {

/// Lets the highest entries through. Pinned keys rank above all others.
struct RankCutoff {
  __extension__ using Rank = unsigned __int128;
  static Rank rank_of(const Columns& entries, std::size_t i) {
    return Rank{entries.pins[i] > 0 ? 1U : 0U} << 64 | entries.scores[i];
  }

  /// Ask once about each entry.
  bool admits(Rank rank) {
    if (rank != lowest || ties == 0) return rank > lowest;
    --ties;
    return true;
  }

  Rank lowest;
  std::uint64_t ties;  // How many of that very rank still get in.
};

/// At least as many as there are once a share is picked out.
std::uint64_t items_in(const Fetches& fetches);

struct KeyCounter {
  /// Returns how many of these keys the table has. From now on they count as absent, because a
  /// delta may erase a key and then bring it back.
  std::uint64_t take_out(const Fetches& erased);

  std::uint64_t count_absent(const Fetches& entries) const;

  /// Admits exactly `room` of the absent entries, of which there must be more than that.
  RankCutoff cutoff(const Fetches& entries, std::uint64_t room) const;

  Folder data;
  const Staging& staging;
  SnapshotWriter* table;            // If null, every key is absent.
  ProgressMeter& meter;             // It is only given the chance to cancel.
  std::vector<Key> taken_out = {};  // In rising order.
};

}  // namespace emberkv::detail::checkpoint

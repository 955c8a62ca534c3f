// What calls take and give.
//
// Every pointer here points to memory that the table's device can address, aligned for its element.
// It must stay valid until the stream has run the call. No output may overlap another buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "emberkv/types.h"

namespace emberkv {

/// The keys of one call. A key may occur more than once.
struct Batch {
  const Key* keys = nullptr;
  std::size_t size = 0;

  /// A score for each key, under Policy::kCustom alone. Calls that insert need them; other calls
  /// that use keys keep the old scores if there are none. Of a repeated key, the last one counts.
  const Score* scores = nullptr;

  /// A promise that no key repeats, which saves the search for repeats. If it is false, a key may
  /// be stored twice or with a mix of its rows; Options::check_distinct catches that.
  bool distinct = false;
};

/// The occurrences in a batch whose key was absent or refused, in batch order.
struct Missed {
  std::size_t* count = nullptr;  ///< Set it to ask for the list.
  Key* keys = nullptr;           ///< Optional, as is the next; each has room for the whole batch.
  std::uint32_t* positions = nullptr;
};

/// What a call can report about each position of its batch. Set those that you want.
template <class Value>
struct Results {
  Outcome* outcomes = nullptr;
  Score* scores = nullptr;           ///< After the call; 0 for a key that is not in the table.
  RowNumber* row_numbers = nullptr;  ///< kNoRow for a key that is not in the table.

  /// Of the rows in the table; null for a key that is not in it. With rows in host memory, an
  /// address holds until the next call on a batch, or for as long as its key is pinned.
  Value** addresses = nullptr;

  Missed missed = {};
};

/// Room for keys that a table hands out, with their rows and scores.
template <class Value>
struct Entries {
  std::size_t* count = nullptr;  ///< Receives how many there are.
  Key* keys = nullptr;
  Value* rows = nullptr;    ///< Optional.
  Score* scores = nullptr;  ///< Optional.
};

/// The row numbers [first, first + size). A page may reach past the capacity.
struct Page {
  std::size_t first = 0;
  std::size_t size = 0;
};

/// Matches the keys that meet all its conditions; by default, every key. Ranges include both ends.
struct Filter {
  Score min_score = 0;
  Score max_score = std::numeric_limits<Score>::max();
  Key min_key = std::numeric_limits<Key>::min();
  Key max_key = std::numeric_limits<Key>::max();
  Key key_mask = 0;  ///< (key & key_mask) must equal key_pattern.
  Key key_pattern = 0;
};

/// Scratch memory that the caller lends to one call: see HashTable::workspace_bytes.
struct Workspace {
  void* memory = nullptr;
  std::size_t bytes = 0;
};

/// Where a call runs. A bare stream converts to it.
struct Context {
  Context(Stream stream = nullptr, Workspace workspace = {})  // NOLINT(*-explicit-constructor)
      : stream(stream), workspace(workspace) {}

  Stream stream;
  Workspace workspace;
};

/// One of the two places where a table keeps rows. With no row in host memory, all but the HBM
/// tier's capacity stays 0.
struct TierStatistics {
  std::size_t capacity = 0;  ///< In rows.

  /// The hits whose row was here, but for those of contains and of a find without rows.
  std::uint64_t hits = 0;

  /// Of rows that their use brought from the other tier, or that a prefetch set out to bring.
  std::uint64_t bytes_moved_in = 0;
};

/// Counts since the table was made.
struct Statistics {
  std::size_t size = 0;
  std::size_t capacity = 0;

  /// Occurrences of keys that were in the table when their call began, and of keys that were not.
  /// Erasing and pinning count as neither.
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;

  /// Keys. Evictions include those of evict(), but not erased or expired keys.
  std::uint64_t inserts = 0;
  std::uint64_t evictions = 0;
  std::uint64_t refusals = 0;

  /// What the table holds from its allocator now, scratch included.
  std::size_t device_bytes = 0;
  std::size_t pinned_bytes = 0;
  std::size_t host_bytes = 0;

  TierStatistics hbm_tier = {};
  TierStatistics host_tier = {};

  /// In a table of an Embeddings: how often a row was left as it was, because its summed gradient
  /// was not finite.
  std::uint64_t skipped_updates = 0;
};

}  // namespace emberkv

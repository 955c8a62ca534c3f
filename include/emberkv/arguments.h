// The arguments and results of HashTable's calls.
//
// Every pointer here points to memory that the table's device can address, aligned for its element:
// for a GPU table, that is device, managed or pinned memory. It must stay valid until the stream
// has run the call. No output may overlap another buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "emberkv/types.h"

namespace emberkv {

/// The keys of one call. A key may occur more than once.
struct Batch {
  const Key* keys = nullptr;  ///< `size` keys. It may be null if `size` is 0.
  std::size_t size = 0;       ///< At most kMaxBatch.

  /// `size` scores, for a table with Policy::kCustom; other policies reject them. Inserts and
  /// assign_scores() require them. Without them, the other updates keep the old scores. If a key
  /// repeats, its last score counts.
  const Score* scores = nullptr;

  /// Set it to promise that no key repeats, which saves the search for repeats. If a key then does
  /// repeat, it may be stored twice or with a mix of its rows; Options::check_distinct catches
  /// that.
  bool distinct = false;
};

/// Buffers for the occurrences in a batch whose key was absent or refused, in batch order.
struct Missed {
  /// Receives how many there are. It is required if either array is set.
  std::size_t* count = nullptr;

  /// Optional. Receives their keys, and needs room for batch.size.
  Key* keys = nullptr;

  /// Optional. Receives their indices in the batch, and needs room for batch.size.
  std::uint32_t* positions = nullptr;
};

/// Optional outputs of a call on a batch. Set those that you want; each array receives batch.size
/// elements, one for each position of the batch.
template <class Value>
struct Results {
  /// What the call did with each key.
  Outcome* outcomes = nullptr;

  /// Each key's score after the call, or 0 if the key is not in the table.
  Score* scores = nullptr;

  /// Each key's row number, or kNoRow if the key is not in the table.
  RowNumber* row_numbers = nullptr;

  /// A pointer to each key's row inside the table, or null if the key is not in it. It is valid
  /// until the key leaves the table. If some rows are in host memory, it is valid only until the
  /// next call on a batch, or for as long as the key is pinned.
  Value** addresses = nullptr;

  /// A compact list of the keys that were absent or refused.
  Missed missed = {};
};

/// Buffers for the keys that a call evicts or exports. Each call says how many entries, n, they
/// need room for.
template <class Value>
struct Entries {
  std::size_t* count = nullptr;  ///< Required. Receives how many entries were written.
  Key* keys = nullptr;           ///< Required. Room for n keys.
  Value* rows = nullptr;         ///< Optional. Room for a dense [n, dim] array.
  Score* scores = nullptr;       ///< Optional. Room for n scores.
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
  Key key_mask = 0;     ///< (key & key_mask) must equal key_pattern.
  Key key_pattern = 0;  ///< Must have no bits outside key_mask.
};

/// Scratch memory that the caller lends to one call, until the stream has run it. Without one, a
/// call uses scratch memory that the table allocates and keeps.
struct Workspace {
  void* memory = nullptr;  ///< Any alignment will do.
  std::size_t bytes = 0;   ///< At least HashTable::workspace_bytes() for the batch or page.
};

/// The stream that a call runs on, and its optional Workspace.
struct Context {
  /// Implicit, so that a bare stream can be passed wherever a Context is expected.
  Context(Stream stream = nullptr, Workspace workspace = {})  // NOLINT(*-explicit-constructor)
      : stream(stream), workspace(workspace) {}

  Stream stream;        ///< Null means CUDA's default stream.
  Workspace workspace;  ///< Empty means the table's own scratch memory.
};

/// Counters for one of the two places where a table keeps rows: GPU memory (HBM) or host memory. If
/// no row is in host memory, every field but the HBM tier's capacity is 0.
struct TierStatistics {
  /// How many rows the tier has room for.
  std::size_t capacity = 0;

  /// How many of Statistics::hits had their row in this tier. Those of contains(), and of a find()
  /// that copies no rows, are left out.
  std::uint64_t hits = 0;

  /// Bytes of rows moved here from the other tier, because of their use or by a prefetch. A
  /// prefetch counts the moves that it starts. Rows move by swapping, so both tiers show the same.
  std::uint64_t bytes_moved_in = 0;
};

/// Counters for Options::store. Without one, all are 0.
struct StoreStatistics {
  std::uint64_t size = 0;    ///< How many of Statistics::size are only in the store.
  std::uint64_t reads = 0;   ///< Keys that were asked of it, new ones included.
  std::uint64_t hits = 0;    ///< Keys that came back from it into the table.
  std::uint64_t writes = 0;  ///< Keys that were sent to it, because they were new or had changed.
};

/// What HashTable::statistics() returns. The counters run from when the table was made.
struct Statistics {
  std::size_t size = 0;      ///< Keys in the table now, and in its store.
  std::size_t capacity = 0;  ///< Keys that it can hold without growing.

  /// Occurrences of keys that were in the table when their call began, and of keys that were not.
  /// Erasing and pinning count as neither. Inserts count too, so three new keys are three misses.
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;

  std::uint64_t inserts = 0;    ///< New keys that were stored.
  std::uint64_t evictions = 0;  ///< Keys evicted by inserts or evict(), not erased or expired.
  std::uint64_t refusals = 0;   ///< New keys that were not stored.

  /// The bytes of each MemoryKind that the table holds from its allocator now, scratch included.
  std::size_t device_bytes = 0;
  std::size_t pinned_bytes = 0;
  std::size_t host_bytes = 0;

  TierStatistics hbm_tier = {};   ///< The rows within Options::hbm_budget.
  TierStatistics host_tier = {};  ///< The rows beyond it, in host memory.

  /// In a table of an Embeddings: how often a row was left as it was, because its summed gradient
  /// was not finite.
  std::uint64_t skipped_updates = 0;

  /// How long the keys that inserts evicted lately had gone unused, in the units of expire(). If
  /// your keys come back after longer than this, the table is too small. It is the mean of a sample
  /// from the last 16 calls that evicted, or fewer if they were large. It is empty until the first
  /// eviction, while a table with epochs is at epoch 0, and in a table that cannot expire keys.
  std::optional<double> victim_age = {};

  StoreStatistics store = {};
};

}  // namespace emberkv

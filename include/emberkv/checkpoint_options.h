// What the calls of checkpoint.h take, give back and throw.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "emberkv/embedding_options.h"
#include "emberkv/errors.h"

namespace emberkv {

/// A file cannot be read or written, is damaged, or does not suit the table. The message names the
/// file and the cause.
class CheckpointError : public Error {
 public:
  /// Makes the message "path: cause".
  CheckpointError(const std::string& path, const std::string& cause, int error_number = 0)
      : Error(path + ": " + cause), error_number_(error_number) {}

  /// The errno of the system call that failed, or 0 if none did.
  int error_number() const { return error_number_; }

 private:
  int error_number_;
};

/// Called now and then with the bytes done so far and the total. It may throw to cancel. During a
/// save it may read the table; docs/contract.md lists which other calls on the table throw Error.
using OnProgress = std::function<void(std::uint64_t done, std::uint64_t total)>;

/// The largest SaveOptions::chunk_bytes.
inline constexpr std::size_t kMaxChunkBytes = std::size_t{96} << 20;

/// The most memory that a save or load takes from the table's allocator to copy data through.
inline constexpr std::size_t kMaxStagingBytes = std::size_t{256} << 20;

/// The longest SaveOptions::metadata.
inline constexpr std::size_t kMaxMetadataBytes = std::size_t{16} << 20;

/// The largest SaveOptions::slices.
inline constexpr std::size_t kMaxSlices = 4096;

/// The settings of a save, which throws InvalidArgument for a value that is out of range.
struct SaveOptions {
  /// Any UTF-8 text of up to kMaxMetadataBytes, which inspect() gives back.
  std::string metadata = {};

  /// A different UTF-8 name for each table. By default they are "0", "1" and so on, and a delta
  /// keeps its parent's.
  std::vector<std::string> names = {};

  /// A table is written in chunks, each a set of files. This is the most bytes in one chunk, unless
  /// a single key needs more. From 1 to kMaxChunkBytes.
  ///
  /// The manifest takes about 1 KB for each chunk, and may reach 1 GiB, which is some 30 TB of data
  /// at the default size. Reading a manifest takes a few times its size in memory.
  std::size_t chunk_bytes = std::size_t{32} << 20;

  /// Groups the keys into this many ranges of their hash, so that loading a Share reads little more
  /// than that share. Each costs one more scan of the keys. From 1 to kMaxSlices.
  std::size_t slices = 1;

  /// Optional. A background save calls it on its own thread.
  OnProgress progress = nullptr;

  /// The stream on which a GPU table copies its data out.
  Stream stream = nullptr;
};

/// How keys are divided among the owners of shares.
enum class ShareBy {
  kHash,       ///< Ranges of a hash of the key that no release will change.
  kRemainder,  ///< The key, taken as unsigned, modulo the count.
};

/// The keys that one of `count` owners has, such as one rank of a sharded job: see owner_of().
struct Share {
  std::uint32_t index = 0;  ///< Which owner. Must be below `count`.
  std::uint32_t count = 1;  ///< How many owners there are. With 1, the share is every key.
  ShareBy by = ShareBy::kHash;
};

/// The settings of a load. A delta is applied with the `share`, `table` and `optimizer_state` that
/// its full checkpoint was loaded with.
struct LoadOptions {
  /// Loads only these keys; by default, all of them. A new table gets that fraction of the saved
  /// capacity and a margin for random variation, or more if its share has more keys. If your keys
  /// favour some remainders, later deltas may need a higher Overrides::max_capacity.
  Share share = {};

  /// Makes load_into() keep the table's own keys. Where both have a key, the checkpoint's row wins,
  /// and the later epoch of use. Nothing is evicted, and the clock, the epoch and the count of
  /// steps each take the greater value. Merging a delta throws InvalidArgument.
  bool merge = false;

  /// If the keys do not all fit, leaves out those with the lowest scores rather than throwing.
  /// Pinned keys rank highest.
  bool keep_highest = false;

  /// False leaves out what an optimizer keeps: its state, count of steps and learning rate.
  bool optimizer_state = true;

  /// The name of the table to load, from a checkpoint that has several into a single one.
  std::optional<std::string> table = {};

  /// Optional. Reports the bytes read, and may cancel the load.
  OnProgress progress = nullptr;

  /// The stream on which a GPU table copies its data in.
  Stream stream = nullptr;
};

/// What to change in the saved Options of each table that a load makes. An unset field keeps the
/// saved value.
struct Overrides {
  std::optional<Device> device = {};

  /// A table that could still grow keeps its max_capacity, and grows straight back to the saved
  /// capacity if that allows. Give both to keep it smaller.
  std::optional<std::size_t> capacity = {};
  std::optional<std::size_t> max_capacity = {};
  std::optional<std::size_t> hbm_budget = {};
  std::optional<bool> track_changes = {};

  // These are as in Options. They are never saved, so a load always takes them from here.
  int gpu = -1;
  int threads = 0;
  std::shared_ptr<Allocator> allocator = nullptr;

  /// For a checkpoint that has no ages, see "Ages" in docs/contract.md.
  std::optional<bool> track_age = {};

  /// An Options::store for each table that the load makes, or none. A table that had a store and
  /// gets none holds all its keys itself, and grows rather than evict, unless you give a capacity.
  std::vector<std::shared_ptr<Store>> stores = {};
};

/// Describes one table of a checkpoint.
struct TableInfo {
  std::string name;   ///< From SaveOptions::names.
  std::string dtype;  ///< The element type as NumPy names it, or "bfloat16", or "opaque".
  std::size_t element_bytes = 0;  ///< The size of one element of a row.

  /// What the table was made with. For a HashTable, only `options` and `element_type` apply.
  /// Capacities are as they were at the save, summed over the ranks that saved.
  EmbeddingTable settings;

  std::size_t state_dim = 0;  ///< Floats of optimizer state that each row has in the files.

  std::uint64_t size = 0;     ///< Keys in the table.
  std::uint64_t entries = 0;  ///< Keys in the files: for a delta, those that are new or changed.
  std::uint64_t erased = 0;   ///< Keys that a delta removes.
  bool had_store = false;     ///< If so, its size may exceed its capacity.
};

/// Describes a checkpoint. A *chain* is a full checkpoint and the deltas that follow it.
struct CheckpointInfo {
  int version = 0;             ///< Of the file format.
  std::string id;              ///< 32 hexadecimal digits that identify this checkpoint.
  std::string parent;          ///< The id that a delta follows. Empty for a full checkpoint.
  std::string base;            ///< The id of the full checkpoint that begins its chain.
  std::uint64_t sequence = 0;  ///< 0 for a full checkpoint, then 1, 2 and so on for its deltas.
  std::string metadata;        ///< From SaveOptions::metadata.

  std::optional<EmbeddingOptions> embeddings;  ///< Set if an Embeddings was saved.
  std::vector<TableInfo> tables;               ///< In the order of the saved tables.

  std::size_t parts = 0;    ///< How many ranks saved it.
  std::size_t files = 0;    ///< How many files it has, not counting the manifest.
  std::uint64_t bytes = 0;  ///< The total size of those files.
};

}  // namespace emberkv

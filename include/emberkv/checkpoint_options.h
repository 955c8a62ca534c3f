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
  CheckpointError(const std::string& path, const std::string& cause, int error_number = 0)
      : Error(path + ": " + cause), error_number_(error_number) {}

  /// The errno of the system call that failed, or 0 if none did.
  int error_number() const { return error_number_; }

 private:
  int error_number_;
};

/// Told now and then how many bytes are done. It may throw to cancel, and must not use the table.
using OnProgress = std::function<void(std::uint64_t done, std::uint64_t total)>;

inline constexpr std::size_t kMaxChunkBytes = std::size_t{96} << 20;
inline constexpr std::size_t kMaxStagingBytes = std::size_t{256} << 20;
inline constexpr std::size_t kMaxMetadataBytes = std::size_t{16} << 20;
inline constexpr std::size_t kMaxSlices = 4096;

struct SaveOptions {
  /// Any UTF-8 text, which inspect() gives back.
  std::string metadata = {};

  /// One for each table. By default they are "0", "1" and so on, and a delta keeps its parent's.
  std::vector<std::string> names = {};

  /// The most bytes in one chunk's files together, unless a single key needs more.
  std::size_t chunk_bytes = std::size_t{32} << 20;

  /// Groups the keys into this many ranges of their hash, so that loading a Share reads little more
  /// than that share. Each costs one more scan of the keys.
  std::size_t slices = 1;

  /// A background save calls it on its own thread.
  OnProgress progress = nullptr;
  Stream stream = nullptr;
};

enum class ShareBy {
  kHash,       ///< Ranges of a hash of the key that no release will change.
  kRemainder,  ///< The key, taken as unsigned, modulo the count.
};

/// The keys that one of `count` owners has.
struct Share {
  std::uint32_t index = 0;
  std::uint32_t count = 1;
  ShareBy by = ShareBy::kHash;
};

/// A delta is applied with the share, table and state that its chain was loaded with.
struct LoadOptions {
  Share share = {};

  /// Keeps the table's own keys. Where both have a key, the checkpoint's row wins.
  bool merge = false;

  /// If the keys do not all fit, leaves out those with the lowest scores rather than throwing.
  bool keep_highest = false;

  /// False leaves out what an optimizer keeps: its state, count of steps and learning rate.
  bool optimizer_state = true;

  /// The name of the table to load, from a checkpoint that has several into a single one.
  std::optional<std::string> table = {};

  OnProgress progress = nullptr;
  Stream stream = nullptr;
};

/// What to change in the saved Options of each table that a load makes.
struct Overrides {
  std::optional<Device> device = {};

  /// A table that could still grow keeps its max_capacity, unless that is given too.
  std::optional<std::size_t> capacity = {};
  std::optional<std::size_t> max_capacity = {};
  std::optional<std::size_t> hbm_budget = {};
  std::optional<bool> track_changes = {};

  // These belong to a machine, and are never saved.
  int gpu = -1;
  int threads = 0;
  std::shared_ptr<Allocator> allocator = nullptr;
};

struct TableInfo {
  std::string name;
  std::string dtype;  ///< As NumPy names it, or "bfloat16", or "opaque".
  std::size_t element_bytes = 0;

  /// Of a HashTable, only the options and the element type mean anything. Capacities are as they
  /// were at the save, summed over the ranks that saved.
  EmbeddingTable settings;
  std::size_t state_dim = 0;  ///< Floats of optimizer state that each row has in the files.

  std::uint64_t size = 0;     ///< Keys in the table.
  std::uint64_t entries = 0;  ///< Keys in the files: for a delta, those that are new or changed.
  std::uint64_t erased = 0;   ///< Keys that a delta removes.
};

struct CheckpointInfo {
  int version = 0;
  std::string id;
  std::string parent;          ///< The id that a delta follows. Empty for a full checkpoint.
  std::string base;            ///< The id of the full checkpoint that begins its chain.
  std::uint64_t sequence = 0;  ///< 0 for a full checkpoint, then 1, 2 and so on for its deltas.
  std::string metadata;

  std::optional<EmbeddingOptions> embeddings;  ///< Set if an Embeddings was saved.
  std::vector<TableInfo> tables;

  std::size_t parts = 0;    ///< How many ranks saved it.
  std::size_t files = 0;    ///< Not counting the manifest.
  std::uint64_t bytes = 0;  ///< In those files.
};

}  // namespace emberkv

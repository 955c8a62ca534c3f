// From a trainer to read-only replicas: see docs/serving.md. Depend on //:serving.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "emberkv/checkpoint.h"

namespace emberkv {
namespace detail {
namespace checkpoint {
class Replica;
}  // namespace checkpoint
class ServingCore;
}  // namespace detail

/// What a replica keeps its rows in.
enum class RowType {
  kSaved,  ///< Each table's own element type.
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,  ///< A byte for each element, and a float16 scale and bias for each row.
  kInt4,  ///< The same with half a byte.
};

/// The settings of a ServingTables.
struct ServingOptions {
  RowType row_type = RowType::kSaved;

  /// By default an id without a row reads its initial value, as it does in the trainer. A table
  /// that was saved without an initializer always gives zeros.
  bool zeros_for_unseen = false;

  /// Loads only the table of this name.
  std::optional<std::string> table = {};

  /// Each table takes memory for at least this many keys. An update that outgrows a table copies it
  /// into one that is an eighth larger, and so briefly needs room for both.
  std::size_t capacity = 0;

  // These are as in Options.
  Device device = Device::kGpu;
  int gpu = -1;
  int threads = 0;
  std::shared_ptr<Allocator> allocator = nullptr;
};

/// A read-only copy of saved embedding tables, which takes under 24 bytes a key beside the rows.
/// Any number of threads and streams may look up at once, also during an update.
///
/// A `path` is a checkpoint or a *feed*, which is the folder that a Publisher writes to. The calls
/// throw what those of Embeddings and of checkpoint.h throw.
class ServingTables {
 public:
  /// Loads a full checkpoint, or all that a feed has so far. Throws CheckpointError if the rows are
  /// not floats, or if a value is too large for options.row_type.
  explicit ServingTables(const std::string& path, const ServingOptions& options = {});
  ServingTables(ServingTables&& other) noexcept;
  ServingTables& operator=(ServingTables&& other) noexcept;
  ~ServingTables();

  /// These three are as in Embeddings, and take no scores. A lookup never waits for the GPU. Bags
  /// with bad offsets are NaN there, and only check() throws for them.
  void lookup(const std::vector<Feature>& features, const Outputs& outputs,
              Stream stream = nullptr) const;
  Layout layout(const std::vector<Column>& columns) const;
  void lookup(const Layout& layout, const FlatBatch& batch, Matrix<float> output,
              Stream stream = nullptr) const;

  /// Waits for the stream, and throws InvalidArgument if any lookup has had bad offsets.
  void check(Stream stream = nullptr) const;

  /// Applies what is new at `path`, and returns how many checkpoints that was. A delta changes some
  /// rows, and a full checkpoint replaces them all, which needs memory for both versions.
  ///
  /// Each is read and verified while lookups go on. They wait only while its rows are put in place,
  /// and see all of it or none. Throws CheckpointError for one that is damaged, is of other tables
  /// or does not follow the last; the tables then stay as the one before left them.
  ///
  /// The rows change on `stream`. Launch any graph that has captured a lookup on that stream too.
  /// `check` sees each checkpoint before it is applied, and may throw to refuse it.
  std::size_t update(const std::string& path, Stream stream = nullptr,
                     const std::function<void(const CheckpointInfo&)>& check = {});

  /// Describes the checkpoint that was applied last, with only the tables that were loaded.
  CheckpointInfo info() const;

  /// Returns how many keys a table has. Throws InvalidArgument if there is no such table.
  std::size_t size(std::size_t table) const;

  /// Returns the bytes that all tables take on their device.
  std::size_t memory_bytes() const;

  /// Internal: the tables.
  detail::ServingCore& core() const;

 private:
  std::unique_ptr<detail::checkpoint::Replica> replica_;
};

/// Writes the rows of an Embeddings to a feed, for replicas to follow. It keeps 32 bytes for each
/// key of capacity to tell what has changed, so saves and other publishers do not disturb it.
class Publisher {
 public:
  /// `embeddings` must outlive it. The feed may have an earlier publisher's checkpoints.
  Publisher(const Embeddings& embeddings, std::string feed);
  Publisher(Publisher&& other) noexcept;
  Publisher& operator=(Publisher&& other) noexcept;
  ~Publisher();

  /// The first call writes all rows, as does one that finds its earlier checkpoints gone. Other
  /// ones write those that have changed, and the keys that have left. None writes optimizer state.
  /// Returns the new checkpoint's path, and otherwise behaves as save() does.
  std::string publish(const SaveOptions& options = {});

 private:
  std::string feed_;
  std::unique_ptr<detail::checkpoint::Publication> publication_;
};

}  // namespace emberkv

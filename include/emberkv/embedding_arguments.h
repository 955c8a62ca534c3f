// What the calls of Embeddings take and give. The rules for pointers in arguments.h hold here too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "emberkv/types.h"

namespace emberkv {

/// How a feature's rows become its output. A *bag* is a run of consecutive ids, usually those of
/// one sample.
enum class Pooling {
  kNone,  ///< A row of output for each id.
  kSum,   ///< The sum of each bag's rows. An empty bag gives zeros.
  kMean,  ///< The mean of each bag's rows. An empty bag gives zeros.
};

/// Ids to look up in one table. Several features may share a table.
struct Feature {
  std::size_t table = 0;     ///< The table's index in the Embeddings.
  const Key* ids = nullptr;  ///< `size` ids, which may repeat.
  std::size_t size = 0;

  /// Under kNone, `offsets` must be null and `bags` 0.
  Pooling pooling = Pooling::kNone;

  /// `bags` indices into `ids`, where each bag begins. They start at 0, never fall, and are at most
  /// `size`. If null, all bags have the same size, so `bags` must divide `size`.
  const std::int64_t* offsets = nullptr;

  /// How many bags there are: at least 1 for a pooled feature that has ids.
  std::size_t bags = 0;

  /// Whether `offsets` has one more entry after the last bag's, which must equal `size`.
  bool offsets_include_end = false;

  /// Optional, and only under kSum: `size` factors, which multiply the ids' rows.
  const float* weights = nullptr;

  /// `size` scores. forward() requires them for a table with Policy::kCustom, and other policies
  /// reject them.
  const Score* scores = nullptr;

  /// How many rows the feature's output, and so its gradient, has.
  std::size_t output_rows() const { return pooling == Pooling::kNone ? size : bags; }
};

/// The ids of many features in one array: all bags of the first feature, then all of the second,
/// and so on. A call on it costs the host the same for any number of features.
struct FlatBatch {
  const Key* ids = nullptr;  ///< `size` ids, of all features together.
  std::size_t size = 0;      ///< At most kMaxBatch.
  std::size_t features = 0;  ///< How many features the ids belong to.
  std::size_t bags = 0;      ///< How many bags each feature has.

  /// features * bags + 1 indices into `ids`: where each bag begins, and then `size`. They start at
  /// 0 and never fall. If null, all bags have the same size.
  const std::int64_t* offsets = nullptr;

  /// Optional, and only if every column is kSum: `size` factors, which multiply the ids' rows.
  const float* weights = nullptr;

  /// `size` scores. forward() requires them if any column's table has Policy::kCustom; otherwise
  /// they are rejected.
  const Score* scores = nullptr;
};

/// Says in which table one feature of a FlatBatch is looked up, and how it is pooled.
struct Column {
  std::size_t feature = 0;  ///< The feature's index in the batch.
  std::size_t table = 0;    ///< The table's index in the Embeddings.
  Pooling pooling = Pooling::kSum;
};

/// A handle to a list of Columns, from Embeddings::layout(). Pooled columns lie side by side in an
/// output of batch.bags rows. Unpooled ones give batch.size rows, one for each id.
struct Layout {
  const void* owner = nullptr;   ///< Internal: the Embeddings that made it.
  const void* stored = nullptr;  ///< Internal: what they keep of it.
  std::size_t width = 0;         ///< Floats in a row of the output.
};

/// One feature's output, or its gradient: Feature::output_rows() rows of the table's dim floats.
/// For a FlatBatch, its rows have Layout::width floats.
template <class Float>
struct Matrix {
  /// The first float of the first row.
  Float* values = nullptr;

  /// Floats from the start of one row to the next: at least a row's width, or 0 for dense rows.
  /// With a larger stride, several features can lie side by side in one array.
  std::size_t stride = 0;
};

/// One matrix for each feature of a call, in the same order. The outputs of two features must not
/// share an element, which is not checked.
using Outputs = std::vector<Matrix<float>>;
using Gradients = std::vector<Matrix<const float>>;

/// Memory of yours in which forward() records what backward() needs. It may be copied elsewhere in
/// between, or freed without a backward().
struct Tape {
  void* memory = nullptr;  ///< Aligned to 8 bytes.
  std::size_t bytes = 0;   ///< At least Embeddings::tape_bytes().
};

/// The counters that a table needs to resume training, beside its keys, rows, scores and optimizer
/// state. Unlike the other arguments, it is all in host memory.
struct Progress {
  /// How many optimizer updates the table has had. Adam's bias correction depends on it.
  std::uint64_t steps = 0;

  /// The table's clock, which starts at 1: see Policy.
  std::uint64_t clock = 1;

  /// Under Policy::kLfu, the uses of keys since the scores were last halved.
  std::uint64_t uses_since_decay = 0;

  /// What HashTable::set_epoch() last set.
  std::uint32_t epoch = 0;

  /// How many absent ids have been counted since the admission counts were last halved.
  std::uint64_t counted_since_halving = 0;

  /// The counters behind EmbeddingTable::admit_after. Empty if that is 1.
  std::vector<std::uint16_t> admission_counts;
};

}  // namespace emberkv

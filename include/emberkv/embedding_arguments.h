// What the calls of Embeddings take and give. The rules for pointers in arguments.h hold here too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "emberkv/types.h"

namespace emberkv {

enum class Pooling {
  kNone,  ///< A row of output for each id.
  kSum,   ///< A row for each bag. An empty bag gives zeros, as it does under kMean.
  kMean,
};

/// Ids to look up in one table. Several features may share a table.
struct Feature {
  std::size_t table = 0;
  const Key* ids = nullptr;
  std::size_t size = 0;

  Pooling pooling = Pooling::kNone;

  /// Where each bag begins among the ids: from 0, never falling, and at most `size`. Without
  /// them, all bags have the same size.
  const std::int64_t* offsets = nullptr;
  std::size_t bags = 0;

  /// Whether `offsets` has one more entry after the last bag's, which must equal `size`.
  bool offsets_include_end = false;

  /// Optional, under kSum alone: a factor for each id.
  const float* weights = nullptr;

  /// For forward() on a table with Policy::kCustom, and for no other: a score for each id.
  const Score* scores = nullptr;

  std::size_t output_rows() const { return pooling == Pooling::kNone ? size : bags; }
};

/// The ids of many features in one array: all bags of the first feature, then all of the second,
/// and so on. A call on it costs the host the same for any number of features.
struct FlatBatch {
  const Key* ids = nullptr;
  std::size_t size = 0;
  std::size_t features = 0;
  std::size_t bags = 0;  ///< Of each feature.

  /// features * bags + 1 of them, rising from 0 to `size`. Without them, all bags have one size.
  const std::int64_t* offsets = nullptr;

  /// As in a Feature, for every id.
  const float* weights = nullptr;
  const Score* scores = nullptr;
};

/// What becomes of one feature of a FlatBatch.
struct Column {
  std::size_t feature = 0;
  std::size_t table = 0;
  Pooling pooling = Pooling::kSum;
};

/// Stands for some Columns, in the Embeddings that made it. Pooled columns lie side by side in an
/// output of batch.bags rows. Unpooled ones give batch.size rows, one for each id.
struct Layout {
  const void* owner = nullptr;
  std::size_t number = 0;
  std::size_t width = 0;  ///< Floats in a row of the output.
};

/// One feature's output, or the gradient of that: output_rows() rows of the table's dim.
template <class Float>
struct Matrix {
  Float* values = nullptr;

  /// Floats from one row to the next; 0 means the dim. Features can so lie side by side.
  std::size_t stride = 0;
};

using Outputs = std::vector<Matrix<float>>;
using Gradients = std::vector<Matrix<const float>>;

/// The caller's memory, aligned to 8 bytes, in which a forward leaves what its backward needs. It
/// holds nothing else, so it may be copied elsewhere, or dropped without a backward.
struct Tape {
  void* memory = nullptr;
  std::size_t bytes = 0;
};

/// What training has left in a table beside its keys, rows, scores and optimizer state.
struct Progress {
  std::uint64_t steps = 0;
  std::uint64_t clock = 1;
  std::uint64_t uses_since_decay = 0;
  std::uint32_t epoch = 0;
  std::uint64_t counted_since_halving = 0;
  std::vector<std::uint16_t> admission_counts;  ///< Empty if admit_after is 1.
};

}  // namespace emberkv

// What is chosen once for each embedding table. docs/training.md has the formulas.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "emberkv/element.h"
#include "emberkv/options.h"
#include "emberkv/types.h"

namespace emberkv {

// Initializers. What they give depends only on the seed, the table's number, the id and the column.

struct Uniform {
  float low = -0.05F;
  float high = 0.05F;
};

struct Normal {
  float mean = 0;
  float deviation = 1;
};

/// A Normal without what lies outside [low, high].
struct TruncatedNormal {
  float mean = 0;
  float deviation = 1;
  float low = -2;
  float high = 2;
};

struct Constant {
  float value = 0;
};

using Initializer = std::variant<Uniform, Normal, TruncatedNormal, Constant>;

// Optimizers. They touch only the rows that a step names, and keep their state in float32.
// `weight_decay` adds that share of a row to its gradient, except under AdamW.

struct Sgd {
  float lr = 0.01F;
  float weight_decay = 0;
};

struct Adagrad {
  float lr = 0.01F;
  float eps = 1e-10F;
  float initial_accumulator = 0;
  float weight_decay = 0;
};

/// Keeps one accumulator for a whole row.
struct RowwiseAdagrad : Adagrad {};

/// As torch.optim.SparseAdam: the bias correction goes by the table's count of steps.
struct Adam {
  float lr = 0.001F;
  double beta1 = 0.9;
  double beta2 = 0.999;
  float eps = 1e-8F;
  float weight_decay = 0;

  /// Adds eps after the bias correction, as torch.optim.Adam does, and not before it.
  bool eps_after_correction = false;
};

/// As torch.optim.AdamW: shrinks a row by lr * weight_decay, and always adds eps last.
struct AdamW : Adam {
  AdamW(float lr = 0.001F, double beta1 = 0.9, double beta2 = 0.999, float eps = 1e-8F,
        float weight_decay = 0.01F)
      : Adam{lr, beta1, beta2, eps, weight_decay} {}
  explicit AdamW(const Adam& settings) : Adam(settings) {}
};

/// FTRL-Proximal.
struct Ftrl {
  float lr = 0.01F;
  float beta = 0;
  float l1 = 0;
  float l2 = 0;
  float initial_accumulator = 0;
};

using Optimizer = std::variant<Sgd, Adagrad, RowwiseAdagrad, Adam, AdamW, Ftrl>;

inline constexpr std::size_t kMaxAdmitAfter = 65535;
inline constexpr std::size_t kMaxAdmissionCounters = std::size_t{1} << 36;

struct EmbeddingTable {
  /// All tables of one Embeddings must be on the same device.
  Options options;

  /// kFloat32, or kFloat16 or kBFloat16, whose updates are rounded stochastically.
  ElementType element_type = ElementType::kFloat32;

  Initializer initializer = Uniform{};
  Optimizer optimizer = Sgd{};

  /// An id gets a row once training has seen it this often. Until then it is refused: it reads its
  /// initial value, and its gradient is dropped.
  std::size_t admit_after = 1;

  /// How many 2-byte counters keep those counts; 0 means 8 for each key of max_capacity, and at
  /// least 2^20. Ids share counters, so a few get in early. All counts halve whenever an eighth
  /// as many absent ids have been counted as there are counters.
  std::size_t admission_counters = 0;

  /// An id that is never inserted or trained, and that bags leave out, also of their mean. Unpooled
  /// it reads zeros, unless you have given it a row.
  std::optional<Key> padding_id = std::nullopt;
};

struct EmbeddingOptions {
  /// For the initializers and for stochastic rounding.
  std::uint64_t seed = 0;

  /// Makes backward() keep its gradients for step(), rather than update the rows at once.
  bool accumulate = false;

  /// Bad offsets make a call on the CPU throw. A GPU finds them after its call has returned: their
  /// bags are then NaN, the batch trains nothing, and a later call throws. This makes the call
  /// itself wait and throw.
  bool check_offsets = false;
};

}  // namespace emberkv

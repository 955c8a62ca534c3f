// What is chosen once for each embedding table. docs/training.md has the formulas. The constructor
// of Embeddings throws InvalidArgument for a value that is out of range.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "emberkv/element.h"
#include "emberkv/options.h"
#include "emberkv/types.h"

namespace emberkv {

// Initializers give a new id its first row. Each element depends only on the seed, the table's
// number, the id and the column.

/// Draws each element uniformly from [low, high]. Both must be finite, with low <= high.
struct Uniform {
  float low = -0.05F;
  float high = 0.05F;
};

/// Draws each element from a normal distribution.
struct Normal {
  float mean = 0;       ///< Must be finite.
  float deviation = 1;  ///< The standard deviation. Must be finite and above 0.
};

/// Draws each element from the part of a Normal that lies in [low, high]. The bounds are values,
/// not numbers of deviations, and must enclose at least 0.01% of the distribution.
struct TruncatedNormal {
  float mean = 0;
  float deviation = 1;
  float low = -2;
  float high = 2;
};

/// Sets every element to `value`, which must be finite.
struct Constant {
  float value = 0;
};

/// Any one of the initializers.
using Initializer = std::variant<Uniform, Normal, TruncatedNormal, Constant>;

// Optimizers update only the rows whose ids are in the batch, and keep their state in float32.
// Below, w is an element of a row, and g is its summed gradient plus weight_decay * w. `lr` is the
// learning rate. Every setting must be finite and not negative. If a row's g is not finite, or its
// squares overflow, the row is left alone and counted in Statistics::skipped_updates.

/// Stochastic gradient descent without momentum: w -= lr * g. It keeps no state.
struct Sgd {
  float lr = 0.01F;
  float weight_decay = 0;
};

/// s += g * g, then w -= lr * g / (sqrt(s) + eps). It keeps one accumulator s for each element.
struct Adagrad {
  float lr = 0.01F;
  float eps = 1e-10F;             ///< It and initial_accumulator must not both be 0.
  float initial_accumulator = 0;  ///< What s starts at.
  float weight_decay = 0;
};

/// Adagrad with one accumulator for a whole row, which adds the mean of g * g over the row.
struct RowwiseAdagrad : Adagrad {};

/// Adam as in torch.optim.SparseAdam: the bias correction uses the table's count of steps, not the
/// row's. A step counts if it has a feature of the table. It keeps two floats for each element.
struct Adam {
  float lr = 0.001F;
  double beta1 = 0.9;    ///< The decay of the running mean of g, in [0, 1).
  double beta2 = 0.999;  ///< The decay of the running mean of g * g, in [0, 1).
  float eps = 1e-8F;     ///< Added to the denominator. Must be above 0.
  float weight_decay = 0;

  /// Adds eps after the bias correction, as torch.optim.Adam does, and not before it.
  bool eps_after_correction = false;
};

/// Adam as in torch.optim.AdamW: it takes lr * weight_decay * w off the row rather than add the
/// decay to g. It always adds eps after the bias correction, whatever eps_after_correction says.
struct AdamW : Adam {
  /// Takes Adam's settings, with a weight decay of 0.01 by default.
  AdamW(float lr = 0.001F, double beta1 = 0.9, double beta2 = 0.999, float eps = 1e-8F,
        float weight_decay = 0.01F)
      : Adam{lr, beta1, beta2, eps, weight_decay} {}

  /// Copies every setting from `settings`, its weight decay included.
  explicit AdamW(const Adam& settings) : Adam(settings) {}
};

/// FTRL-Proximal, which sets an element to exactly 0 while its accumulated gradient is within l1.
/// It keeps two floats for each element. One of them, z, depends on the learning rate. So that a
/// new rate does not make the rows jump, each step first recomputes z from w if both are nonzero.
struct Ftrl {
  float lr = 0.01F;
  float beta = 0;                 ///< Added to the root of the sum of squared gradients.
  float l1 = 0;                   ///< The weight of the penalty |w|.
  float l2 = 0;                   ///< The weight of w * w / 2: twice TensorFlow's l2.
  float initial_accumulator = 0;  ///< What the sum of squared gradients starts at.
};

/// Any one of the optimizers.
using Optimizer = std::variant<Sgd, Adagrad, RowwiseAdagrad, Adam, AdamW, Ftrl>;

/// The largest EmbeddingTable::admit_after.
inline constexpr std::size_t kMaxAdmitAfter = 65535;

/// The largest EmbeddingTable::admission_counters.
inline constexpr std::size_t kMaxAdmissionCounters = std::size_t{1} << 36;

/// The settings of one table of an Embeddings.
struct EmbeddingTable {
  /// Its capacity, dim, policy and so on. All tables of one Embeddings must have the same `device`
  /// and `gpu`.
  Options options;

  /// How rows are stored: kFloat32, or kFloat16 or kBFloat16, whose updates are rounded
  /// stochastically.
  ElementType element_type = ElementType::kFloat32;

  Initializer initializer = Uniform{};  ///< Gives a new id its first row.
  Optimizer optimizer = Sgd{};          ///< Updates rows from their gradients.

  /// An id gets a row once forward() has seen it this often, from 1 to kMaxAdmitAfter. Until then
  /// it is refused: it reads its initial value, and its gradient is dropped.
  std::size_t admit_after = 1;

  /// How many 2-byte counters keep those counts; 0 means 8 for each key of max_capacity, and at
  /// least 2^20. It must be 0 if admit_after is 1. Ids share counters, so some get a row early:
  /// a few in a hundred if admit_after is 2. All counts halve after every admission_counters / 8
  /// absent ids, and more ids get in early if one batch has a large part of that many.
  std::size_t admission_counters = 0;

  /// An id that is never inserted or trained, and that bags leave out, also of their mean. Unpooled
  /// it reads zeros, unless you have given it a row. Training pins that row, so that it stays.
  std::optional<Key> padding_id = std::nullopt;
};

/// The settings that all tables of an Embeddings share.
struct EmbeddingOptions {
  /// Seeds the initializers and stochastic rounding.
  std::uint64_t seed = 0;

  /// Makes backward() keep its gradients for step(), rather than update the rows at once.
  bool accumulate = false;

  /// On the CPU, a call with bad offsets throws InvalidArgument. A GPU finds them only after the
  /// call has returned: their bags are then NaN, the batch trains nothing, and a later call throws.
  /// Set this to make the call itself wait and throw; it then cannot be captured in a graph.
  /// Under `accumulate`, a step() that includes such a batch updates nothing.
  bool check_offsets = false;
};

}  // namespace emberkv

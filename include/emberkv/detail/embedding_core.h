// The compiled embedding tables. Use Embeddings instead: nothing here is stable.
#pragma once

#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "emberkv/detail/table_core.h"
#include "emberkv/embedding_arguments.h"
#include "emberkv/embedding_options.h"

namespace emberkv::detail {

/// What Embeddings keeps for a table, in the table's memory. A plain table has none of it.
struct Training {
  std::uint64_t* steps = nullptr;
  float* lr = nullptr;
  std::uint64_t* counted_since_halving = nullptr;
  std::uint32_t* admission_words = nullptr;     // Padded to whole blocks.
  std::uint64_t* admission_baseline = nullptr;  // A fingerprint for each block, if it is tracked.
  std::uint64_t admission_counters = 0;
};

/// Admission counts travel in blocks of this many 16-bit counters.
inline constexpr std::size_t kBlockCounters = 32;

/// Where the rows of an unpooled flat batch go, if not one after another. Its arrays are on the
/// device, with an item for each id. The output's rows have four elements, and an id's row takes as
/// many of them as it needs. Such a batch is trusted, and may have features that no column names.
struct Scatter {
  const std::uint32_t* output_rows = nullptr;
  const std::uint32_t* uses = nullptr;      ///< Optional: how many occurrences an id stands for.
  const std::uint32_t* proceeds = nullptr;  ///< If it is 0, the batch has no ids and no effect.
};

/// In which tables a forward gives its ids' rows the current epoch, without counting a use.
enum class Renewal { kNone, kFrozen, kAll };

/// A call's ids: a list of features, or else a flat batch.
struct Input {
  Input(const std::vector<Feature>& features) : features(&features) {}
  Input(const Layout& layout, const FlatBatch& batch) : layout(layout), batch(batch) {}

  bool scatters() const { return scatter.output_rows != nullptr; }

  const std::vector<Feature>* features = nullptr;
  Layout layout;
  FlatBatch batch;
  Scatter scatter;
  Renewal renewal = Renewal::kNone;
};

/// A view of a call's outputs or gradients, whose elements are any one kind of float.
class Matrices {
 public:
  template <class Float>
  Matrices(const Matrix<Float>* first, std::size_t size, ElementType type)
      : first_(first), size_(size), type_(type), read_([](const void* all, std::size_t i) {
          const auto [values, stride] = static_cast<const Matrix<Float>*>(all)[i];
          return Matrix<const void>{values, stride};
        }) {}

  template <class Float>
  Matrices(const std::vector<Matrix<Float>>& all, ElementType type = ElementType::kFloat32)
      : Matrices(all.data(), all.size(), type) {}

  template <class Float>
  Matrices(const Matrix<Float>& only) : Matrices(&only, 1, ElementType::kFloat32) {}

  std::size_t size() const { return size_; }
  ElementType type() const { return type_; }
  Matrix<const void> operator[](std::size_t i) const { return read_(first_, i); }

 private:
  const void* first_;
  std::size_t size_;
  ElementType type_;
  Matrix<const void> (*read_)(const void*, std::size_t);
};

/// What a tape holds for each id, besides the id, its row and its output row.
struct TapeContents {
  static constexpr TapeContents for_forward() { return {true, false, false, true}; }
  static constexpr TapeContents for_fold() { return {false, true, true, false}; }

  bool factors = false;  ///< For read(), if a feature has weights or takes the mean.
  bool scores = false;   ///< For read(), if a feature has any.
  bool uses = false;
  bool runs = false;
};

/// Numbers the reads that found all their ids in tables with stores. Passing it on with the
/// gradient can spare the step a wait: see src/embedding/receipts.h.
using Receipt = std::uint64_t;
inline constexpr Receipt kNoReceipt = 0;

/// What the kept gradients are multiplied by: factor * *times / *over. A step is dropped if that is
/// not finite, or if *overflow is not 0. The pointers are optional, and on the device.
struct Scaling {
  float factor = 1;
  const float* times = nullptr;
  const float* over = nullptr;
  const float* overflow = nullptr;
};

/// The rate of a step, for the tables that follow it. If `on_device` is set, that counts instead.
struct Rate {
  float value = -1;  ///< A negative one leaves them the rates that they have.
  const float* on_device = nullptr;
};

struct Role {
  bool follows_rate = false;
  bool frozen = false;  ///< Training neither uses, inserts nor updates its ids.
};

struct DistinctIds {
  std::size_t table;
  std::size_t count;
};

class EmbeddingCore {
 public:
  static std::unique_ptr<EmbeddingCore> make(const std::vector<EmbeddingTable>& tables,
                                             const EmbeddingOptions& options);
  static std::size_t tape_bytes(std::size_t ids, std::size_t columns, TapeContents contents);
  static std::size_t state_dim_of(const Optimizer& optimizer, std::size_t dim);

  /// The seed that one table draws from, unless it has been given one of its own.
  static std::uint64_t seed_of(std::uint64_t seed, std::size_t table);
  virtual ~EmbeddingCore() = default;

  /// The unpooled columns of a batch that `scatters` may differ in dim.
  virtual Layout layout(const std::vector<Column>& columns, bool scatters) = 0;
  virtual void lookup(const Input& input, const Matrices& outputs, Stream stream) = 0;
  virtual void forward(const Input& input, const Matrices& outputs, Tape tape, Stream stream) = 0;
  virtual void backward(const Input& input, const Matrices& gradients, Tape tape,
                        Stream stream) = 0;
  virtual void prefetch(const Input& input, Stream stream) = 0;
  virtual void step(const float* scale, Stream stream) = 0;
  virtual void drop_gradients(Stream stream) = 0;
  virtual void check(Stream stream) = 0;

  /// The same on a stream of its own, which disturbs no capture but waits for no graph.
  virtual void check_when_idle() = 0;

  // Training as PyTorch does it, in which only apply() writes to the tables.

  /// A lookup that leaves a tape, and counts no hit.
  virtual Receipt read(const Input& input, const Matrices& outputs, Tape tape, Stream stream) = 0;

  /// Copies nothing: the gradients and the tape must stay as they are until they are applied,
  /// folded or dropped. Unless the batch `uses` its ids, it only updates those that have rows,
  /// and renews their ages.
  virtual void keep(const Input& input, const Matrices& gradients, Tape tape, bool uses,
                    Receipt receipt, Stream stream) = 0;

  /// Sets aside all that is kept, and brings back what the last such call set aside.
  virtual void swap_backlog(Stream stream) = 0;

  /// Uses and inserts the kept ids as one forward would, and makes one update.
  virtual void apply(const Scaling& scaling, const Rate& rate, Stream stream) = 0;

  /// `norms` has a float for each kept id. One for each distinct id gets the norm of its summed
  /// gradient, and the others get 0.
  virtual void gradient_norms(const Scaling& scaling, float* norms, std::size_t size,
                              Stream stream) = 0;

  /// Waits. It lists the tables that have kept features.
  virtual std::vector<DistinctIds> count_kept(Stream stream) = 0;

  /// Keeps just the scaled sum for each distinct id, in place of all that was kept. `sums` and
  /// `ids` are in the order of count_kept(), which must come right before. The sums and the tape
  /// are held as by keep().
  virtual void fold(const Scaling& scaling, Key* ids, const Matrices& sums, Tape tape,
                    Stream stream) = 0;

  /// The gradient of each id's weight, in the order of the input. It takes any kind of tape.
  virtual void weight_gradients(const Input& input, const Matrices& gradients, Tape tape,
                                float* out, Stream stream) = 0;

  // Settings.

  virtual void set_lr(std::size_t table, float lr, Stream stream) = 0;
  virtual void set_role(std::size_t table, Role role, Stream stream) = 0;
  virtual void set_seed(std::uint64_t seed, Stream stream) = 0;
  virtual std::uint64_t table_seed(std::size_t table) const = 0;
  virtual void set_table_seed(std::size_t table, std::uint64_t seed, Stream stream) = 0;

  /// Goes on from the optimizer's state, which must suit the new one.
  virtual void set_optimizer(std::size_t table, const Optimizer& optimizer, Stream stream) = 0;

  /// Waits, and gives every row fresh state for any optimizer. It needs room for the rows twice.
  virtual void reset_optimizer(std::size_t table, const Optimizer& optimizer, Stream stream) = 0;

  // Saving and restoring.

  virtual std::size_t state_dim(std::size_t table) const = 0;
  virtual void find_state(std::size_t table, const Batch& batch, float* state, Stream stream) = 0;
  virtual void restore_state(std::size_t table, const Batch& batch, const float* state,
                             Stream stream) = 0;
  virtual Progress progress(std::size_t table, Stream stream) = 0;
  virtual void restore_progress(std::size_t table, const Progress& progress, Stream stream) = 0;

  /// As they were made, except for the seed and the optimizers that were set since.
  virtual std::vector<EmbeddingTable> tables() const = 0;
  virtual EmbeddingOptions options() const = 0;
  virtual Training training(std::size_t table) const = 0;

  /// Throws unless the table has elements of that type.
  virtual std::shared_ptr<TableCore> table(std::size_t table, ElementType type) const = 0;
};

}  // namespace emberkv::detail

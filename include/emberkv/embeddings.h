// Embedding tables that train: lookup, pooling and an optimizer. Depend on //:embeddings.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "emberkv/embedding_core.h"
#include "emberkv/hash_table.h"

namespace emberkv {

/// Each call serves any number of features, of any of the tables, with one sort and one set of
/// passes. Outputs and gradients are float32, whatever the rows are. The calls keep HashTable's
/// contract: none waits unless it says so, or unless forward() may have to grow a table.
class Embeddings {
 public:
  /// Waits.
  explicit Embeddings(const std::vector<EmbeddingTable>& tables,
                      const EmbeddingOptions& options = {})
      : core_(detail::EmbeddingCore::make(tables, options)) {}

  /// For evaluation and serving. It inserts nothing and changes no score; an absent id reads its
  /// initial value.
  void lookup(const std::vector<Feature>& features, const Outputs& outputs,
              Stream stream = nullptr) const {
    core_->lookup(features, outputs, stream);
  }

  /// The same outputs for training: ids count as used, and new ones are inserted, as by one
  /// find_or_insert on each table.
  void forward(const std::vector<Feature>& features, const Outputs& outputs, Tape tape,
               Stream stream = nullptr) {
    core_->forward(features, outputs, tape, stream);
  }

  /// A Tape of this size serves a forward on up to that many ids in all and, for a FlatBatch, that
  /// many columns.
  static std::size_t tape_bytes(std::size_t ids, std::size_t columns = 0) {
    return detail::EmbeddingCore::tape_bytes(ids, columns, detail::TapeContents::for_forward());
  }

  /// Sums each id's gradients in a fixed order, and runs the optimizer on its row. It takes the
  /// features and tape of a forward, but follows none of the features' pointers. Any calls may come
  /// between the two; if an id is no longer in its table, its gradient is dropped. A feature whose
  /// gradient is null takes no part.
  void backward(const std::vector<Feature>& features, const Gradients& gradients, Tape tape,
                Stream stream = nullptr) {
    core_->backward(features, gradients, tape, stream);
  }

  /// HashTable::prefetch for the features of a coming forward or lookup, which is known by the
  /// pointer to its first ids. It reads only the features' tables and ids.
  void prefetch(const std::vector<Feature>& features, Stream stream = nullptr) {
    core_->prefetch(features, stream);
  }

  // The same calls for a flat batch, whose features share one output.

  /// Waits, the first time that it is given these columns. They are all pooled, or all unpooled and
  /// of one dim. No two may name one feature, and unpooled ones must name all of the batch's.
  Layout layout(const std::vector<Column>& columns) { return core_->layout(columns); }

  void lookup(const Layout& layout, const FlatBatch& batch, Matrix<float> output,
              Stream stream = nullptr) const {
    core_->lookup({layout, batch}, output, stream);
  }

  void forward(const Layout& layout, const FlatBatch& batch, Matrix<float> output, Tape tape,
               Stream stream = nullptr) {
    core_->forward({layout, batch}, output, tape, stream);
  }

  void backward(const Layout& layout, const FlatBatch& batch, Matrix<const float> gradient,
                Tape tape, Stream stream = nullptr) {
    core_->backward({layout, batch}, gradient, tape, stream);
  }

  void prefetch(const Layout& layout, const FlatBatch& batch, Stream stream = nullptr) {
    core_->prefetch({layout, batch}, stream);
  }

  /// Under EmbeddingOptions::accumulate: makes one update from all that backward() has kept, and
  /// forgets it. `scale` is optional and on the device; it multiplies the gradients, and if it is
  /// not finite they are dropped. A graph must capture the backwards together with their step.
  void step(const float* scale = nullptr, Stream stream = nullptr) { core_->step(scale, stream); }

  /// Forgets what backward() has kept, without an update.
  void drop_gradients(Stream stream = nullptr) { core_->drop_gradients(stream); }

  /// Waits, and throws if the GPU has found bad offsets that no call has reported yet. Call it
  /// after a job's last batch.
  void check(Stream stream = nullptr) const { core_->check(stream); }

  /// The rate lives on the device, so that graphs captured earlier follow it.
  void set_lr(std::size_t table, float lr, Stream stream = nullptr) {
    core_->set_lr(table, lr, stream);
  }

  /// A handle to one table, which may outlive this object. Its rows are the embeddings alone; a key
  /// that it inserts starts with fresh optimizer state.
  template <class Value>
  HashTable<Value> table(std::size_t table) const {
    return HashTable<Value>(core_->table(table, kElementType<Value>));
  }

  // Saving and restoring. To save a table, export it, then take its keys' state and its progress.
  // To restore it, clear it, insert the rows in that order, then restore the other two.

  /// Replaces EmbeddingOptions::seed, for when the saved tables had another.
  void set_seed(std::uint64_t seed, Stream stream = nullptr) { core_->set_seed(seed, stream); }

  /// Floats of optimizer state that each row has.
  std::size_t state_dim(std::size_t table) const { return core_->state_dim(table); }

  /// Copies out [batch.size, state_dim] floats. Those of absent keys are left as they were.
  void find_state(std::size_t table, const Batch& batch, float* state,
                  Stream stream = nullptr) const {
    core_->find_state(table, batch, state, stream);
  }

  /// Sets the state of the keys that are there, and their scores to batch.scores if it is given,
  /// under any policy. No key may repeat.
  void restore_state(std::size_t table, const Batch& batch, const float* state,
                     Stream stream = nullptr) {
    core_->restore_state(table, batch, state, stream);
  }

  /// Waits.
  Progress progress(std::size_t table, Stream stream = nullptr) const {
    return core_->progress(table, stream);
  }

  /// Waits. The table must have as many admission counters as `progress` has.
  void restore_progress(std::size_t table, const Progress& progress, Stream stream = nullptr) {
    core_->restore_progress(table, progress, stream);
  }

  /// For the library's other headers.
  detail::EmbeddingCore& core() const { return *core_; }

 private:
  std::unique_ptr<detail::EmbeddingCore> core_;
};

}  // namespace emberkv

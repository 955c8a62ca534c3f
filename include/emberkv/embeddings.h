// Embedding tables that train: lookup, pooling and an optimizer. Depend on //:embeddings.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "emberkv/detail/embedding_core.h"
#include "emberkv/hash_table.h"

namespace emberkv {

/// Owns embedding tables and trains them: forward() looks ids up and pools their rows, and
/// backward() runs each table's optimizer. One call serves any number of features, of any of the
/// tables. Outputs and gradients are float32, whatever the rows are. A `table` argument is an index
/// into the constructor's `tables`.
///
/// For concurrent calls, the tables count as one. Lookups may overlap one another unless a table
/// has rows in host memory, and the other calls are writes. On the CPU, all tables use the first
/// one's Options::threads.
///
/// The calls follow HashTable's rules for buffers, streams and threads, and throw what its calls
/// throw. They also throw InvalidArgument for:
/// - a table number that is out of range;
/// - a Feature, FlatBatch or Matrix that breaks the rules in embedding_arguments.h, or more than
///   kMaxBatch ids or output rows in all;
/// - a number of outputs or gradients other than the number of features;
/// - a Layout from another Embeddings, or a Tape that is too small or is from other features;
/// - bad offsets. A GPU reports those, and a wrong tape, in a later call: see
///   EmbeddingOptions::check_offsets.
class Embeddings {
 public:
  /// Makes the tables, empty. Waits for the GPU. Throws InvalidArgument if there are no tables, if
  /// they name different devices, or if a setting is out of range.
  explicit Embeddings(const std::vector<EmbeddingTable>& tables,
                      const EmbeddingOptions& options = {})
      : core_(detail::EmbeddingCore::make(tables, options)) {}

  /// Writes the embeddings of features[i] to outputs[i], for evaluation and serving. It inserts
  /// nothing and changes no score; an absent id reads the value that its initializer would give.
  void lookup(const std::vector<Feature>& features, const Outputs& outputs,
              Stream stream = nullptr) const {
    core_->lookup(features, outputs, stream);
  }

  /// Writes the same outputs as lookup(), for training, and records in `tape` what backward()
  /// needs. The ids count as used and new ones are inserted, as by one find_or_insert() on each
  /// table, so it may wait while a table can still grow. If it throws OutOfMemory, no key, row or
  /// score has changed, but some tables may have grown, and the outputs and tape are unspecified.
  void forward(const std::vector<Feature>& features, const Outputs& outputs, Tape tape,
               Stream stream = nullptr) {
    core_->forward(features, outputs, tape, stream);
  }

  /// Returns the size of a Tape that serves a forward() on up to `ids` ids in all. For a FlatBatch,
  /// give the layout's number of `columns` too. Throws InvalidArgument if either is over kMaxBatch.
  /// A tape takes about 28 bytes for each id.
  static std::size_t tape_bytes(std::size_t ids, std::size_t columns = 0) {
    return detail::EmbeddingCore::tape_bytes(ids, columns, detail::TapeContents::for_forward());
  }

  /// Sums each id's gradients in a fixed order and runs the optimizer on its row or, under
  /// EmbeddingOptions::accumulate, keeps a copy of them for step(). gradients[i] has the shape of
  /// the output of features[i]; if its `values` is null, that feature is skipped, which costs a
  /// second sort.
  ///
  /// Pass the features and tape of a forward(). The arrays that the features point to are not read,
  /// and may be gone. Any calls may come between the two; if an id has left its table by then, its
  /// gradient is dropped.
  void backward(const std::vector<Feature>& features, const Gradients& gradients, Tape tape,
                Stream stream = nullptr) {
    core_->backward(features, gradients, tape, stream);
  }

  /// Does HashTable::prefetch() for a coming forward() or lookup(), which it recognizes by the
  /// `ids` pointer of the first feature that has ids. It reads only the features' tables and ids.
  /// Throws InvalidArgument for more than kMaxBatch / 2 ids, or during graph capture.
  void prefetch(const std::vector<Feature>& features, Stream stream = nullptr) {
    core_->prefetch(features, stream);
  }

  // The same calls for a flat batch, whose features share one output.

  /// Returns the Layout for these columns, which is valid for as long as this object. Waits the
  /// first time that it is given them. Throws InvalidArgument if there are none, if two name the
  /// same feature, if only some are pooled, or if unpooled ones differ in dim.
  Layout layout(const std::vector<Column>& columns) { return core_->layout(columns, false); }

  /// Does lookup() on a flat batch. `output` has rows of layout.width floats: batch.bags of them if
  /// the columns are pooled, and batch.size if not. Throws InvalidArgument if the batch lacks a
  /// feature that a column names, or if the columns are unpooled and leave a feature out.
  void lookup(const Layout& layout, const FlatBatch& batch, Matrix<float> output,
              Stream stream = nullptr) const {
    core_->lookup({layout, batch}, output, stream);
  }

  /// Does forward() on a flat batch. `output` is as for lookup(), and `tape` needs
  /// tape_bytes(batch.size, the number of columns).
  void forward(const Layout& layout, const FlatBatch& batch, Matrix<float> output, Tape tape,
               Stream stream = nullptr) {
    core_->forward({layout, batch}, output, tape, stream);
  }

  /// Does backward() on a flat batch. `gradient` has the shape of the output, and is required.
  void backward(const Layout& layout, const FlatBatch& batch, Matrix<const float> gradient,
                Tape tape, Stream stream = nullptr) {
    core_->backward({layout, batch}, gradient, tape, stream);
  }

  /// Does prefetch() for a coming call on a flat batch, which it recognizes by batch.ids.
  void prefetch(const Layout& layout, const FlatBatch& batch, Stream stream = nullptr) {
    core_->prefetch({layout, batch}, stream);
  }

  /// Makes one optimizer update from all the gradients that backward() has kept, and discards them.
  /// `scale` may point to one float on the device, which multiplies the gradients; if it is not
  /// finite, nothing is updated. Throws InvalidArgument unless EmbeddingOptions::accumulate is set,
  /// or if a graph captures the step without all of its backward() calls.
  void step(const float* scale = nullptr, Stream stream = nullptr) { core_->step(scale, stream); }

  /// Discards the gradients that backward() has kept, without an update.
  void drop_gradients(Stream stream = nullptr) { core_->drop_gradients(stream); }

  /// Waits for the stream, and throws InvalidArgument if the GPU has found bad offsets or a wrong
  /// tape that no call has reported yet. Call it after a job's last batch.
  void check(Stream stream = nullptr) const { core_->check(stream); }

  /// Sets a table's learning rate for later updates, including those of graphs that were captured
  /// earlier. Throws InvalidArgument if `lr` is negative or not finite.
  void set_lr(std::size_t table, float lr, Stream stream = nullptr) {
    core_->set_lr(table, lr, stream);
  }

  /// Returns a handle to one table, which may outlive this object. Its rows are the embeddings
  /// alone; a key that it inserts starts with fresh optimizer state. Throws InvalidArgument if
  /// `Value` is not the table's element type.
  template <class Value>
  HashTable<Value> table(std::size_t table) const {
    return HashTable<Value>(core_->table(table, kElementType<Value>));
  }

  // Access to the training state, for a file format of your own; checkpoint.h saves and loads all
  // of it for you. To save a table, export it, then call find_state() and progress(). To restore
  // it, clear it, insert the rows in the exported order, then call restore_state() and
  // restore_progress(). Training then resumes bit for bit, except that a table with gaps from
  // erase(), expire() or evict() gets new row numbers, and so may later evict other keys.

  /// Replaces EmbeddingOptions::seed, for when the saved tables had another.
  void set_seed(std::uint64_t seed, Stream stream = nullptr) { core_->set_seed(seed, stream); }

  /// Returns how many floats of optimizer state each row of the table has.
  std::size_t state_dim(std::size_t table) const { return core_->state_dim(table); }

  /// Copies the keys' optimizer state into `state`, a dense [batch.size, state_dim(table)] array.
  /// Where a key is absent, `state` is left as it was. docs/checkpoint-format.md says what a row of
  /// it holds.
  void find_state(std::size_t table, const Batch& batch, float* state,
                  Stream stream = nullptr) const {
    core_->find_state(table, batch, state, stream);
  }

  /// Sets the keys' optimizer state from `state`, laid out as for find_state(). If batch.scores is
  /// set, it sets their scores too, under any policy. Absent keys are skipped. No key may repeat,
  /// which is not checked.
  void restore_state(std::size_t table, const Batch& batch, const float* state,
                     Stream stream = nullptr) {
    core_->restore_state(table, batch, state, stream);
  }

  /// Waits for the stream, and returns a copy of the table's training counters.
  Progress progress(std::size_t table, Stream stream = nullptr) const {
    return core_->progress(table, stream);
  }

  /// Sets the table's training counters to what progress() returned. Waits for the stream. Throws
  /// InvalidArgument during graph capture, if progress.clock is 0, or if the table has another
  /// number of admission counters.
  void restore_progress(std::size_t table, const Progress& progress, Stream stream = nullptr) {
    core_->restore_progress(table, progress, stream);
  }

  /// Internal: the implementation, for the library's other headers.
  detail::EmbeddingCore& core() const { return *core_; }

 private:
  std::unique_ptr<detail::EmbeddingCore> core_;
};

}  // namespace emberkv

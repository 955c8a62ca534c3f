// The calls of Embeddings that take no features: for handles, rates and saved state.
#pragma once

#include <atomic>

#include "emberkv/embedding_core.h"
#include "src/embedding/checks.h"
#include "src/embedding/saved_state.h"
#include "src/embedding/trained_tables.h"

namespace emberkv::detail {

template <class Backend>
class EmbeddingsBase : public EmbeddingCore {
 public:
  EmbeddingsBase(TableCores cores, const std::vector<EmbeddingTable>& tables,
                 const EmbeddingOptions& options)
      : options_(options),
        tables_(std::move(cores), tables, options.seed),
        descriptions_(tables),
        seed_(options.seed) {}

  const std::vector<EmbeddingTable>& tables() const override { return descriptions_; }

  EmbeddingOptions options() const override {
    EmbeddingOptions now = options_;
    now.seed = seed_;
    return now;
  }

  Training training(size_t table) const override {
    const typename Table::Entry entry(tables_[0], "training");
    const Sketch& sketch = learner(entry, table).sketch;
    Learner* learner = on_device(entry, table);
    return {&learner->steps, &learner->rule.lr, &learner->sketch.counted_since_halving,
            sketch.words,    sketch.baseline,   sketch.counters};
  }

  std::shared_ptr<TableCore> table(size_t table, ElementType type) const override {
    const typename Table::Entry entry(tables_[0], "table");
    if (learner(entry, table).element_type != type) entry.fail("its elements have another type");
    return tables_.core(table);
  }

  size_t state_dim(size_t table) const override {
    return state_dim_of(learner(typename Table::Entry(tables_[0], "state_dim"), table));
  }

  void set_lr(size_t table, float lr, Stream stream) override {
    const Turns turns(tables_, "set_lr", stream);
    check_lr(turns, lr);
    fill(turns.queue(), &on_device(turns, table)->rule.lr, 1, lr);
  }

  void set_seed(uint64_t seed, Stream stream) override {
    const Turns turns(tables_, "set_seed", stream);
    seed_ = seed;
    for (size_t t = 0; t < tables_.size(); ++t) {
      fill(turns.queue(), &on_device(turns, t)->seed, 1, Learner::seed_of(seed, t));
    }
  }

  void find_state(size_t table, const Batch& batch, float* state, Stream stream) override {
    Turns turns(tables_, "find_state", stream);
    exchange_state(turns, table, batch, state, Checks::Role::kOutput);
  }

  void restore_state(size_t table, const Batch& batch, const float* state, Stream stream) override {
    Turns turns(tables_, "restore_state", stream);
    exchange_state(turns, table, batch, const_cast<float*>(state), Checks::Role::kInput);
  }

  Progress progress(size_t table, Stream stream) override {
    const Turns turns(tables_, "progress", stream);
    turns.outside_capture(turns.first(), "a call that waits");
    const Learner now = fetch(turns.queue(), on_device(turns, table));
    const Pool pool = fetch(turns.queue(), &now.state->pool);
    Progress progress{now.steps,
                      pool.clock,
                      pool.uses_since_decay,
                      pool.epoch,
                      now.sketch.counted_since_halving,
                      std::vector<std::uint16_t>(now.sketch.counters)};
    copy_counts(turns, progress.admission_counts.data(), now.sketch.words, now.sketch);
    return progress;
  }

  void restore_progress(size_t table, const Progress& progress, Stream stream) override {
    const Turns turns(tables_, "restore_progress", stream);
    turns.outside_capture(turns.first(), "a call that waits");
    const Learner& made = learner(turns, table);
    if (progress.admission_counts.size() != made.sketch.counters) {
      turns.fail("progress has " + std::to_string(progress.admission_counts.size()) +
                 " admission counts, and the table " + std::to_string(made.sketch.counters));
    }
    if (progress.clock == 0) turns.fail("progress.clock is 0, but a clock starts at 1");

    const auto set = [&](auto& on_device, auto value) {
      fill(turns.queue(), &on_device, 1, value);
    };
    set(on_device(turns, table)->steps, progress.steps);
    set(on_device(turns, table)->sketch.counted_since_halving, progress.counted_since_halving);
    set(made.state->pool.clock, progress.clock);
    set(made.state->pool.uses_since_decay, progress.uses_since_decay);
    set(made.state->pool.epoch, progress.epoch);
    copy_counts(turns, made.sketch.words, progress.admission_counts.data(), made.sketch);
  }

 protected:
  using Table = TableBase<Backend>;
  using Turns = typename TrainedTables<Backend>::Turns;

  const Learner& learner(const Checks& checks, size_t table) const {
    checks.at_most("table", table, "the last table's number", tables_.size() - 1);
    return tables_.learners()[table];
  }

  const EmbeddingOptions options_;
  TrainedTables<Backend> tables_;

 private:
  static size_t state_dim_of(const Learner& learner) { return learner.rule.state_dim(learner.dim); }

  Learner* on_device(const Checks& checks, size_t table) const {
    learner(checks, table);
    return tables_.learners_on_device() + table;
  }

  static void copy_counts(const Turns& turns, void* to, const void* from, const Sketch& sketch) {
    if (sketch.counters == 0) return;
    turns.queue().copy_and_wait(to, from, sketch.counters * sizeof(std::uint16_t));
  }

  void exchange_state(Turns& turns, size_t table, const Batch& batch, float* state,
                      Checks::Role role) {
    using Need = Checks::Need;
    const Learner& made = learner(turns, table);
    turns.at_most("batch.size", batch.size, "kMaxBatch", kMaxBatch);
    turns.array("batch.keys", batch.keys, batch.size, Checks::Role::kInput, Need::kRequired);
    turns.array("batch.scores", batch.scores, batch.size, Checks::Role::kInput, Need::kOptional);
    turns.array("state", state, batch.size * state_dim_of(made), role, Need::kRequired);
    turns.buffers(tables_[0].backend());
    move_state(
        turns.queue(),
        {made.state, batch, reinterpret_cast<std::byte*>(state), role == Checks::Role::kInput},
        state_dim_of(made));
  }

  const std::vector<EmbeddingTable> descriptions_;
  std::atomic<uint64_t> seed_;
};

}  // namespace emberkv::detail

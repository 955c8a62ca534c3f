// The calls of Embeddings that take no features: for handles, settings and saved state.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>

#include "emberkv/detail/embedding_core.h"
#include "src/embedding/input/checks.h"
#include "src/embedding/passes/saved_state.h"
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
        seed_(options.seed) {
    for (const TableTrainer& trainer : tables_.trainers()) table_seeds_.push_back(trainer.seed);
    for (EmbeddingTable& table : descriptions_) table.options.store_origin = nullptr;
    survey();
    if (has_stores_ && has_padding_) set_paddings();
  }

  std::vector<EmbeddingTable> tables() const override {
    const std::scoped_lock lock(describing_);
    return descriptions_;
  }

  EmbeddingOptions options() const override {
    EmbeddingOptions now = options_;
    now.seed = seed_;
    return now;
  }

  Training training(size_t table) const override {
    const typename Table::CallChecks checks(tables_[0], "training");
    const Sketch& sketch = trainer(checks, table).sketch;
    TableTrainer* trainer = on_device(checks, table);
    return {&trainer->steps, &trainer->rule.lr, &trainer->sketch.counted_since_halving,
            sketch.words,    sketch.baseline,   sketch.counters};
  }

  std::shared_ptr<TableCore> table(size_t table, ElementType type) const override {
    const typename Table::CallChecks checks(tables_[0], "table");
    if (trainer(checks, table).element_type != type) checks.fail("its elements have another type");
    return tables_.core(table);
  }

  size_t state_dim(size_t table) const override {
    const size_t dim = trainer(typename Table::CallChecks(tables_[0], "state_dim"), table).dim;
    const std::scoped_lock lock(describing_);
    return state_dim_of(descriptions_[table].optimizer, dim);
  }

  void set_lr(size_t table, float lr, Stream stream) override {
    const CheckedGuard guard(tables_, "set_lr", stream);
    check_lr(guard, lr);
    fill(guard.queue(), &on_device(guard, table)->rule.lr, 1, lr);
  }

  void set_role(size_t table, Role role, Stream stream) override {
    const CheckedGuard guard(tables_, "set_role", stream);
    before_roles_change();
    fill(guard.queue(), &on_device(guard, table)->role, 1, role);
  }

  void set_optimizer(size_t table, const Optimizer& optimizer, Stream stream) override {
    const CheckedGuard guard(tables_, "set_optimizer", stream);
    trainer(guard, table);
    check_optimizer(optimizer, table);
    if (UpdateRule::of(optimizer).method != UpdateRule::of(descriptions_[table].optimizer).method) {
      guard.fail("the table has the state of another kind of optimizer");
    }
    install(guard, table, optimizer);
  }

  void reset_optimizer(size_t table, const Optimizer& optimizer, Stream stream) override {
    const CheckedGuard guard(tables_, "reset_optimizer", stream);
    guard.outside_capture("a call that waits");
    const size_t bytes = state_dim_of(optimizer, trainer(guard, table).dim) * sizeof(float);
    check_optimizer(optimizer, table);
    if (bytes > 0 || tables_[table].storage(guard).layout().state_bytes > 0) {
      before_rows_move(guard);
      tables_[table].renew_state(guard, bytes);
    }
    fill(guard.queue(), &on_device(guard, table)->steps, 1, uint64_t{0});
    install(guard, table, optimizer);
    survey();
  }

  void set_seed(uint64_t seed, Stream stream) override {
    const CheckedGuard guard(tables_, "set_seed", stream);
    seed_ = seed;
    for (size_t t = 0; t < tables_.size(); ++t) install_seed(guard, t, seed_of(seed, t));
  }

  uint64_t table_seed(size_t table) const override {
    const std::scoped_lock lock(describing_);
    return table_seeds_.at(table);
  }

  void set_table_seed(size_t table, uint64_t seed, Stream stream) override {
    install_seed(CheckedGuard(tables_, "set_seed", stream), table, seed);
  }

  void find_state(size_t table, const Batch& batch, float* state, Stream stream) override {
    CheckedGuard guard(tables_, "find_state", stream,
                       has_stores_ ? Access::kFetch : Access::kReadAlone);
    exchange_state(guard, table, batch, state, Checks::Usage::kOutput);
  }

  void restore_state(size_t table, const Batch& batch, const float* state, Stream stream) override {
    CheckedGuard guard(tables_, "restore_state", stream);
    exchange_state(guard, table, batch, const_cast<float*>(state), Checks::Usage::kInput);
  }

  Progress progress(size_t table, Stream stream) override {
    const CheckedGuard guard(tables_, "progress", stream, Access::kReadAlone);
    guard.outside_capture("a call that waits");
    const TableTrainer now = fetch(guard.queue(), on_device(guard, table));
    const Pool pool = fetch(guard.queue(), &now.root->pool);
    Progress progress{now.steps,
                      pool.clock,
                      pool.uses_since_decay,
                      pool.calendar.epoch,
                      now.sketch.counted_since_halving,
                      std::vector<std::uint16_t>(now.sketch.counters)};
    copy_counts(guard, progress.admission_counts.data(), now.sketch.words, now.sketch);
    return progress;
  }

  void restore_progress(size_t table, const Progress& progress, Stream stream) override {
    const CheckedGuard guard(tables_, "restore_progress", stream);
    guard.outside_capture("a call that waits");
    const TableTrainer& made = trainer(guard, table);
    if (progress.admission_counts.size() != made.sketch.counters) {
      guard.fail("progress has " + std::to_string(progress.admission_counts.size()) +
                 " admission counts, and the table " + std::to_string(made.sketch.counters));
    }
    if (progress.clock == 0) guard.fail("progress.clock is 0, but a clock starts at 1");

    const auto& queue = guard.queue();
    Dates dates = tables_[table].fetch_calendar(guard);
    dates.epoch = progress.epoch;
    if (tables_[table].options().track_age && may_be_date(dates.epoch)) {
      dates.first_time = kNextEpoch;  // The rows have come without their ages.
    }
    tables_[table].load_time(guard, progress.clock, dates, true);
    TableTrainer* own = on_device(guard, table);
    fill(queue, &own->steps, 1, progress.steps);
    fill(queue, &own->sketch.counted_since_halving, 1, progress.counted_since_halving);
    fill(queue, &made.root->pool.uses_since_decay, 1, progress.uses_since_decay);
    fill(queue, &made.root->pool.shortlist, 1, Shortlist{});
    copy_counts(guard, made.sketch.words, progress.admission_counts.data(), made.sketch);
  }

 protected:
  using Table = InternalTable<Backend>;
  using CheckedGuard = typename TrainedTables<Backend>::CheckedGuard;

  virtual void before_rows_move(const CheckedGuard& guard) = 0;
  virtual void before_roles_change() = 0;

  const TableTrainer& trainer(const Checks& checks, size_t table) const {
    checks.at_most("table", table, "the last table's number", tables_.size() - 1);
    return tables_.trainers()[table];
  }

  const EmbeddingOptions options_;
  TrainedTables<Backend> tables_;
  std::vector<EmbeddingTable> descriptions_;  // Changing them takes `describing_` and the lock.

  // Of all tables together.
  std::vector<bool> slots_;  // By dim group: whether any optimizer has them.
  std::atomic<bool> may_have_tiers_ = false;
  size_t max_capacity_ = 0;
  bool may_grow_ = false;
  bool only_lru_ = true;
  bool has_padding_ = false;
  bool has_epochs_ = false;
  const bool has_stores_ =
      std::any_of(descriptions_.begin(), descriptions_.end(),
                  [](const EmbeddingTable& table) { return table.options.store != nullptr; });

 private:
  void install(const CheckedGuard& guard, size_t table, const Optimizer& optimizer) {
    fill(guard.queue(), &on_device(guard, table)->rule, 1, UpdateRule::of(optimizer));
    const std::scoped_lock lock(describing_);
    descriptions_[table].optimizer = optimizer;
  }

  void install_seed(const CheckedGuard& guard, size_t table, uint64_t seed) {
    fill(guard.queue(), &on_device(guard, table)->seed, 1, seed);
    const std::scoped_lock lock(describing_);
    table_seeds_[table] = seed;
  }

  void set_paddings() {
    const typename Backend::InternalStream internal(tables_[0].backend());
    const CheckedGuard guard(tables_, "Embeddings", internal.stream());
    for (size_t t = 0; t < tables_.size(); ++t) {
      const std::optional<Key>& id = descriptions_[t].padding_id;
      if (auto* backing = tables_[t].backing(); backing && id) backing->set_padding(guard, *id);
    }
  }

  /// Notes what calls would otherwise have to ask of every table.
  void survey() {
    slots_.assign(tables_.size(), false);
    bool may_have_tiers = false;
    for (size_t t = 0; t < tables_.size(); ++t) {
      const Options& options = tables_[t].options();
      if (slots_of(UpdateRule::of(descriptions_[t].optimizer).method) > 0) {
        slots_[tables_.trainers()[t].dim_group] = true;
      }
      may_have_tiers |= tables_[t].may_have_tiers();
      may_grow_ |= options.store == nullptr && options.capacity < options.max_capacity;
      max_capacity_ = std::max(max_capacity_, options.max_capacity);
      has_padding_ |= descriptions_[t].padding_id.has_value();
      has_epochs_ |= has_epochs(options);
      only_lru_ &= options.policy == Policy::kLru;
    }
    may_have_tiers_ = may_have_tiers;
  }

  TableTrainer* on_device(const Checks& checks, size_t table) const {
    trainer(checks, table);
    return tables_.trainers_on_device() + table;
  }

  static void copy_counts(const CheckedGuard& guard, void* to, const void* from,
                          const Sketch& sketch) {
    if (sketch.counters == 0) return;
    guard.queue().copy_and_wait(to, from, sketch.counters * sizeof(std::uint16_t));
  }

  void exchange_state(CheckedGuard& guard, size_t table, const Batch& batch, float* state,
                      Checks::Usage usage) {
    using Need = Checks::Need;
    const TableTrainer& made = trainer(guard, table);
    const size_t floats = tables_[table].storage(guard).layout().state_bytes / sizeof(float);
    guard.at_most("batch.size", batch.size, "kMaxBatch", kMaxBatch);
    guard.array("batch.keys", batch.keys, batch.size, Checks::Usage::kInput, Need::kRequired);
    guard.array("batch.scores", batch.scores, batch.size, Checks::Usage::kInput, Need::kOptional);
    guard.array("state", state, batch.size * floats, usage, Need::kRequired);
    guard.buffers(tables_[0].backend());
    tables_[table].check_may_wait(guard, guard);
    if (auto* backing = tables_[table].backing()) backing->bring_in(guard, batch, false);
    move_state(
        guard.queue(),
        {made.root, batch, reinterpret_cast<std::byte*>(state), usage == Checks::Usage::kInput},
        floats);
  }

  mutable ForkSafe<std::mutex> describing_;
  std::atomic<uint64_t> seed_;
  std::vector<uint64_t> table_seeds_;  // Guarded as the descriptions are.
};

}  // namespace emberkv::detail

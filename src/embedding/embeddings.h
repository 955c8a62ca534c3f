// The training step, written once for both backends. Every kind of call is made of the same parts:
//
//   lookup, read   pool
//   forward        pool    -> group -> place
//   backward                           place -> update_rows
//   apply          (merge) -> group -> place -> update_rows
//
// An id without a row reads what its row would start with, so outputs never wait for an insert.
#pragma once

#include <deque>
#include <optional>
#include <utility>

#include "src/embedding/backlog.h"
#include "src/embedding/passes/copying.h"
#include "src/embedding/passes/folding.h"
#include "src/embedding/passes/step_scratch.h"
#include "src/embedding/passes/update.h"
#include "src/embedding/reading.h"
#include "src/embedding/receipts.h"

namespace emberkv::detail {

template <class Backend>
class FusedEmbeddings final : public ReadingEmbeddings<Backend> {
  using Base = ReadingEmbeddings<Backend>;
  using Queue = typename Backend::Queue;
  using Base::options_, Base::tables_, Base::upload_;
  using typename Base::CheckedGuard;
  using typename Base::ForStores;

 public:
  using Base::Base;

  ~FusedEmbeddings() override {
    tables_[0].when_idle([&](Stream stream) {
      scratch_.release(stream);
      early_runs_.release(stream);
      for (Scratch& copy : copies_) copy.release(stream);
    });
  }

  Receipt read(const Input& input, const Matrices& outputs, Tape tape, Stream stream) override {
    CheckedGuard guard(tables_, "forward", stream, this->access_for_reading(input));
    const CallFeatures& call = this->checked_features(guard, Purpose::kLookup, input, outputs);
    if (call.lacks_features()) return kNoReceipt;
    const Record record = this->record_on(guard, call, tape, call.contents());
    const bool all_resident = this->use_stores(guard, call, ForStores::kAdd);  // No step evicts.
    this->pool(guard, input, call, record, false);
    if (!all_resident) return kNoReceipt;
    const Receipt receipt = receipts_.issue(this->departures());
    if (groups_early_ && backlog_.empty()) group_early(guard, call, record, receipt);
    return receipt;
  }

  void forward(const Input& input, const Matrices& outputs, Tape tape, Stream stream) override {
    CheckedGuard guard(tables_, "forward", stream);
    const CallFeatures& call = this->checked_features(guard, Purpose::kUse, input, outputs);
    if (call.lacks_features()) return;
    Record record = this->record_on(guard, call, tape, TapeContents::for_forward());
    check_may_insert(guard, call);
    this->use_stores(guard, call, ForStores::kAdd);

    TapeContents contents = TapeContents::for_forward();
    contents.scores = call.contents().scores;
    contents.uses = call.contents().uses;
    const StepNeeds needs = needs_of(guard, call, {true, true, false});
    StepScratch scratch = take_scratch(guard, [&](Arena& arena) {
      if (contents.scores) record.scores = arena.take<Score>(call.size());
      if (contents.uses) record.uses = arena.take<uint32_t>(call.size());
      return StepScratch::lay_out<Queue>(arena, call, this->step_on(record), contents, needs);
    });
    scratch.step.uses_ids = true;

    this->pool(guard, input, call, record, false);
    send_batch_layout(guard, call, scratch);
    place(guard, call, scratch, {true, true});
  }

  void backward(const Input& input, const Matrices& gradients, Tape tape, Stream stream) override {
    CheckedGuard guard(tables_, "backward", stream);
    CallFeatures& call = this->checked_features(guard, Purpose::kBackward, input, gradients);
    if (call.lacks_features()) return;
    const Record record = this->record_on(guard, call, tape, TapeContents::for_forward());
    if (options_.accumulate) return keep_copy(guard, call, record);
    if (Backlog::lacks_gradients(call)) {
      // The tape's runs mix all features, so those that have a gradient are grouped afresh.
      forget_backlog();
      add_to_backlog(guard, call, record, false);
      apply_backlog(guard, {}, {});
    } else {
      const StepNeeds needs = needs_of(guard, call, {false, false, true});
      StepScratch scratch = take_scratch(guard, [&](Arena& arena) {
        return StepScratch::lay_out<Queue>(arena, call, this->step_on(record),
                                           TapeContents::for_forward(), needs);
      });
      send_batch_layout(guard, call, scratch);
      update(guard, call, scratch, {false, true, true});
    }
    this->check_on_device(guard);
  }

  void step(const float* scale, Stream stream) override {
    CheckedGuard guard(tables_, "step", stream);
    if (!options_.accumulate) {
      guard.fail("backward has done the update, as options.accumulate is off");
    }
    guard.array("scale", scale, 1, Checks::Usage::kInput, Checks::Need::kOptional);
    guard.buffers(tables_[0].backend());
    this->throw_fault(guard, true);
    apply_backlog(guard, {1, scale}, {});
  }

  void drop_gradients(Stream stream) override {
    const CheckedGuard guard(tables_, "drop_gradients", stream);
    forget_backlog();
  }

  void swap_backlog(Stream stream) override {
    const CheckedGuard guard(tables_, "swap_backlog", stream);
    guard.outside_capture("a read of the gradient, which waits");
    std::swap(backlog_, other_backlog_);
    forget_grouping();
  }

  void keep(const Input& input, const Matrices& gradients, Tape tape, bool uses, Receipt receipt,
            Stream stream) override {
    CheckedGuard guard(tables_, "backward", stream);
    const CallFeatures& call = this->checked_features(guard, Purpose::kBackward, input, gradients);
    add_to_backlog(guard, call, this->record_on(guard, call, tape, call.contents()), uses, receipt);
  }

  void apply(const Scaling& scaling, const Rate& rate, Stream stream) override {
    const CheckedGuard guard(tables_, "step", stream);
    this->throw_fault(guard, true);
    apply_backlog(guard, scaling, rate);
  }

  void gradient_norms(const Scaling& scaling, float* norms, size_t size, Stream stream) override {
    const CheckedGuard guard(tables_, "gradient_norms", stream);
    guard.at_most("the number of kept ids", backlog_.ids(), "that of the norms", size);
    fill(guard.queue(), norms, size, 0.0F);
    if (backlog_.empty()) return;
    const Record& record = grouped_backlog(guard).scratch.step.record;
    sum_backlog(guard, scaling, StoreNorm{{}, norms, record.runs.positions});
  }

  std::vector<DistinctIds> count_kept(Stream stream) override {
    const CheckedGuard guard(tables_, "count_kept", stream);
    guard.outside_capture("the count of the kept ids, which waits");
    if (backlog_.empty()) return {};
    const auto [call, scratch, has_runs] = grouped_backlog(guard);
    const BatchLayout& batch_layout = call->batch_layout();
    std::vector<uint64_t> counts(batch_layout.slice_count());
    guard.queue().run_teams(counts.size(), call->size(), NumberRuns{scratch.step, scratch.counts});
    guard.queue().copy_and_wait(counts.data(), scratch.counts, counts.size() * sizeof(uint64_t));
    this->throw_fault(guard, true);

    distinct_.clear();
    for (size_t s = 0; s < counts.size(); ++s)
      distinct_.push_back({batch_layout.table_of(s), counts[s]});
    return distinct_;
  }

  void fold(const Scaling& scaling, Key* ids, const Matrices& sums, Tape tape,
            Stream stream) override {
    CheckedGuard guard(tables_, "fold", stream);
    if (distinct_.empty()) guard.fail("count_kept() must come right before");
    std::vector<Feature> features;
    features.reserve(distinct_.size());
    for (const auto [table, count] : distinct_) features.push_back({table, nullptr, count});
    const CallFeatures& folded = this->checked_features(guard, Purpose::kBackward, features, sums);
    const Record record = this->record_on(guard, folded, tape, TapeContents::for_fold());
    const auto [call, scratch, has_runs] = grouped_backlog(guard);
    upload_.begin(tables_[0].borrow_scratch(guard, Upload::bytes_for(folded)));
    const Positions positions = upload_.put(folded, record);

    upload_.send(guard.queue());
    const Step& step = scratch.step;
    guard.queue().for_each(std::max<size_t>(call->size(), record.note_count),
                           FoldId{step, positions, record, ids});
    sum_backlog(guard, scaling, StoreSum<FoldedRow>{{}, {step.rows, positions.listed}});
    const bool uses = backlog_.uses_ids();
    forget_backlog();
    add_to_backlog(guard, folded, record, uses);
  }

 private:
  /// The backlog as one call.
  struct Prepared {
    const CallFeatures* call;
    StepScratch scratch;
    bool has_runs;
  };

  // Keeping.

  void add_to_backlog(const CheckedGuard& guard, const CallFeatures& call, const Record& record,
                      bool uses, Receipt receipt = kNoReceipt) {
    check_totals(guard, backlog_.ids() + call.size(), 0);
    check_same_capture(guard);
    forget_grouping();
    backlog_.add(call, record, uses, receipt);
  }

  void keep_copy(const CheckedGuard& guard, CallFeatures& call, const Record& record) {
    if (backlog_.count() == copies_.size()) copies_.emplace_back(tables_[0].memory());
    const size_t bytes =
        measure([&](Arena& arena) { copy_backward<Queue>(nullptr, arena, call, record, nullptr); });
    Arena arena(tables_[0].borrow(copies_[backlog_.count()], guard, bytes));
    const Record copy = copy_backward(&guard.queue(), arena, call, record, tables_.fault());
    this->check_on_device(guard);
    add_to_backlog(guard, call, copy, false);
  }

  /// The backlog lives on the host, so it cannot follow the replays of a graph.
  void check_same_capture(const CheckedGuard& guard) {
    if (!backlog_.empty() && guard.capture_id() != backlog_capture_) {
      guard.fail("a graph must capture a step together with all its backwards; see drop_gradients");
    }
    backlog_capture_ = guard.capture_id();
  }

  void forget_grouping() {
    prepared_.reset();
    distinct_.clear();
  }

  void forget_backlog() {
    backlog_.clear();
    forget_grouping();
  }

  void before_roles_change() override { forget_grouping(); }  // Its sums leave out frozen tables.

  void before_rows_move(const CheckedGuard& guard) override {
    Base::before_rows_move(guard);
    forget_grouping();  // Its scratch may not suit a table that gains a tier.
  }

  /// A forward that has waited leaves the device idle until the host has caught up. The step's sort
  /// fills that time.
  void group_early(const CheckedGuard& guard, const CallFeatures& call, Record record,
                   Receipt receipt) {
    const size_t n = call.size();
    grouped_early_ = kNoReceipt;
    record.runs = runs_in(tables_[0].borrow(early_runs_, guard, 2 * n * sizeof(uint32_t)), n);
    TapeContents contents = call.contents();
    contents.runs = true;
    const StepNeeds needs = needs_of(guard, call, {true, false, false});
    StepScratch scratch = take_scratch(guard, [&](Arena& arena) {
      return StepScratch::lay_out<Queue>(arena, call, this->step_on(record), contents, needs);
    });
    send_batch_layout(guard, call, scratch);
    run_phases(guard, call, scratch, {true});
    grouped_early_ = receipt;
  }

  static Pairs<uint32_t> runs_in(std::byte* memory, size_t n) {
    auto* words = reinterpret_cast<uint32_t*>(memory);
    return {words, words + n};
  }

  /// Whether the backlog is just what group_early() could have been given last.
  bool keeps_latest_read() const {
    return receipts_.is_latest(backlog_.receipt()) && !backlog_.needs_merging() &&
           !backlog_.contents().uses;
  }

  /// A norm and the step after it share this work.
  Prepared& prepared_backlog(const CheckedGuard& guard, bool sums_twice) {
    check_same_capture(guard);
    if (prepared_) return *prepared_;
    const bool merges = backlog_.needs_merging();
    const CallFeatures& call = merges ? backlog_.merge() : backlog_[0].call;
    groups_early_ = keeps_latest_read();
    TapeContents contents = backlog_.contents();
    contents.runs = groups_early_ && backlog_.receipt() == grouped_early_;
    StepNeeds needs = needs_of(guard, call, {true, backlog_.uses_ids(), true});
    needs.sums_twice = sums_twice;
    if (merges) needs.upload_bytes += backlog_.merge_bytes();
    StepScratch scratch = take_scratch(guard, [&](Arena& arena) {
      Record record = backlog_[0].record;
      if (contents.runs) record.runs = runs_in(early_runs_.data(), call.size());
      if (merges)
        record = Record(arena, call.size(), call.batch_layout().fields().size(), contents);
      return StepScratch::lay_out<Queue>(arena, call, this->step_on(record), contents, needs);
    });
    Step& step = scratch.step;
    step.uses_ids = needs.inserts;

    if (merges) {
      upload_.begin(scratch.upload);
      step.batch_layout = upload_.put(call, step.record);
      step.batch_layout.starts = step.record.starts;
      const Merge merge = backlog_.put(upload_, step);
      upload_.send(guard.queue());
      merge_records(guard.queue(), merge, call.size());
    } else {
      send_batch_layout(guard, call, scratch);
    }
    return prepared_.emplace(Prepared{&call, scratch, contents.runs});
  }

  Prepared& grouped_backlog(const CheckedGuard& guard) {
    Prepared& prepared = prepared_backlog(guard, true);
    if (!prepared.has_runs) run_phases(guard, *prepared.call, prepared.scratch, {true});
    prepared.has_runs = true;
    return prepared;
  }

  template <class Sink>
  void sum_backlog(const CheckedGuard& guard, const Scaling& scaling, const Sink& sink) {
    Prepared& prepared = grouped_backlog(guard);
    const CallFeatures& call = *prepared.call;
    SumScratch& scratch = prepared.scratch.for_sums;
    Step step = prepared.scratch.step;
    step.scaling = scaling;
    for (const DimGroup& dim_group : call.batch_layout().dim_groups()) {
      with_width(call.is_wide(dim_group), [&](auto width) {
        sum_gradients<decltype(width)::value>(guard.queue(), call, step, dim_group, sink, scratch);
      });
    }
    scratch.summed_before =
        call.batch_layout().dim_groups().size() == 1;  // Dim groups share the scratch.
  }

  void apply_backlog(const CheckedGuard& guard, const Scaling& scaling, const Rate& rate) {
    if (backlog_.empty()) return;
    auto [call, scratch, has_runs] = prepared_backlog(guard, false);
    if (scratch.step.uses_ids) check_may_insert(guard, *call);
    scratch.step.scaling = scaling;
    update(guard, *call, scratch, {!has_runs, true, true, rate}, backlog_.receipt());
    forget_backlog();
  }

  // Running.

  StepNeeds needs_of(const CheckedGuard& guard, const CallFeatures& call, StepNeeds needs) const {
    needs.upload_bytes = Upload::bytes_for(call);
    needs.only_lru = this->only_lru_;
    needs.rebalances = this->tiered_tables(guard, call).possible;
    return needs;
  }

  template <class LayOut>
  StepScratch take_scratch(const CheckedGuard& guard, const LayOut& lay_out) {
    forget_grouping();
    Arena arena(tables_[0].borrow(scratch_, guard, measure(lay_out)));
    return lay_out(arena);
  }

  void send_batch_layout(const CheckedGuard& guard, const CallFeatures& call,
                         StepScratch& scratch) {
    upload_.begin(scratch.upload);
    scratch.step.batch_layout = upload_.put(call, scratch.step.record);
    upload_.send(guard.queue());
  }

  void check_may_insert(const CheckedGuard& guard, const CallFeatures& call) const {
    for (size_t s = 0; this->may_grow_ && s < call.batch_layout().slice_count(); ++s) {
      tables_[call.batch_layout().table_of(s)].check_may_insert(guard, guard);
    }
  }

  void run_phases(const CheckedGuard& guard, const CallFeatures& call, const StepScratch& scratch,
                  const Phases& phases) const {
    // A block sorts a small slice fastest alone. LRU seldom has to go through the whole pool.
    constexpr size_t kSmallSlice = 4096;
    constexpr size_t kIdsAThread = 4;
    const size_t slices = call.batch_layout().slice_count();
    const size_t ids = call.size() > slices * kSmallSlice ? call.size() : 0;
    const bool ages = phases.places && scratch.step.uses_ids && !this->only_lru_;
    guard.queue().run_teams(slices, team_work(ids / kIdsAThread, ages ? this->max_capacity_ : 0),
                            PlaceRuns{scratch.step, phases});
  }

  /// Gives each run its row.
  void place(const CheckedGuard& guard, const CallFeatures& call, const StepScratch& scratch,
             Phases phases) {
    const Queue& queue = guard.queue();
    const BatchLayout& batch_layout = call.batch_layout();
    const Upsert& step = scratch.step;
    const size_t slices = batch_layout.slice_count();
    if (step.uses_ids && this->may_grow_) {
      if (std::exchange(phases.groups, false)) run_phases(guard, call, scratch, {true});
      for (size_t s = 0; s < slices; ++s) {
        tables_[batch_layout.table_of(s)].grow_to_fit(
            guard, call.most_ids(batch_layout.fields_of(s)), IsNewId{step, s}, scratch.counts);
      }
    }
    run_phases(guard, call, scratch, phases);
    if (!step.uses_ids) return;

    const TieredTables tiered = this->tiered_tables(guard, call);
    if (!tiered.present) return;
    fill(queue, scratch.rebalance.swaps, call.size(), Transfer{});
    queue.run_teams(slices, call.size(), RebalanceTable{step, scratch.rebalance});
    scratch.order.on(queue, TableOfEntry{step})
        .transfer(call.size(), tiered.strides, scratch.rebalance);
  }

  void update(const CheckedGuard& guard, const CallFeatures& call, const StepScratch& scratch,
              const Phases& phases, Receipt receipt = kNoReceipt) {
    if (receipt != kNoReceipt && receipts_.is_valid(receipt, this->departures())) {
      this->check_may_use_stores(guard);
    } else {
      this->use_stores(guard, call, scratch.step,
                       scratch.step.uses_ids ? ForStores::kAdd : ForStores::kRead);
    }
    place(guard, call, scratch, phases);
    for (const DimGroup& dim_group : call.batch_layout().dim_groups()) {
      update_rows(guard.queue(), call, scratch.step, dim_group,
                  tables_.trainers()[dim_group.first_table].element_type,
                  this->slots_[dim_group.number], scratch.for_sums);
    }
  }

  // Guarded by the tables' lock.
  Scratch scratch_{tables_[0].memory()};
  Backlog backlog_;
  Backlog other_backlog_;
  uint64_t backlog_capture_ = 0;
  std::deque<Scratch> copies_;  // Under `accumulate`, one for each backward in the backlog.
  std::optional<Prepared> prepared_;
  std::vector<DistinctIds> distinct_;  // Empty unless the grouped runs are numbered.

  // For tables with stores.
  Receipts receipts_;
  bool groups_early_ = false;  // Whether the last step could have used that.
  Receipt grouped_early_ = kNoReceipt;
  Scratch early_runs_{tables_[0].memory()};
};

}  // namespace emberkv::detail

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
#include "src/embedding/stepping.h"

namespace emberkv::detail {

template <class Backend>
class FusedEmbeddings final : public SteppingEmbeddings<Backend> {
  using Base = SteppingEmbeddings<Backend>;
  using Queue = typename Backend::Queue;
  using Base::needs_of, Base::send_batch_layout, Base::check_may_insert, Base::take_step_scratch;
  using Base::options_, Base::tables_, Base::upload_;
  using Base::run_phases, Base::place, Base::update;
  using typename Base::CheckedGuard;
  using typename Base::ForStores;

 public:
  using Base::Base;

  ~FusedEmbeddings() override {
    tables_[0].when_idle([&](Stream stream) {
      for (Scratch& copy : copies_) copy.release(stream);
    });
  }

  Receipt read(const Input& input, const Matrices& outputs, Tape tape, Stream stream) override {
    CheckedGuard guard(tables_, "forward", stream, this->access_for_reading(input));
    const CallFeatures& call = this->checked_features(guard, Purpose::kLookup, input, outputs);
    if (call.lacks_features()) return kNoReceipt;
    const Record record = this->record_on(guard, call, tape, call.contents());
    Receipt receipt = kNoReceipt;
    const auto read_rows = [&](bool all_resident) {
      this->pool(guard, input, call, record, false);
      receipt = all_resident ? this->issue_receipt(guard, call, record) : kNoReceipt;
    };
    // After a step that needed no store, it bets on another, and reads again if it loses.
    if (!this->last_step_had_receipt() ||
        !this->needs_no_store(guard, call, [&] { read_rows(true); })) {
      read_rows(this->use_stores(guard, call, ForStores::kAdd));  // No step evicts.
    }
    this->renew_ages(guard, call, record, input.renewal);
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
    StepScratch scratch = take_step_scratch(guard, [&](Arena& arena) {
      if (contents.scores) record.scores = arena.take<Score>(call.size());
      if (contents.uses) record.uses = arena.take<uint32_t>(call.size());
      return StepScratch::lay_out<Queue>(arena, call, this->step_on(record), contents, needs);
    });
    scratch.step.uses_ids = true;

    this->pool(guard, input, call, record, false);
    this->renew_ages(guard, call, record, input.renewal);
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
      StepScratch scratch = take_step_scratch(guard, [&](Arena& arena) {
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
    const Record record = this->record_on(guard, call, tape, call.contents());
    if (!uses && this->has_epochs_ && call.size() > 0) {
      const Step step = this->step_in_scratch(guard, call, record);
      this->use_stores(guard, call, step, ForStores::kRead);
      this->run_renewal(guard, call, {step, false});
    }
    add_to_backlog(guard, call, record, uses, receipt);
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
    const Positions positions = this->step_in_scratch(guard, folded, record).batch_layout;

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

  void before_scratch_is_reused() override { forget_grouping(); }
  void before_roles_change() override { forget_grouping(); }  // Its sums leave out frozen tables.

  void before_rows_move(const CheckedGuard& guard) override {
    Base::before_rows_move(guard);
    forget_grouping();  // Its scratch may not suit a table that gains a tier.
  }

  /// A norm and the step after it share this work.
  Prepared& prepared_backlog(const CheckedGuard& guard, bool sums_twice) {
    check_same_capture(guard);
    if (prepared_) return *prepared_;
    const bool merges = backlog_.needs_merging();
    const CallFeatures& call = merges ? backlog_.merge() : backlog_[0].call;
    TapeContents contents = backlog_.contents();
    const Pairs<uint32_t> early_runs =
        this->ask_for_early_runs(merges || contents.uses ? kNoReceipt : backlog_.receipt());
    contents.runs = early_runs.keys != nullptr;
    StepNeeds needs = needs_of(guard, call, {true, backlog_.uses_ids(), true});
    needs.sums_twice = sums_twice;
    if (merges) needs.upload_bytes += backlog_.merge_bytes();
    StepScratch scratch = take_step_scratch(guard, [&](Arena& arena) {
      Record record = backlog_[0].record;
      if (contents.runs) record.runs = early_runs;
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

  // Guarded by the tables' lock.
  Backlog backlog_;
  Backlog other_backlog_;
  uint64_t backlog_capture_ = 0;
  std::deque<Scratch> copies_;  // Under `accumulate`, one for each backward in the backlog.
  std::optional<Prepared> prepared_;
  std::vector<DistinctIds> distinct_;  // Empty unless the grouped runs are numbered.
};

}  // namespace emberkv::detail

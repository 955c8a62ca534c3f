// Enqueues the parts of a step for one call: grouping, placing and updating. embeddings.h says
// when.
#pragma once

#include <utility>

#include "src/embedding/passes/step_scratch.h"
#include "src/embedding/passes/update.h"
#include "src/embedding/reading.h"
#include "src/embedding/receipts.h"

namespace emberkv::detail {

template <class Backend>
class SteppingEmbeddings : public ReadingEmbeddings<Backend> {
  using Base = ReadingEmbeddings<Backend>;
  using Queue = typename Backend::Queue;

 public:
  using Base::Base;

  ~SteppingEmbeddings() override {
    tables_[0].when_idle([&](Stream stream) {
      scratch_.release(stream);
      early_memory_.release(stream);
    });
  }

 protected:
  using Base::tables_, Base::upload_;
  using typename Base::CheckedGuard;
  using typename Base::ForStores;

  virtual void before_scratch_is_reused() = 0;

  StepNeeds needs_of(const CheckedGuard& guard, const CallFeatures& call, StepNeeds needs) const {
    needs.upload_bytes = Upload::bytes_for(call);
    needs.only_lru = this->only_lru_;
    needs.rebalances = this->tiered_tables(guard, call).possible;
    return needs;
  }

  template <class LayOut>
  StepScratch take_step_scratch(const CheckedGuard& guard, const LayOut& lay_out) {
    before_scratch_is_reused();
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
    if (step.uses_ids && this->has_padding_) queue.for_each(slices, PinPadding{step});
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
                  this->slots_[dim_group.number], this->may_have_tiers_, scratch.for_sums);
    }
  }

  bool last_step_had_receipt() const { return groups_early_; }

  /// For a read that finds all its ids. The device would idle until the host has caught up after
  /// its wait, so it sorts for the step, if the last step could have used that.
  Receipt issue_receipt(const CheckedGuard& guard, const CallFeatures& call, Record record) {
    const Receipt receipt = receipts_.issue(this->departures());
    early_runs_ = {};
    if (!std::exchange(groups_early_, false)) return receipt;

    before_scratch_is_reused();
    const size_t n = call.size();
    auto* words = reinterpret_cast<uint32_t*>(
        tables_[0].borrow(early_memory_, guard, 2 * n * sizeof(uint32_t)));
    record.runs = {words, words + n};
    TapeContents contents = call.contents();
    contents.runs = true;
    const StepNeeds needs = needs_of(guard, call, {true, false, false});
    StepScratch scratch = take_step_scratch(guard, [&](Arena& arena) {
      return StepScratch::lay_out<Queue>(arena, call, this->step_on(record), contents, needs);
    });
    send_batch_layout(guard, call, scratch);
    run_phases(guard, call, scratch, {true});
    early_runs_ = record.runs;
    return receipt;
  }

  /// The runs of the read with this receipt, or nulls. They last until the scratch is reused again.
  Pairs<uint32_t> ask_for_early_runs(Receipt receipt) {
    groups_early_ = receipts_.is_latest(receipt);
    return groups_early_ ? early_runs_ : Pairs<uint32_t>{};
  }

 private:
  // Guarded by the tables' lock.
  Scratch scratch_{tables_[0].memory()};
  Receipts receipts_;
  bool groups_early_ = false;
  Scratch early_memory_{tables_[0].memory()};
  Pairs<uint32_t> early_runs_ = {};  // Of the latest receipt, if it has any.
};

}  // namespace emberkv::detail

// The training step, written once for both backends. One sort serves all tables and both
// directions:
//
//   lookup     read_features -> FindId -> gather
//   forward    read_features -> the same, beside group_by_leader -> upsert_ids
//   backward                    the forward's runs -> update_rows, or into the Backlog
//   step       read_features -> group_by_leader    -> update_rows
//   prefetch   read_features -> PlanTableMoves     -> the Prefetcher
//
// An id without a row reads what its row would start with, so a forward's outputs need not wait for
// its upsert, nor for the sort that the upsert needs.
#pragma once

#include <array>
#include <cstdio>

#include "src/embedding/backlog.h"
#include "src/embedding/embeddings_base.h"
#include "src/embedding/gather.h"
#include "src/embedding/place_ids.h"
#include "src/embedding/read_features.h"
#include "src/embedding/step_scratch.h"
#include "src/embedding/update.h"
#include "src/table/prefetcher.h"

namespace emberkv::detail {

template <class Backend>
class FusedEmbeddings final : public EmbeddingsBase<Backend> {
  using Base = EmbeddingsBase<Backend>;
  using Queue = typename Backend::Queue;
  using Base::options_, Base::tables_;
  using typename Base::Turns;

 public:
  FusedEmbeddings(TableCores cores, const std::vector<EmbeddingTable>& tables,
                  const EmbeddingOptions& options)
      : Base(std::move(cores), tables, options),
        backlog_(tables_[0].memory()),
        prefetcher_(tables_[0].memory(), kForEmbeddings) {}

  ~FusedEmbeddings() override {
    tables_[0].when_idle([&](Stream stream) {
      backlog_.release(stream);
      prefetcher_.release(stream);
    });
  }

  void lookup(const std::vector<Feature>& features, const Outputs& outputs,
              Stream stream) override {
    Turns turns(tables_, "lookup", stream);
    line_up(turns, StepKind::kLookup, features, outputs);
    if (features.empty()) return;
    const StepScratch scratch = take_scratch(turns, StepKind::kLookup, {});
    commit_prefetch_of(turns, features, stream);
    read_features(turns.queue(), lineup_, scratch.upsert);
    check_on_device(turns);
    const Upsert& step = scratch.upsert;
    turns.queue().for_each(step.size, FindId{step});
    turns.queue().run_teams(step.spans.slice_count, lineup_.longest_slice(), CountHits{step});
    gather_outputs(turns, turns.queue(), scratch);
  }

  void forward(const std::vector<Feature>& features, const Outputs& outputs, Tape tape,
               Stream stream) override {
    Turns turns(tables_, "forward", stream);
    line_up(turns, StepKind::kForward, features, outputs);
    if (features.empty()) return;
    check_tape(turns, tape);
    for (const Slice& slice : lineup_.slices()) {
      tables_[slice.table].check_may_insert(turns, turns.first());
    }

    const StepScratch scratch = take_scratch(turns, StepKind::kForward, tape);
    const Upsert& upsert = scratch.upsert;
    commit_prefetch_of(turns, features, stream);
    read_features(turns.queue(), lineup_, upsert, scratch.search);
    check_on_device(turns);
    turns.queue().side_by_side([&](const Queue& queue) { group_ids(queue, scratch); },
                               [&](const Queue& queue) {
                                 queue.for_each(upsert.size, FindId{upsert});
                                 gather_outputs(turns, queue, scratch);
                               });
    size_t work = 0;
    for (const Slice& slice : lineup_.slices()) {
      auto& table = tables_[slice.table];
      table.grow_to_fit(turns.first(), slice.size, IsNewId{upsert, slice.first}, upsert.counter);
      work = std::max(work, team_work(slice.size, table.capacity(turns.first())));
    }
    const auto order =
        host_order(turns, turns.queue(), scratch, TableAt{upsert.learners, upsert.tables});
    upsert_ids(order, upsert, work, widest_dim());
    if (order.sorts()) {
      turns.queue().run_teams(upsert.spans.slice_count, lineup_.longest_slice(),
                              RebalanceTable{upsert, scratch.rebalance});
      order.transfer(upsert.size, tiered_tables(turns).strides, scratch.rebalance);
    }
  }

  void prefetch(const std::vector<Feature>& features, Stream stream) override {
    Turns turns(tables_, "prefetch", stream);
    line_up(turns, StepKind::kPrefetch, features, Outputs());
    turns.at_most("the number of ids", lineup_.size(), "half of kMaxBatch", kMaxBatch / 2);
    turns.outside_capture(turns.first(), "a prefetch, which outlasts its call");
    prefetcher_.commit(turns.first());
    if (lineup_.size() == 0) return;

    for (const Slice& slice : lineup_.slices()) {
      tables_[slice.table].reserve_spares(turns.first(), kForEmbeddings, slice.size);
    }
    const Moves& moves =
        prefetcher_.prepare(turns.first(), lineup_.size(), tiered_tables(turns).strides);
    const StepScratch scratch = take_scratch(turns, StepKind::kPrefetch, {});
    read_features(turns.queue(), lineup_, scratch.upsert);
    turns.queue().run_teams(lineup_.slices().size(), lineup_.longest_slice(),
                            PlanTableMoves{scratch.upsert, scratch.rebalance.wanting, moves});
    for (size_t t = 0; t < tables_.size(); ++t) tables_[t].leave_room_aside(turns.first());
    prefetcher_.start(turns, stream, first_ids(features));
  }

  void backward(const std::vector<Feature>& features, const Gradients& gradients, Tape tape,
                Stream stream) override {
    Turns turns(tables_, "backward", stream);
    line_up(turns, StepKind::kBackward, features, gradients);
    if (features.empty()) return;
    check_tape(turns, tape);
    const StepScratch scratch = take_scratch(turns, StepKind::kBackward, tape);
    if (options_.accumulate) return keep_for_step(turns, scratch.upsert);
    if (std::any_of(lineup_.spans().begin(), lineup_.spans().end(), lacks_gradient)) {
      // The tape's runs mix all features, so those that have a gradient are grouped afresh.
      backlog_.clear();
      keep_for_step(turns, scratch.upsert);
      return apply_backlog(turns, nullptr);
    }
    upload_lineup(turns.queue(), lineup_, scratch.upsert, nullptr);
    update(turns, scratch, nullptr);
    check_on_device(turns);
  }

  void step(const float* scale, Stream stream) override {
    Turns turns(tables_, "step", stream);
    if (!options_.accumulate) {
      turns.fail("backward has done the update, as options.accumulate is off");
    }
    turns.array("scale", scale, 1, Checks::Role::kInput, Checks::Need::kOptional);
    turns.buffers(tables_[0].backend());
    throw_fault(turns, true);
    apply_backlog(turns, scale);
  }

  void drop_gradients(Stream stream) override {
    const Turns turns(tables_, "drop_gradients", stream);
    backlog_.clear();
  }

 private:
  // Checking.

  template <class Float>
  void line_up(const Turns& turns, StepKind kind, const std::vector<Feature>& features,
               const std::vector<Matrix<Float>>& matrices) {
    throw_fault(turns, true);
    if (options_.check_offsets) {
      turns.outside_capture(turns.first(), "options.check_offsets, which waits");
    }
    const bool prefetches = kind == StepKind::kPrefetch;
    if (!prefetches && matrices.size() != features.size()) {
      turns.fail("there are " + std::to_string(features.size()) + " features, but " +
                 std::to_string(matrices.size()) + " matrices");
    }
    size_t ids = 0;
    size_t lines = 0;
    lineup_.clear();
    for (size_t f = 0; f < features.size(); ++f) {
      std::array<char, 64> name{};
      std::snprintf(name.data(), name.size(), "%s, features[%zu]", turns.call(), f);
      Checks checks = turns.renamed(name.data());
      const Learner& learner = this->learner(checks, features[f].table);
      auto& table = tables_[features[f].table];
      const auto [values, stride] = prefetches ? Matrix<Float>() : matrices[f];
      const Span span = checked_span(checks, kind, features[f], {values, stride}, learner,
                                     table.options().policy);
      if (!prefetches || table.storage(turns.first()).most_moves() > 0) lineup_.add(span);
      checks.buffers(tables_[0].backend());
      check_totals(turns, ids += features[f].size, lines += features[f].output_rows());
    }
    lineup_.close();
  }

  static void check_totals(const Checks& checks, size_t ids, size_t lines) {
    checks.at_most("the number of ids", ids, "kMaxBatch", kMaxBatch);
    checks.at_most("the number of output rows", lines, "kMaxBatch", kMaxBatch);
  }

  void check_tape(Turns& turns, Tape tape) const {
    const size_t needed = EmbeddingCore::tape_bytes(lineup_.size());
    if (tape.bytes < needed) {
      turns.fail("the tape has " + std::to_string(tape.bytes) + " bytes, but tape_bytes(" +
                 std::to_string(lineup_.size()) + ") is " + std::to_string(needed));
    }
    turns.array("tape.memory", static_cast<const uint64_t*>(tape.memory), needed / sizeof(uint64_t),
                Checks::Role::kOutput, Checks::Need::kRequired);
    turns.buffers(tables_[0].backend());
  }

  /// Throws for what the passes so far have found, if that takes no wait or a wait was asked for.
  void check_on_device(const Turns& turns) {
    if (tables_[0].options().device == Device::kGpu && !options_.check_offsets) return;
    fetch(turns.queue(), tables_.fault());
    throw_fault(turns, false);
  }

  void throw_fault(const Checks& checks, bool earlier) {
    const Fault fault = __atomic_exchange_n(tables_.fault(), kNoFault, __ATOMIC_RELAXED);
    if (fault == kNoFault) return;
    const std::string when = earlier ? "in an earlier call, " : "";
    if (fault == kWrongTape) {
      checks.fail(when + "the tape is not that of a forward on these features");
    }
    checks.fail(
        when + "the offsets of features[" + std::to_string(fault - 1) +
        "] must rise from 0 to at most the number of ids, and an included end must equal it");
  }

  /// The backlog lives on the host, so it cannot follow the replays of a graph.
  void check_same_capture(const Turns& turns) {
    const uint64_t capture = turns.first().capture_id();
    if (!backlog_.spans().empty() && capture != backlog_capture_) {
      turns.fail("a graph must capture a step together with all its backwards; see drop_gradients");
    }
    backlog_capture_ = capture;
  }

  // Running.

  uint32_t widest_dim() const {
    uint32_t widest = 1;
    for (const Stretch& stretch : lineup_.stretches()) widest = std::max(widest, like(stretch).dim);
    return widest;
  }

  const Learner& like(const Stretch& stretch) const { return tables_.learners()[stretch.shape]; }

  StepScratch take_scratch(const Turns& turns, StepKind kind, Tape tape) {
    const TieredTables tiered = tiered_tables(turns);
    const auto lay_out = [&](Arena& arena) {
      return StepScratch::lay_out<Queue>(arena, lineup_, kind, tape, widest_dim(), tiered);
    };
    Arena arena(tables_[0].borrow_scratch(turns.first(), measure(lay_out)));
    StepScratch scratch = lay_out(arena);
    scratch.upsert.learners = tables_.learners_on_device();
    scratch.upsert.fault = tables_.fault();
    scratch.upsert.fingerprint = lineup_.fingerprint(reinterpret_cast<uintptr_t>(this));
    return scratch;
  }

  void group_ids(const Queue& queue, const StepScratch& scratch) const {
    const Step& step = scratch.upsert;
    if (step.size == 0) return;
    const uint32_t* tables = step.spans.slice_count > 1 ? step.tables : nullptr;
    uint64_t salt = step.fingerprint;
    for (const Slice& slice : lineup_.slices()) salt += tables_[slice.table].options().hash_seed;
    group_by_leader(queue, {step.record.ids, tables, salt}, scratch.search, scratch.for_grouping);
  }

  void gather_outputs(const Turns& turns, const Queue& queue, const StepScratch& scratch) const {
    const Upsert& step = scratch.upsert;
    if (const TieredTables tiered = tiered_tables(turns); tiered.present) {
      host_order(turns, queue, scratch, TableAt{step.learners, step.tables})
          .transfer(step.size, tiered.rows,
                    StageRow{step, scratch.staging, StageRow::pitch_for(tiered.rows)}, {true});
    }
    for (const Stretch& stretch : lineup_.stretches()) {
      gather(queue, step, stretch, like(stretch));
    }
  }

  void update(const Turns& turns, const StepScratch& scratch, const float* scale) const {
    const Step& step = scratch.upsert;
    turns.queue().for_each(std::max(step.size, step.spans.slice_count), BeginUpdate{step, scale});
    for (const Stretch& stretch : lineup_.stretches()) {
      update_rows(host_order(turns, turns.queue(), scratch, TableOfUpdate{step.learners}), step,
                  stretch, like(stretch), scratch.blocks, lineup_.longest_slice());
    }
  }

  void keep_for_step(const Turns& turns, const Step& step) {
    check_totals(turns, backlog_.ids() + step.size, backlog_.lines() + step.lines);
    check_same_capture(turns);
    Arena arena(tables_[0].borrow(backlog_.next_block(), turns.first(),
                                  Backlog::bytes_for(lineup_, tables_.learners())));
    const KeptIds ids = backlog_.keep_ids(turns.queue(), step, arena);
    check_on_device(turns);
    backlog_.keep_gradients(turns.queue(), lineup_, ids, tables_.learners(), arena);
  }

  void apply_backlog(const Turns& turns, const float* scale) {
    if (backlog_.spans().empty()) return backlog_.clear();
    check_same_capture(turns);

    lineup_.clear();
    for (const Span& span : backlog_.spans()) lineup_.add(span);
    lineup_.close();
    const StepScratch scratch = take_scratch(turns, StepKind::kDeferredUpdate, {});
    read_features(turns.queue(), lineup_, scratch.upsert, scratch.search);
    group_ids(turns.queue(), scratch);
    update(turns, scratch, scale);
    backlog_.clear();
  }

  // Tiers.

  TieredTables tiered_tables(const Turns& turns) const {
    TieredTables tiered;
    for (const Slice& slice : lineup_.slices()) {
      auto& table = tables_[slice.table];
      const Storage& storage = table.storage(turns.first());
      if (storage.may_have_tiers()) tiered.add(table.layout(), storage.has_tiers());
    }
    return tiered;
  }

  template <class TableOf>
  HostOrder<Queue, TableOf> host_order(const Turns& turns, const Queue& queue,
                                       const StepScratch& scratch, const TableOf& table_of) const {
    return {queue, tiered_tables(turns).present ? scratch.jobs : JobList(), scratch.for_jobs,
            table_of};
  }

  static const Key* first_ids(const std::vector<Feature>& features) {
    const auto first = std::find_if(features.begin(), features.end(),
                                    [](const Feature& feature) { return feature.size > 0; });
    return first != features.end() ? first->ids : nullptr;
  }

  void commit_prefetch_of(const Turns& turns, const std::vector<Feature>& features, Stream stream) {
    if (prefetcher_.awaits(first_ids(features), stream)) prefetcher_.commit(turns.first());
  }

  // Guarded by the tables' turns.
  Lineup lineup_;
  Backlog backlog_;
  uint64_t backlog_capture_ = 0;
  Prefetcher<Backend> prefetcher_;
};

}  // namespace emberkv::detail

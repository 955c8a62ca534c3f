// The calls of Embeddings that lead to no step, and the parts that every call on features has.
#pragma once

#include <string>

#include "src/embedding/embeddings_base.h"
#include "src/embedding/input/inputs.h"
#include "src/embedding/passes/presence.h"
#include "src/embedding/passes/renewing.h"
#include "src/embedding/passes/scattering.h"
#include "src/embedding/passes/tiers.h"
#include "src/embedding/passes/weights.h"
#include "src/tiers/prefetcher.h"

namespace emberkv::detail {

template <class Backend>
class ReadingEmbeddings : public EmbeddingsBase<Backend> {
  using Base = EmbeddingsBase<Backend>;
  using Queue = typename Backend::Queue;

 public:
  ReadingEmbeddings(TableCores cores, const std::vector<EmbeddingTable>& tables,
                    const EmbeddingOptions& options)
      : Base(std::move(cores), tables, options),
        inputs_(tables_[0].backend(), this->descriptions_, tables_.trainers()),
        prefetcher_(tables_[0].memory(), kForEmbeddings),
        presence_(tables_[0].memory().of_kind(Backend::kSharedMemory)) {}

  ~ReadingEmbeddings() override {
    tables_[0].when_idle([&](Stream stream) {
      prefetcher_.release(stream);
      inputs_.release(stream);
      presence_.release(stream);
    });
  }

  Layout layout(const std::vector<Column>& columns, bool scatters) override {
    const typename Backend::InternalStream internal(tables_[0].backend());
    const CheckedGuard guard(tables_, "layout", internal.stream(), Access::kReadAlone);
    return inputs_.layout(guard, guard, tables_[0].memory(), columns, scatters);
  }

  void lookup(const Input& input, const Matrices& outputs, Stream stream) override {
    CheckedGuard guard(tables_, "lookup", stream, access_for_reading(input));
    const CallFeatures& call = checked_features(guard, Purpose::kLookup, input, outputs);
    if (call.lacks_features()) return;
    use_stores(guard, call, ForStores::kRead);
    pool(guard, input, call, {}, true);
    renew_ages(guard, call, {}, input.renewal);
  }

  void weight_gradients(const Input& input, const Matrices& gradients, Tape tape, float* out,
                        Stream stream) override {
    CheckedGuard guard(tables_, "backward", stream);
    const CallFeatures& call = checked_features(guard, Purpose::kBackward, input, gradients);
    if (call.lacks_features()) return;
    const Step step = step_in_scratch(guard, call, record_on(guard, call, tape, {}));
    use_stores(guard, call, step, ForStores::kRead);
    weigh_rows(guard.queue(), call, {step, nullptr, out});
  }

  void prefetch(const Input& input, Stream stream) override {
    CheckedGuard guard(tables_, "prefetch", stream);
    const CallFeatures& call = checked_features(guard, Purpose::kPrefetch, input, Outputs());
    guard.at_most("the number of ids", call.size(), "half of kMaxBatch", kMaxBatch / 2);
    guard.outside_capture("a prefetch, which outlasts its call");
    prefetcher_.commit(guard);
    if (call.size() > 0) use_stores(guard, call, ForStores::kReadAhead);
    const TieredTables tiered = tiered_tables(guard, call);
    if (call.size() == 0 || !tiered.present) return;

    const BatchLayout& batch_layout = call.batch_layout();
    for (size_t s = 0; s < batch_layout.slice_count(); ++s) {
      const Range fields = batch_layout.fields_of(s);
      tables_[batch_layout.table_of(s)].reserve_spares(
          guard, kForEmbeddings, std::min(call.most_ids(fields), 2 * call.likely_ids(fields)));
    }
    const Moves& moves = prefetcher_.prepare(guard, call.size(), tiered.strides);
    const Step step = note_in_scratch(guard, call, nullptr);
    const Queue& queue = guard.queue();
    fill(queue, moves.moves, call.size(), Move{});
    queue.run_teams(batch_layout.slice_count(), call.size(), PlanTableMoves{step, moves});
    tables_[0].leave_room_for_prefetch(guard);
    prefetcher_.start(guard, stream, first_ids(input));
  }

  void check(Stream stream) override {
    const CheckedGuard guard(tables_, "check", stream, Access::kReadAlone);
    guard.outside_capture("a call that waits");
    guard.queue().wait();
    throw_fault(guard, true);
  }

  void check_when_idle() override {
    check(typename Backend::InternalStream(tables_[0].backend()).stream());
  }

 protected:
  using Base::options_, Base::tables_;
  using typename Base::CheckedGuard;

  /// The result lasts until this thread's next call, or another thread's next write.
  CallFeatures& checked_features(CheckedGuard& guard, Purpose purpose, const Input& input,
                                 const Matrices& matrices) {
    throw_fault(guard, true);
    if (options_.check_offsets) guard.outside_capture("options.check_offsets, which waits");
    thread_local CallFeatures of_reader;
    CallFeatures& call = guard.access() == Access::kRead ? of_reader : of_writer_;
    inputs_.read(guard, purpose, input, matrices, call, [&](size_t table) {
      return purpose == Purpose::kPrefetch && tables_[table].backing() == nullptr &&
             tables_[table].storage(guard).most_moves() == 0;
    });
    return call;
  }

  Record record_on(CheckedGuard& guard, const CallFeatures& call, Tape tape,
                   TapeContents contents) const {
    const size_t needed = EmbeddingCore::tape_bytes(call.size(), call.columns(), contents);
    if (tape.bytes < needed) {
      const std::string columns = call.columns() > 0 ? ", " + std::to_string(call.columns()) : "";
      guard.fail("the tape has " + std::to_string(tape.bytes) + " bytes, but tape_bytes(" +
                 std::to_string(call.size()) + columns + ") is " + std::to_string(needed));
    }
    guard.array("tape.memory", static_cast<const uint64_t*>(tape.memory), needed / sizeof(uint64_t),
                Checks::Usage::kOutput, Checks::Need::kRequired);
    guard.buffers(tables_[0].backend());
    Arena arena(static_cast<std::byte*>(tape.memory));
    Record record(arena, call.size(), call.columns(), contents);
    record.fingerprint = call.fingerprint(this);
    return record;
  }

  Step step_on(const Record& record) const {
    return {{}, record, tables_.trainers_on_device(), tables_.fault()};
  }

  /// For a pass over a tape, outside a step.
  Step step_in_scratch(const CheckedGuard& guard, const CallFeatures& call, const Record& record) {
    Step step = step_on(record);
    upload_.begin(tables_[0].borrow_scratch(guard, Upload::bytes_for(call)));
    step.batch_layout = upload_.put(call, step.record);
    upload_.send(guard.queue());
    return step;
  }

  /// What a forward does once it has pooled. `record` is its own, or empty.
  void renew_ages(const CheckedGuard& guard, const CallFeatures& call, const Record& record,
                  Renewal renewal) {
    if (renewal == Renewal::kNone || call.size() == 0) return;
    const Step step = record.checksum != nullptr
                          ? step_in_scratch(guard, call, record)
                          : note_in_scratch(guard, call, tables_.trainers_on_device());
    run_renewal(guard, call, {step, renewal == Renewal::kFrozen});
  }

  /// The ids must be out of the stores.
  static void run_renewal(const CheckedGuard& guard, const CallFeatures& call,
                          const RenewAges& pass) {
    guard.queue().run_teams(call.batch_layout().slice_count(), call.size(), pass);
  }

  /// A read in two halves borrows scratch. With two tiers, it may also commit a prefetch.
  Access access_for_reading(const Input& input) const {
    if (input.renewal != Renewal::kNone) return Access::kWrite;
    if (this->has_stores_) return Access::kFetch;
    return this->may_have_tiers_ || input.scatters() ? Access::kReadAlone : Access::kRead;
  }

  static void check_may_use_stores(const CheckedGuard& guard) {
    guard.outside_capture("a call on tables with a store, which waits");
  }

  enum class ForStores { kReadAhead, kRead, kAdd };

  /// Brings the call's ids in from the tables' stores, before its forward. Returns whether
  /// there are stores, and it had no need of them.
  bool use_stores(const CheckedGuard& guard, const CallFeatures& call, ForStores purpose) {
    if (!this->has_stores_) return false;
    check_may_use_stores(guard);
    return use_stores(guard, call, note_in_scratch(guard, call, tables_.trainers_on_device()),
                      purpose);
  }

  /// The same for the ids on a step's record.
  bool use_stores(const CheckedGuard& guard, const CallFeatures& call, const Step& step,
                  ForStores purpose) {
    if (!this->has_stores_) return false;
    check_may_use_stores(guard);
    const SlicePresence* presence = check_presence(guard, call, step);
    guard.queue().wait();

    bool all_resident = true;
    for (size_t s = 0; s < call.batch_layout().slice_count(); ++s) {
      if (!needs_store(presence[s])) continue;
      const Slice slice = presence[s].slice;
      auto* backing = tables_[slice.table].backing();
      all_resident = false;
      const Batch ids{step.record.ids + slice.first, slice.size};
      if (purpose == ForStores::kReadAhead) {
        backing->read_ahead(guard, ids);
      } else {
        backing->bring_in(guard, ids, purpose == ForStores::kAdd, true);
      }
    }
    return all_resident;
  }

  /// Whether the call needs no store. What meanwhile() enqueues keeps the device busy while the
  /// host learns that.
  template <class Meanwhile>
  bool needs_no_store(const CheckedGuard& guard, const CallFeatures& call,
                      const Meanwhile& meanwhile) {
    check_may_use_stores(guard);
    const SlicePresence* presence =
        check_presence(guard, call, note_in_scratch(guard, call, tables_.trainers_on_device()));
    presence_known_.record(guard.stream());
    meanwhile();
    presence_known_.wait();
    return std::none_of(presence, presence + call.batch_layout().slice_count(),
                        [&](const SlicePresence& each) { return needs_store(each); });
  }

  /// It rises whenever keys leave a table that has a store.
  uint64_t departures() const {
    uint64_t total = 0;
    for (size_t t = 0; t < tables_.size(); ++t) {
      if (const auto* backing = tables_[t].backing()) total += backing->departures();
    }
    return total;
  }

  /// Writes the outputs, and the record if there is one.
  void pool(const CheckedGuard& guard, const Input& input, const CallFeatures& call,
            const Record& record, bool counts) {
    const Queue& queue = guard.queue();
    Forward forward{tables_.trainers_on_device(), tables_.fault(), record, counts};
    const TieredTables tiered = tiered_tables(guard, call);
    if (tiered.present || input.scatters()) {
      forward = find_rows(guard, input, call, forward, tiered);
    } else if (record.checksum != nullptr) {
      begin_record(queue, call, record);
    }
    for (const DimGroup& dim_group : call.batch_layout().dim_groups()) {
      const ElementType type = tables_.trainers()[dim_group.first_table].element_type;
      if (input.scatters()) {
        scatter_dim_group(queue, call, forward, input.scatter, dim_group, type, guard.capturing());
      } else {
        pool_dim_group(queue, call, forward, dim_group, type, call.is_wide(dim_group));
      }
    }
    check_on_device(guard);
  }

  /// Throws for what the passes so far have found, if that takes no wait or a wait was asked for.
  void check_on_device(const CheckedGuard& guard) {
    if (tables_[0].options().device == Device::kGpu && !options_.check_offsets) return;
    guard.queue().wait();
    throw_fault(guard, false);
  }

  void throw_fault(const Checks& checks, bool earlier) {
    detail::throw_fault(checks, tables_.fault(), earlier);
  }

  TieredTables tiered_tables(const CheckedGuard& guard, const CallFeatures& call) const {
    TieredTables tiered;
    if (guard.access() == Access::kRead || !this->may_have_tiers_) return tiered;
    for (size_t s = 0; s < call.batch_layout().slice_count(); ++s) {
      const Storage& storage = tables_[call.batch_layout().table_of(s)].storage(guard);
      if (storage.may_have_tiers()) tiered.add(storage.layout(), storage.has_tiers());
    }
    return tiered;
  }

  void before_rows_move(const CheckedGuard& guard) override { prefetcher_.commit(guard); }

  Upload upload_;  // For calls with the write lock.

 private:
  template <class LayOut>
  void take_scratch(const CheckedGuard& guard, const LayOut& lay_out) {
    Arena arena(tables_[0].borrow_scratch(guard, measure(lay_out)));
    lay_out(arena);
  }

  /// The result is by slice, and there once the queue has come this far.
  const SlicePresence* check_presence(const CheckedGuard& guard, const CallFeatures& call,
                                      const Step& step) {
    const size_t slices = call.batch_layout().slice_count();
    auto* presence = reinterpret_cast<SlicePresence*>(
        tables_[0].borrow(presence_, guard, slices * sizeof(SlicePresence)));
    guard.queue().run_teams(slices, call.size() / kWordsAtOnce, CheckPresence{step, presence});
    return presence;
  }

  bool needs_store(const SlicePresence& presence) const {
    return presence.lacks_ids && tables_[presence.slice.table].backing() != nullptr;
  }

  Record scratch_record(Arena& arena, const CallFeatures& call) const {
    Record record(arena, call.size(), call.columns(), {});
    record.fingerprint = call.fingerprint(this);
    return record;
  }

  /// Puts the call's ids on a record in the scratch and, given the trainers, their rows.
  Step note_in_scratch(const CheckedGuard& guard, const CallFeatures& call,
                       const TableTrainer* trainers) {
    Step step = step_on({});
    take_scratch(guard, [&](Arena& arena) {
      step.record = scratch_record(arena, call);
      upload_.begin(arena.take<std::byte>(Upload::bytes_for(call)));
    });
    step.batch_layout = upload_.put(call, step.record);
    upload_.send(guard.queue());
    begin_record(guard.queue(), call, step.record);
    note_ids(guard.queue(), call, {trainers, tables_.fault(), step.record});
    return step;
  }

  /// Runs the first half of a forward, copies any host rows into HBM, and returns the second.
  Forward find_rows(const CheckedGuard& guard, const Input& input, const CallFeatures& call,
                    Forward forward, const TieredTables& tiered) {
    const size_t n = call.size();
    const bool has_record = forward.record.checksum != nullptr;
    const size_t pitch = StageRow::pitch_for(tiered.rows);
    std::byte* staging = nullptr;
    OrderScratch order;
    take_scratch(guard, [&](Arena& arena) {
      if (!has_record) forward.record = scratch_record(arena, call);
      forward.addresses = arena.take<const std::byte*>(n);
      forward.tables = arena.take<uint32_t>(n);
      if (!tiered.present) return;
      staging = arena.take<std::byte>(n * pitch);
      order = OrderScratch::lay_out<Queue>(arena, n);
    });
    if (prefetcher_.awaits(first_ids(input), guard.stream())) prefetcher_.commit(guard);

    const Queue& queue = guard.queue();
    begin_record(queue, call, forward.record);
    if (tiered.present) fill<Queue, const std::byte*>(queue, forward.addresses, n, nullptr);
    note_ids(queue, call, forward);
    const StageRow stage{forward, staging, pitch};
    if (tiered.present) order.on(queue, stage).transfer(n, tiered.rows, stage, {true});
    forward.is_second = true;
    forward.counts = false;
    return forward;
  }

  static const Key* first_ids(const Input& input) {
    if (input.features == nullptr) return input.batch.ids;
    const auto first = std::find_if(input.features->begin(), input.features->end(),
                                    [](const Feature& feature) { return feature.size > 0; });
    return first != input.features->end() ? first->ids : nullptr;
  }

  CallFeatures of_writer_;
  Inputs<Backend> inputs_;
  Prefetcher<Backend> prefetcher_;
  Scratch presence_;
  typename Backend::PendingEvent presence_known_;
};

}  // namespace emberkv::detail

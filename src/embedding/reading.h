// The calls of Embeddings that only read the tables, and the checks that every call on features
// has.
#pragma once

#include <array>
#include <cstdio>
#include <deque>
#include <string>

#include "src/embedding/embeddings_base.h"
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
      : Base(std::move(cores), tables, options), prefetcher_(tables_[0].memory(), kForEmbeddings) {}

  ~ReadingEmbeddings() override {
    tables_[0].when_idle([&](Stream stream) {
      prefetcher_.release(stream);
      for (StoredLayout& stored : layouts_) stored.memory.release(stream);
    });
  }

  Layout layout(const std::vector<Column>& columns, bool scatters) override {
    const typename Backend::InternalStream internal(tables_[0].backend());
    const CheckedGuard guard(tables_, "layout", internal.stream(), Access::kReadAlone);
    const auto same = [](const Column& a, const Column& b) {
      return a.feature == b.feature && a.table == b.table && a.pooling == b.pooling;
    };
    const auto known = std::find_if(layouts_.begin(), layouts_.end(), [&](const FlatLayout& each) {
      return std::equal(columns.begin(), columns.end(), each.columns.begin(), each.columns.end(),
                        same);
    });
    const FlatLayout& stored =
        known != layouts_.end() ? *known : store_layout(guard, columns, scatters);
    return {this, &stored, stored.width};
  }

  void lookup(const Input& input, const Matrices& outputs, Stream stream) override {
    CheckedGuard guard(tables_, "lookup", stream, access_for_reading(input));
    const CallFeatures& call = checked_features(guard, Purpose::kLookup, input, outputs);
    if (!call.lacks_features()) pool(guard, input, call, {}, true);
  }

  void read(const Input& input, const Matrices& outputs, Tape tape, Stream stream) override {
    CheckedGuard guard(tables_, "forward", stream, access_for_reading(input));
    const CallFeatures& call = checked_features(guard, Purpose::kLookup, input, outputs);
    if (!call.lacks_features())
      pool(guard, input, call, record_on(guard, call, tape, call.contents()), false);
  }

  void weight_gradients(const Input& input, const Matrices& gradients, Tape tape, float* out,
                        Stream stream) override {
    CheckedGuard guard(tables_, "backward", stream);
    const CallFeatures& call = checked_features(guard, Purpose::kBackward, input, gradients);
    if (call.lacks_features()) return;
    Step step = step_on(record_on(guard, call, tape, {}));
    upload_.begin(tables_[0].borrow_scratch(guard, Upload::bytes_for(call)));
    step.batch_layout = upload_.put(call, step.record);
    upload_.send(guard.queue());
    weigh_rows(guard.queue(), call, {step, nullptr, out});
  }

  void prefetch(const Input& input, Stream stream) override {
    CheckedGuard guard(tables_, "prefetch", stream);
    const CallFeatures& call = checked_features(guard, Purpose::kPrefetch, input, Outputs());
    guard.at_most("the number of ids", call.size(), "half of kMaxBatch", kMaxBatch / 2);
    guard.outside_capture("a prefetch, which outlasts its call");
    prefetcher_.commit(guard);
    const TieredTables tiered = tiered_tables(guard, call);
    if (call.size() == 0 || !tiered.present) return;

    const BatchLayout& batch_layout = call.batch_layout();
    for (size_t s = 0; s < batch_layout.slice_count(); ++s) {
      const Range fields = batch_layout.fields_of(s);
      tables_[batch_layout.table_of(s)].reserve_spares(
          guard, kForEmbeddings, std::min(call.most_ids(fields), 2 * call.likely_ids(fields)));
    }
    const Moves& moves = prefetcher_.prepare(guard, call.size(), tiered.strides);
    Step step = step_on({});
    take_scratch(guard, [&](Arena& arena) {
      step.record = scratch_record(arena, call);
      upload_.begin(arena.take<std::byte>(Upload::bytes_for(call)));
    });
    step.batch_layout = upload_.put(call, step.record);

    const Queue& queue = guard.queue();
    upload_.send(queue);
    begin_record(queue, call, step.record);
    note_ids(queue, call, {nullptr, tables_.fault(), step.record});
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
    const size_t count = input.features != nullptr ? input.features->size() : 1;
    if (purpose != Purpose::kPrefetch && matrices.size() != count) {
      guard.fail("there are " + std::to_string(count) + " features, but " +
                 std::to_string(matrices.size()) + " matrices");
    }
    thread_local CallFeatures of_reader;
    CallFeatures& call = guard.access() == Access::kRead ? of_reader : of_writer_;
    if (input.features != nullptr) {
      list_features(guard, purpose, *input.features, matrices, call);
      return call;
    }
    if (input.layout.owner != this) guard.fail("the layout was not made by these Embeddings");
    const FlatLayout& layout = FlatLayout::of(input.layout);
    if (scatters(input)) {
      const AnyMatrix rows = matrices.size() > 0 ? matrix_of(matrices, 0, kWide) : AnyMatrix{};
      call.set_flat(layout, input.batch, rows, input.scatter.uses != nullptr);
      return call;
    }
    call.set_flat(layout, input.batch,
                  check_flat_batch(guard, purpose, layout, input.batch, matrices));
    guard.buffers(tables_[0].backend());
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

  /// Writes the outputs, and the record if there is one.
  void pool(const CheckedGuard& guard, const Input& input, const CallFeatures& call,
            const Record& record, bool counts) {
    const Queue& queue = guard.queue();
    Forward forward{tables_.trainers_on_device(), tables_.fault(), record, counts};
    const TieredTables tiered = tiered_tables(guard, call);
    if (tiered.present || scatters(input)) {
      forward = find_rows(guard, input, call, forward, tiered);
    } else if (record.checksum != nullptr) {
      begin_record(queue, call, record);
    }
    for (const DimGroup& dim_group : call.batch_layout().dim_groups()) {
      const ElementType type = tables_.trainers()[dim_group.first_table].element_type;
      if (scatters(input)) {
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
    const Fault fault = __atomic_exchange_n(tables_.fault(), kNoFault, __ATOMIC_RELAXED);
    if (fault == kNoFault) return;
    const std::string when = earlier ? "in an earlier call, " : "";
    if (fault == kWrongTape) {
      checks.fail(when + "the tape is not that of a forward on these features");
    }
    if (fault == kAbandoned) {
      checks.fail(
          "a replay of a CUDA graph gave NaN and changed no row, because some rank's batch had bad "
          "offsets, or far more ids for one owner than for the others. Run such batches eagerly");
    }
    checks.fail(
        when + "the offsets of features[" + std::to_string(fault - 1) +
        "] must rise from 0 to at most the number of ids, and an included end must equal it");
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
  struct StoredLayout : FlatLayout {
    Buffer memory;
  };

  /// A read in two halves borrows scratch. With two tiers, it may also commit a prefetch.
  Access access_for_reading(const Input& input) const {
    return this->may_have_tiers_ || scatters(input) ? Access::kReadAlone : Access::kRead;
  }

  static bool scatters(const Input& input) { return input.scatter.output_rows != nullptr; }

  const FlatLayout& store_layout(const CheckedGuard& guard, const std::vector<Column>& columns,
                                 bool scatters) {
    FlatLayout layout =
        checked_layout(guard, columns, this->descriptions_, tables_.trainers(), scatters);
    const BatchLayout& batch_layout = layout.batch_layout;
    Field* fields = nullptr;
    uint32_t* slices = nullptr;
    const auto lay_out = [&](Arena& arena) {
      layout.fields = fields = arena.take<Field>(batch_layout.fields().size());
      layout.slices = slices = arena.take<uint32_t>(batch_layout.slices().size());
    };
    Buffer memory = allocate_laid_out(tables_[0].memory(), lay_out, guard.stream(), "a layout");
    guard.queue().copy_and_wait(fields, batch_layout.fields().data(),
                                columns.size() * sizeof(Field));
    guard.queue().copy_and_wait(slices, batch_layout.slices().data(),
                                batch_layout.slices().size() * sizeof(uint32_t));
    layouts_.push_back({std::move(layout), std::move(memory)});
    return layouts_.back();
  }

  void list_features(const CheckedGuard& guard, Purpose purpose,
                     const std::vector<Feature>& features, const Matrices& matrices,
                     CallFeatures& call) const {
    size_t ids = 0;
    size_t output_rows = 0;
    call.begin_list();
    for (size_t f = 0; f < features.size(); ++f) {
      std::array<char, 64> name{};
      std::snprintf(name.data(), name.size(), "%s, features[%zu]", guard.call(), f);
      Checks checks = guard.renamed(name.data());
      const TableTrainer& trainer = this->trainer(checks, features[f].table);
      auto& table = tables_[features[f].table];
      const FeatureView view =
          checked_view(checks, purpose, features[f], matrices, f, trainer, table.options().policy);
      checks.buffers(tables_[0].backend());
      check_totals(guard, ids += view.size, output_rows += view.output_rows);
      if (purpose == Purpose::kPrefetch && table.storage(guard).most_moves() == 0) continue;
      call.add(view, trainer.dim_group, trainer.dim);
    }
    call.end_list();
  }

  template <class LayOut>
  void take_scratch(const CheckedGuard& guard, const LayOut& lay_out) {
    Arena arena(tables_[0].borrow_scratch(guard, measure(lay_out)));
    lay_out(arena);
  }

  Record scratch_record(Arena& arena, const CallFeatures& call) const {
    Record record(arena, call.size(), call.columns(), {});
    record.fingerprint = call.fingerprint(this);
    return record;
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
  std::deque<StoredLayout> layouts_;
  Prefetcher<Backend> prefetcher_;
};

}  // namespace emberkv::detail

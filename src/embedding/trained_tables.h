// Owns the tables of an Embeddings and their TableTrainers, and locks them for a call.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "src/embedding/input/batch_layout.h"
#include "src/embedding/input/record.h"
#include "src/embedding/trainer/table_trainer.h"
#include "src/table/internal_table.h"

namespace emberkv::detail {

using TableCores = std::vector<std::shared_ptr<TableCore>>;

/// The tables have one Executor, whose lock also guards what is here.
template <class Backend>
class TrainedTables {
 public:
  using Table = InternalTable<Backend>;
  using TableGuard = typename Table::TableGuard;

  /// Spans a public call.
  class CheckedGuard : public Table::CallChecks, public TableGuard {
   public:
    CheckedGuard(const TrainedTables& tables, const char* name, Stream stream,
                 Access access = Access::kWrite)
        : Table::CallChecks(tables[0], name),
          TableGuard(tables[0], stream, access),
          access_(access) {}

    Access access() const { return access_; }

    void outside_capture(const char* obstacle) const {
      Table::CallChecks::outside_capture(*this, obstacle);
    }

   private:
    Access access_;
  };

  TrainedTables(TableCores cores, const std::vector<EmbeddingTable>& tables, uint64_t seed)
      : cores_(std::move(cores)), sketches_(cores_.size()) {
    const typename Backend::InternalStream internal((*this)[0].backend());
    const CheckedGuard guard(*this, "Embeddings", internal.stream());
    for (size_t t = 0; t < size(); ++t) {
      trainers_.push_back(trainer_for(tables, t, seed));
      if (tables[t].admit_after > 1) trainers_[t].sketch = make_sketch(guard, tables[t], t);
    }
    Buffer((*this)[0].memory(), size() * sizeof(TableTrainer), internal.stream(), "optimizers")
        .swap(on_device_);
    Buffer((*this)[0].memory().of_kind(Backend::kSharedMemory), sizeof(Fault), internal.stream(),
           "reports of bad offsets")
        .swap(fault_);
    fill(guard.queue(), fault(), 1, kNoFault);
    guard.queue().copy_and_wait(trainers_on_device(), trainers_.data(),
                                size() * sizeof(TableTrainer));
  }

  ~TrainedTables() {
    (*this)[0].when_idle([&](Stream stream) {
      for (Buffer& sketch : sketches_) sketch.release(stream);
      on_device_.release(stream);
      fault_.release(stream);
    });
  }

  size_t size() const { return cores_.size(); }
  Table& operator[](size_t t) const { return Table::of(*cores_[t]); }
  const std::shared_ptr<TableCore>& core(size_t t) const { return cores_[t]; }

  /// As they were made: the host's copies do not follow training.
  const std::vector<TableTrainer>& trainers() const { return trainers_; }
  TableTrainer* trainers_on_device() const {
    return reinterpret_cast<TableTrainer*>(on_device_.data());
  }

  /// Both the host and the device can reach it.
  Fault* fault() const { return reinterpret_cast<Fault*>(fault_.data()); }

 private:
  TableTrainer trainer_for(const std::vector<EmbeddingTable>& tables, size_t t,
                           uint64_t seed) const {
    TableTrainer trainer =
        TableTrainer::for_reading(tables[t], cores_[t]->root(), EmbeddingCore::seed_of(seed, t));
    trainer.dim_group = dim_group_of(tables, t);
    trainer.rule = UpdateRule::of(tables[t].optimizer);
    return trainer;
  }

  Sketch make_sketch(const CheckedGuard& guard, const EmbeddingTable& table, size_t t) {
    Sketch sketch{nullptr, table.admission_counters, 0, static_cast<uint32_t>(table.admit_after)};
    if (sketch.counters == 0) {
      sketch.counters = std::max(8 * cores_[t]->options().max_capacity, size_t{1} << 20);
    }
    const size_t blocks = divide_up(sketch.counters, kBlockCounters);
    const auto lay_out = [&](Arena& arena) {
      sketch.words = arena.take<uint32_t>(blocks * kBlockCounters / 2);
      if (table.options.track_changes) sketch.baseline = arena.take<uint64_t>(blocks);
    };
    allocate_laid_out((*this)[t].memory(), lay_out, guard.stream(), "admission counts")
        .swap(sketches_[t]);
    fill(guard.queue(), sketch.words, sketches_[t].size() / sizeof(uint32_t), 0U);
    return sketch;
  }

  TableCores cores_;
  std::vector<TableTrainer> trainers_;
  std::vector<Buffer> sketches_;
  Buffer on_device_;
  Buffer fault_;
};

}  // namespace emberkv::detail

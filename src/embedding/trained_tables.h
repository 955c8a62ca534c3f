// Owns the tables of an Embeddings and their Learners, and gives a call its turn on all of them.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "src/embedding/make_embeddings.h"
#include "src/embedding/step.h"
#include "src/snapshot/snapshot.h"
#include "src/table/table_base.h"

namespace emberkv::detail {

/// The first table's lock also guards what is here, and its backend and scratch serve every call.
template <class Backend>
class TrainedTables {
 public:
  using Table = TableBase<Backend>;
  using Turn = typename Table::Turn;

  /// Spans a public call. Turns are taken in the tables' order, so calls cannot deadlock.
  class Turns : public Table::Entry {
   public:
    Turns(TrainedTables& tables, const char* name, Stream stream)
        : Table::Entry(tables[0], name),
          first_(tables[0], stream, Access::kWrite),
          others_{tables.turns_} {
      for (size_t t = 1; t < tables.size(); ++t)
        others_.turns[t].emplace(tables[t], stream, Access::kWrite);
    }

    void leave() noexcept {
      first_.leave();
      for (std::optional<Turn>& turn : others_.turns) {
        if (turn) turn->leave();
      }
    }

    const Turn& first() const { return first_; }
    const typename Backend::Queue& queue() const { return first_.queue(); }

   private:
    struct Others {
      ~Others() {
        for (std::optional<Turn>& turn : turns) turn.reset();
      }

      std::vector<std::optional<Turn>>& turns;
    };

    Turn first_;
    Others others_;
  };

  TrainedTables(TableCores cores, const std::vector<EmbeddingTable>& tables, uint64_t seed)
      : cores_(std::move(cores)), turns_(cores_.size()), sketches_(cores_.size()) {
    const typename Backend::Aside aside((*this)[0].backend());
    const Turns turns(*this, "Embeddings", aside.stream());
    for (size_t t = 0; t < size(); ++t) {
      learners_.push_back(learner_for(tables, t, seed));
      if (tables[t].admit_after > 1) learners_[t].sketch = make_sketch(turns, tables[t], t);
    }
    Buffer((*this)[0].memory(), size() * sizeof(Learner), aside.stream(), "optimizers")
        .swap(on_device_);
    Buffer((*this)[0].memory().of_kind(Backend::kSharedMemory), sizeof(Fault), aside.stream(),
           "reports of bad offsets")
        .swap(fault_);
    fill(turns.queue(), fault(), 1, kNoFault);
    turns.queue().copy_and_wait(learners_on_device(), learners_.data(), size() * sizeof(Learner));
  }

  ~TrainedTables() {
    for (size_t t = 0; t < size(); ++t) {
      (*this)[t].when_idle([&](Stream stream) { sketches_[t].release(stream); });
    }
    (*this)[0].when_idle([&](Stream stream) {
      on_device_.release(stream);
      fault_.release(stream);
    });
  }

  size_t size() const { return cores_.size(); }
  Table& operator[](size_t t) const { return static_cast<Table&>(*cores_[t]); }
  const std::shared_ptr<TableCore>& core(size_t t) const { return cores_[t]; }

  /// As they were made: the host's copies do not follow training.
  const std::vector<Learner>& learners() const { return learners_; }
  Learner* learners_on_device() const { return reinterpret_cast<Learner*>(on_device_.data()); }

  /// Both the host and the device can reach it.
  Fault* fault() const { return reinterpret_cast<Fault*>(fault_.data()); }

 private:
  Learner learner_for(const std::vector<EmbeddingTable>& tables, size_t t, uint64_t seed) const {
    const EmbeddingTable& table = tables[t];
    const auto first_alike = std::find_if(tables.begin(), tables.end(), [&](const auto& other) {
      return other.options.dim == table.options.dim && other.element_type == table.element_type;
    });
    Learner learner{};
    learner.state = cores_[t]->state();
    learner.dim = static_cast<uint32_t>(table.options.dim);
    learner.element_type = table.element_type;
    learner.shape = static_cast<uint32_t>(first_alike - tables.begin());
    learner.seed = Learner::seed_of(seed, t);
    learner.initial =
        std::visit([](const auto& chosen) { return InitialValues(chosen); }, table.initializer);
    learner.rule = Rule::of(table.optimizer);
    return learner;
  }

  Sketch make_sketch(const Turns& turns, const EmbeddingTable& table, size_t t) {
    Sketch sketch{nullptr, table.admission_counters, 0, static_cast<uint32_t>(table.admit_after)};
    if (sketch.counters == 0) {
      sketch.counters = std::max(8 * cores_[t]->options().max_capacity, size_t{1} << 20);
    }
    const size_t blocks = divide_up(sketch.counters, kBlockCounters);
    const auto lay_out = [&](Arena& arena) {
      sketch.words = arena.take<uint32_t>(blocks * kBlockCounters / 2);
      if (table.options.track_changes) sketch.baseline = arena.take<uint64_t>(blocks);
    };
    allocate_laid_out((*this)[t].memory(), lay_out, turns.first().stream(), "admission counts")
        .swap(sketches_[t]);
    fill(turns.queue(), sketch.words, sketches_[t].size() / sizeof(uint32_t), 0U);
    return sketch;
  }

  TableCores cores_;
  std::vector<std::optional<Turn>> turns_;
  std::vector<Learner> learners_;
  std::vector<Buffer> sketches_;
  Buffer on_device_;
  Buffer fault_;
};

}  // namespace emberkv::detail

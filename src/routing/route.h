// A Route, written once for both backends. It borrows the passes of the training step, with the
// rows that have come from their owners in the place of a table's.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "src/embedding/gather.h"
#include "src/embedding/read_features.h"
#include "src/routing/collect.h"

namespace emberkv::detail {

struct RouteMemory {
  RouteMemory(Arena& arena, const Lineup& lineup, uint32_t ranks, size_t temporary_bytes)
      : plan(arena, lineup, ranks), temporary(Temporary::take(arena, temporary_bytes)) {
    const size_t n = lineup.size();
    const size_t widest_dim = lineup.stretches().back().shape;
    plan.record = Record(arena, n);
    plan.fault = arena.take<Fault>(1);
    plan.tables = arena.take<uint32_t>(n);
    plan.scores = arena.take<Score>(n);
    plan.addresses = arena.take<const std::byte*>(n);
    plan.terms = arena.take<Term>(n);
    search = LeaderSearch(plan.record.runs, arena);
    blocks = arena.take<std::byte>(SumTree::bytes(n, widest_dim * sizeof(float)));
  }

  Plan plan;
  Temporary temporary;
  LeaderSearch search;
  std::byte* blocks;
};

struct FindSentRow : Plan {
  EMBERKV_SHARED void operator()(size_t position) const {
    addresses[position] = reinterpret_cast<const std::byte*>(rows + row_starts[leaders[position]]);
  }

  const uint32_t* leaders;
  const float* rows;
};

/// Where::run(stream, work) calls work(queue).
template <class Where>
class RouteOn final : public Route {
 public:
  RouteOn(const Router& router, std::vector<Feature> features, Where where)
      : router_(router), features_(std::move(features)), where_(where) {
    line_up([](size_t /*feature*/, Span& /*span*/) {});
    fingerprint_ = lineup_.fingerprint(reinterpret_cast<uintptr_t>(this));
    where_.run(nullptr, [&](const auto& queue) {
      const size_t n = std::max<size_t>(lineup_.size(), router.ranks() + 1);
      temporary_bytes_ = std::max(queue.sort_ranks_bytes(n), queue.select_bytes(n));
    });
  }

  size_t bytes() const override {
    return measure([&](Arena& arena) { return lay_out(arena); });
  }

  void plan(std::byte* block, const Outbox& outbox, Stream stream) override {
    block_ = block;
    run(stream, [&](const auto& queue, const RouteMemory& memory) {
      const Plan& plan = memory.plan;
      read_features(queue, lineup_, plan, memory.search);
      for (const Slice& slice : lineup_.slices()) {
        if (!router_.tables()[slice.table].keeps_repeats) continue;
        queue.for_each(slice.size, routing::KeepRepeats{plan.tables, slice.first});
      }
      if (plan.size > 0) {
        group_by_leader(queue, {plan.record.ids, plan.tables, fingerprint_}, memory.search,
                        memory.temporary);
      }
      place_runs(queue, plan, outbox, router_.tables().size(), memory.temporary);
    });
  }

  void spread(const float* rows, const Outputs& outputs, bool pools, Stream stream) override {
    line_up([&](size_t feature, Span& span) {
      aim(span, outputs.at(feature));
      if (!pools) {
        span.pooling = Pooling::kNone;
        span.lines = span.size;
      }
      if (span.values == nullptr) span.lines = 0;
    });
    run(stream, [&](const auto& queue, const RouteMemory& memory) {
      upload_lineup(queue, lineup_, memory.plan, nullptr);
      queue.for_each(memory.plan.size, FindSentRow{memory.plan, memory.search.leaders, rows});
      for (Stretch stretch : lineup_.stretches()) {
        Learner like{};
        like.dim = stretch.shape;
        like.element_type = ElementType::kFloat32;
        stretch.aligned = is_wide(stretch);
        gather(queue, memory.plan, stretch, like);
      }
    });
  }

  void collect(const Gradients& gradients, float scale, float* sums, Stream stream) override {
    line_up([&](size_t feature, Span& span) { aim(span, gradients.at(feature)); });
    if (lineup_.size() == 0) return;
    run(stream, [&](const auto& queue, const RouteMemory& memory) {
      upload_lineup(queue, lineup_, memory.plan, nullptr);
      queue.for_each(memory.plan.size, routing::AimTerm{memory.plan, scale});
      for (const Stretch& stretch : lineup_.stretches()) {
        const routing::PlanSum plan{memory.plan, stretch.shape, sums};
        if (is_wide(stretch)) {
          sum_gradients<kWide>(queue, plan, memory.blocks, lineup_.longest_slice());
        } else {
          sum_gradients<1>(queue, plan, memory.blocks, lineup_.longest_slice());
        }
      }
    });
  }

 private:
  /// Whatever `adjust` does to the lines, the positions stay the same.
  template <class Adjust>
  void line_up(const Adjust& adjust) {
    lineup_.clear();
    for (size_t f = 0; f < features_.size(); ++f) {
      const Feature& feature = features_[f];
      Span span{};
      span.table = static_cast<uint32_t>(feature.table);
      span.shape = router_.tables().at(feature.table).dim;
      span.size = static_cast<uint32_t>(feature.size);
      span.lines = static_cast<uint32_t>(feature.output_rows());
      span.pooling = feature.pooling;
      span.offsets_include_end = feature.offsets_include_end;
      span.ids = feature.ids;
      span.offsets = feature.offsets;
      span.weights = feature.weights;
      span.scores = feature.scores;
      adjust(f, span);
      lineup_.add(span);
    }
    lineup_.close();
  }

  template <class Float>
  static void aim(Span& span, Matrix<Float> matrix) {
    span.values = const_cast<float*>(matrix.values);  // Gradients are only read.
    span.stride = matrix.stride != 0 ? matrix.stride : span.shape;
  }

  /// Rows travel without padding, so a single odd dim can misalign all the others.
  bool is_wide(const Stretch& stretch) const {
    const auto& all = lineup_.stretches();
    return stretch.aligned && std::all_of(all.begin(), all.end(), [](const Stretch& each) {
             return each.shape % kWide == 0;
           });
  }

  RouteMemory lay_out(Arena& arena) const {
    RouteMemory memory(arena, lineup_, router_.ranks(), temporary_bytes_);
    memory.plan.fingerprint = fingerprint_;
    return memory;
  }

  template <class Work>
  void run(Stream stream, const Work& work) const {
    Arena arena(block_);
    const RouteMemory memory = lay_out(arena);
    where_.run(stream, [&](const auto& queue) { work(queue, memory); });
  }

  const Router& router_;
  const std::vector<Feature> features_;
  const Where where_;
  Lineup lineup_;
  uint32_t fingerprint_ = 0;
  size_t temporary_bytes_ = 0;
  std::byte* block_ = nullptr;
};

}  // namespace emberkv::detail

// Runs the optimizer on the row of each run, as a sink of its summed gradient.
#pragma once

#include "src/embedding/passes/gradients.h"

namespace emberkv::detail {

/// Without kSlots it serves only SGD and row-wise Adagrad, which leaves a GPU more registers.
template <class Format, bool kSlots>
struct UpdateRow {
  using Floats = typename Format::Floats;
  using Element = typename Format::Element;
  static constexpr int kWidth = Format::kWidth;
  static constexpr int kInFlight = kSlots ? 2 : 4;
  static constexpr int kMoreRegisters = kWidth == 1 ? 8 : kSlots ? 32 : 24;
  static constexpr bool kChangesTables = true;

  /// The low bits of its `noise` say what the table's rule needs, which saves looking that up.
  struct Job {
    static constexpr uint32_t kHasFirst = 1;
    static constexpr uint32_t kHasSecond = 2;
    static constexpr uint32_t kRowwise = 4;
    static constexpr uint32_t kDecays = 8;

    EMBERKV_SHARED bool has(uint32_t bit) const { return (noise & bit) != 0; }

    std::byte* to;
    std::byte* state;
    uint32_t table;
    uint32_t noise;
  };

  struct Held {
    typename Format::Elements elements;
    Vector<float, kSlots ? kWidth : 1> first;  // Or in its first lane, the row's accumulator.
    Vector<float, kSlots ? kWidth : 1> second;
  };

  struct Opened {
    const Rows* rows;
    uint32_t table;
    uint32_t needs;
    uint32_t trusted_keys;
  };

  template <class Section>
  EMBERKV_SHARED Opened open(const Section& section) const {
    const uint32_t table = step.batch_layout.fields[section.fields.begin].table;
    const TableTrainer& trainer = step.trainers[table];
    const Method method = trainer.rule.method;
    const uint32_t needs = (slots_of(method) > 0 ? Job::kHasFirst : 0) |
                           (slots_of(method) > 1 ? Job::kHasSecond : 0) |
                           (method == Method::kRowwiseAdagrad ? Job::kRowwise : 0) |
                           (trainer.rule.decay != 0 ? Job::kDecays : 0);
    return {&trainer.root->rows, table, needs, step.trusted_keys[section.slice]};
  }

  EMBERKV_SHARED Job job(const Opened& opened, uint32_t entry) const {
    const uint32_t key = step.record.runs.keys[entry];
    const RowNumber row = key < opened.trusted_keys ? key : step.rows[entry];
    if (row == kNoRow) return {};
    uint32_t noise = opened.needs;
    if constexpr (!std::is_same_v<Element, float>) {
      const TableTrainer& trainer = step.trainers[opened.table];
      noise |=
          static_cast<uint32_t>(draw_bits(~trainer.row_seed_of(*step.id_of(entry)), trainer.steps))
          << 4;
    }
    const Rows& rows = *in_global(opened.rows);
    std::byte* address = rows.address(row);
    return {address, rows.state_of(row, address), opened.table, noise};
  }

  EMBERKV_SHARED void fetch_ahead(const Job& job) const {
    prefetch_on_gpu(job.to);
    if (job.has(Job::kRowwise | Job::kHasFirst)) prefetch_on_gpu(job.state);
  }

  EMBERKV_SHARED Held load(const Job& job, uint32_t piece) const {
    const std::byte* row = in_global(job.to);
    Held held{load_piece<typename Format::Elements>(row, piece), {}, {}};
    const std::byte* state = in_global(job.state);
    if (job.has(Job::kRowwise) && piece == 0) held.first.lanes[0] = load_piece<float>(state, 0);
    if constexpr (kSlots) {
      if (job.has(Job::kHasFirst)) held.first = load_piece<Floats>(state, piece);
      if (job.has(Job::kHasSecond)) held.second = load_piece<Floats>(state, pieces + piece);
    }
    return held;
  }

  /// Adds up to what row-wise Adagrad's accumulator becomes. Under any optimizer it tells whether
  /// the gradient is finite.
  EMBERKV_SHARED float measure(const Job& job, uint32_t /*piece*/, const Held& held,
                               const Floats& sums) const {
    const float before = kSlots && job.has(Job::kHasFirst) ? 0 : held.first.lanes[0];
    return before + sum_of_squares(decayed(job, held, sums)) * over_dim;
  }

  EMBERKV_SHARED void store(const Job& job, uint32_t piece, Held held, const Floats& sums,
                            float total) const {
    const TableTrainer& trainer = step.trainers[job.table];
    if (!(total < INFINITY)) {
      if (piece == 0) atomic_add(in_global(&trainer.root->counters.skipped_updates), 1);
      return;
    }
    const Floats gradient = decayed(job, held, sums);
    Floats values = Format::widened(held.elements);
    std::byte* row = in_global(job.to);
    std::byte* state = in_global(job.state);
    if (!kSlots || !job.has(Job::kHasFirst)) {
      const UpdateRule& rule = trainer.rule;
      add_to(values, gradient,
             -(job.has(Job::kRowwise) ? quick_quotient(rule.step_size, rule.root_of(total))
                                      : rule.step_size));
      if (job.has(Job::kRowwise) && piece == 0) store_piece(state, 0, total);
    } else if constexpr (kSlots) {
      trainer.rule.update(gradient.lanes, values.lanes, held.first.lanes, held.second.lanes);
      store_piece(state, piece, held.first);
      if (job.has(Job::kHasSecond)) store_piece(state, pieces + piece, held.second);
    }
    for (int c = 0; c < kWidth; ++c) {
      held.elements.lanes[c] =
          rounded_at_random<Element>(values.lanes[c], draw_bits(job.noise, piece * kWidth + c));
    }
    store_piece(row, piece, held.elements);
  }

  EMBERKV_SHARED Floats decayed(const Job& job, const Held& held, Floats gradient) const {
    if (job.has(Job::kDecays))
      add_to(gradient, Format::widened(held.elements), step.trainers[job.table].rule.decay);
    return gradient;
  }

  Step step;
  uint32_t pieces;
  float over_dim;
  bool fetches_ahead;
};

/// The dim group's rows have elements of this type, and some of its optimizers may have `slots`.
template <class Queue>
void update_rows(const Queue& queue, const CallFeatures& call, const Step& step,
                 const DimGroup& dim_group, ElementType type, bool slots, bool may_have_tiers,
                 SumScratch scratch) {
  with_format(type, call.is_wide(dim_group), [&](auto format) {
    using Format = decltype(format);
    // The loads of longer rows keep a GPU's memory busy by themselves.
    constexpr size_t kCacheLine = 128;
    const bool is_short = dim_group.dim * sizeof(typename Format::Element) <= kCacheLine;
    const auto update = [&](auto sink) {
      sink = {step, dim_group.dim / Format::kWidth, 1 / static_cast<float>(dim_group.dim),
              is_short && !may_have_tiers};
      sum_gradients<Format::kWidth>(queue, call, step, dim_group, sink, scratch);
    };
    if (slots) return update(UpdateRow<Format, true>{});
    update(UpdateRow<Format, false>{});
  });
}

}  // namespace emberkv::detail

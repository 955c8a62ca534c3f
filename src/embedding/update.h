// Runs the optimizer on the row of each run, as a sink of its summed gradient.
#pragma once

#include "src/embedding/gradients.h"

namespace emberkv::detail {

/// Without kSlots it serves only SGD and row-wise Adagrad, which leaves a GPU more registers.
template <class Format, bool kSlots>
struct UpdateRow {
  using Floats = typename Format::Floats;
  using Element = typename Format::Element;
  static constexpr int kWidth = Format::kWidth;
  static constexpr int kInFlight = kSlots ? 2 : 4;
  static constexpr int kBlocks = 8;

  struct alignas(16) Job {
    std::byte* to;
    uint32_t noise;
    uint32_t table : 28;
    uint32_t method : 4;
  };

  struct Held {
    typename Format::Elements elements;
    Vector<float, kSlots ? kWidth : 1> first;  // Or in its first lane, the row's accumulator.
    Vector<float, kSlots ? kWidth : 1> second;
  };

  EMBERKV_SHARED Job job(uint32_t entry, const Term& term) const {
    const RowNumber row = step.rows[entry];
    if (row == kNoRow) return {};
    const uint32_t table = step.lineup.fields[term.owner].table;
    const Learner& learner = step.learners[table];
    uint64_t noise = 0;
    if constexpr (!std::is_same_v<Element, float>) {
      noise = draw_bits(~learner.stream_of(*step.id_of(entry)), learner.steps);
    }
    return {learner.state->rows.address(row), static_cast<uint32_t>(noise), table,
            static_cast<uint32_t>(learner.rule.method)};
  }

  EMBERKV_SHARED Held load(const Job& job, uint32_t piece) const {
    Held held{load_piece<typename Format::Elements>(job.to, piece), {}, {}};
    const std::byte* state = job.to + state_offset;
    if (is_rowwise(job) && piece == 0) held.first.lanes[0] = load_piece<float>(state, 0);
    if constexpr (kSlots) {
      if (slots(job) > 0) held.first = load_piece<Floats>(state, piece);
      if (slots(job) > 1) held.second = load_piece<Floats>(state, pieces + piece);
    }
    return held;
  }

  /// Adds up to what row-wise Adagrad's accumulator becomes. Under any optimizer it tells whether
  /// the gradient is finite.
  EMBERKV_SHARED float measure(const Job& job, uint32_t /*piece*/, const Held& held,
                               const Floats& sums) const {
    const float before = is_rowwise(job) ? held.first.lanes[0] : 0;
    return before + sum_of_squares(decayed(job, held, sums)) * over_dim;
  }

  EMBERKV_SHARED void store(const Job& job, uint32_t piece, Held held, const Floats& sums,
                            float total) const {
    const Learner& learner = step.learners[job.table];
    if (!(total < INFINITY)) {
      if (piece == 0) atomic_add(&learner.state->counters.skipped_updates, 1);
      return;
    }
    const Floats gradient = decayed(job, held, sums);
    Floats values = Format::widened(held.elements);
    std::byte* state = job.to + state_offset;
    if (slots(job) == 0) {
      const Rule& rule = learner.rule;
      add_to(values, gradient,
             -(is_rowwise(job) ? rule.step_size / rule.root_of(total) : rule.step_size));
      if (is_rowwise(job) && piece == 0) store_piece(state, 0, total);
    } else if constexpr (kSlots) {
      learner.rule.update(gradient.lanes, values.lanes, held.first.lanes, held.second.lanes);
      store_piece(state, piece, held.first);
      if (slots(job) > 1) store_piece(state, pieces + piece, held.second);
    }
    for (int c = 0; c < kWidth; ++c) {
      held.elements.lanes[c] =
          rounded_at_random<Element>(values.lanes[c], draw_bits(job.noise, piece * kWidth + c));
    }
    store_piece(job.to, piece, held.elements);
  }

  EMBERKV_SHARED static bool is_rowwise(const Job& job) {
    return static_cast<Method>(job.method) == Method::kRowwiseAdagrad;
  }

  EMBERKV_SHARED static int slots(const Job& job) {
    return kSlots ? slots_of(static_cast<Method>(job.method)) : 0;
  }

  EMBERKV_SHARED Floats decayed(const Job& job, const Held& held, Floats gradient) const {
    const float decay = step.learners[job.table].rule.decay;
    if (decay != 0) add_to(gradient, Format::widened(held.elements), decay);
    return gradient;
  }

  Step step;
  uint32_t pieces;
  uint32_t state_offset;
  float over_dim;
};

/// The stretch's rows have elements of this type, and some of its optimizers may have `slots`.
template <class Queue>
void update_rows(const Queue& queue, const CallFeatures& call, const Step& step,
                 const Stretch& stretch, ElementType type, bool slots, Temporary temporary) {
  with_format(type, call.is_wide(stretch), [&](auto format) {
    using Format = decltype(format);
    const auto update = [&](auto sink) {
      sink = {step, stretch.dim / Format::kWidth,
              RowLayout(stretch.dim * sizeof(typename Format::Element), 0).state_offset,
              1 / static_cast<float>(stretch.dim)};
      sum_gradients<Format::kWidth>(queue, call, step, stretch, sink, temporary);
    };
    if (slots) return update(UpdateRow<Format, true>{});
    update(UpdateRow<Format, false>{});
  });
}

}  // namespace emberkv::detail

// The backward passes: sum each id's gradients, and run the optimizer on its row.
#pragma once

#include <cmath>

#include "src/embedding/step.h"
#include "src/rows/host_order.h"

namespace emberkv::detail {

/// See PlanUpdate.
inline constexpr uint32_t kHands = 32;

EMBERKV_SHARED inline uint32_t whole_hands(size_t runs) {
  return static_cast<uint32_t>(divide_up(runs, kHands) * kHands);
}

/// Decides whether the step counts, begins it for each table, and aims each Term at its gradient.
struct BeginUpdate : Step {
  EMBERKV_SHARED void operator()(size_t i) const {
    const float factor = scale != nullptr ? *scale : 1;
    const bool live = *record.seal == fingerprint && fabsf(factor) < INFINITY;
    if (i == 0) {
      check_seal();
      *live_items = live && size > 0 ? whole_hands(*record.runs.count) : 0;
    }
    if (!live) return;
    if (i < spans.slice_count) {
      Learner& learner = learners[spans.slices[i].table];
      learner.rule.begin_step(++learner.steps);
    }
    if (i < size) {
      const Origin origin = record.origins[record.runs.positions[i]];
      const Span& span = spans.spans[spans.with_line(origin.line)];
      terms[i] = {reinterpret_cast<const std::byte*>(span.line(origin.line - span.first_line)),
                  factor * origin.factor, span.table};
    }
  }

  const float* scale;
};

/// The Terms as the leaves of a SumTree.
template <int kWidth>
struct GradientLeaves {
  using Sum = float;
  using Sums = Vector<float, kWidth>;

  EMBERKV_SHARED Sums piece_of(const Term& term, uint32_t piece) const {
    auto gradient = shared ? load_piece<Sums>(term.row, piece)
                           : load_piece<Sums, Reuse::kNever>(term.row, piece);
    for (float& lane : gradient.lanes) lane *= term.factor;
    return gradient;
  }

  EMBERKV_SHARED Sums leaf(uint32_t entry, uint32_t piece) const {
    return piece_of(load_piece<Term>(reinterpret_cast<const std::byte*>(terms), entry), piece);
  }

  EMBERKV_SHARED bool wanted(uint32_t entry) const {
    return *live_items > 0 && learners[terms[entry].table].shape == shape;
  }

  const Term* terms;
  const Learner* learners;
  const uint32_t* live_items;
  uint32_t shape;
  bool shared = true;  // Whether several Terms may have one row, as the ids of a bag do.
};

/// Looks each id up again, which is why a gradient cannot land on a row that has changed hands.
struct PlanUpdate : Step {
  /// Most runs have one entry, so its Term comes along.
  struct Job : RunJob {
    Term first_term;
    uint64_t noise;
    Method method;
  };
  static_assert(sizeof(Job) == sizeof(RunJob) + sizeof(Term) + sizeof(uint64_t) + sizeof(Method));

  EMBERKV_SHARED Job operator()(size_t i) const {
    // A hot id's leader is near the end of its table's positions, so long runs come in clusters.
    // Dealing them out like cards, from the end, keeps them from all falling to one late worker.
    const size_t dealt = i % kHands * (*live_items / kHands) + i / kHands;
    if (dealt >= *record.runs.count) return {};
    const Run run = record.runs.run(*record.runs.count - 1 - dealt);
    const Term term = terms[run.begin];
    const Key id = record.ids[record.runs.leaders[run.begin]];
    const Learner& learner = learners[term.table];
    if (learner.shape != shape) return {};
    const RowNumber row = learner.state->index.find(id);
    if (row == kNoRow) return {};
    return {{learner.state->rows.address(row), run.begin, run.end},
            term,
            draw_bits(~learner.stream_of(id), learner.steps),
            learner.rule.method};
  }

  uint32_t shape;
};

struct TableOfUpdate {
  EMBERKV_SHARED const Rows& operator()(size_t /*item*/, const PlanUpdate::Job& job) const {
    return learners[job.first_term.table].state->rows;
  }

  const Learner* learners;
};

template <class Format>
struct UpdateRow {
  using Job = PlanUpdate::Job;
  using Floats = typename Format::Floats;
  using Elements = typename Format::Elements;
  static constexpr int kWidth = Format::kWidth;

  template <class Crew>
  EMBERKV_SHARED void operator()(const Job& job, const Crew& crew) const {
    const float scale = job.method == Method::kRowwiseAdagrad ? accumulate_row(job, crew) : 1;
    const int slots = slots_of(job.method);
    const Rule& rule = rule_of(job);
    std::byte* state = job.to + state_offset;
    for (uint32_t piece = crew.rank; piece < pieces; piece += crew.size) {
      // A long run is summed while few registers are in use. A lone gradient loads beside the row.
      Floats gradient{};
      if (!job.lone()) gradient = gradients.sum(job, piece);
      auto elements = load_piece<Elements>(job.to, piece);
      auto first = slots > 0 ? load_piece<Floats>(state, piece) : Floats{};
      auto second = slots > 1 ? load_piece<Floats>(state, pieces + piece) : Floats{};
      if (job.lone()) gradient = gradients.leaves.piece_of(job.first_term, piece);
      Floats values = Format::widened(elements);
      for (int c = 0; c < kWidth; ++c) {
        gradient.lanes[c] = scale * rule.decayed(gradient.lanes[c], values.lanes[c]);
      }
      rule.update(gradient.lanes, values.lanes, first.lanes, second.lanes);
      for (int c = 0; c < kWidth; ++c) {
        elements.lanes[c] = rounded_at_random<typename Format::Element>(
            values.lanes[c], draw_bits(job.noise, piece * kWidth + c));
      }
      store_piece(job.to, piece, elements);
      if (slots > 0) store_piece(state, piece, first);
      if (slots > 1) store_piece(state, pieces + piece, second);
    }
  }

  EMBERKV_SHARED const Rule& rule_of(const Job& job) const {
    return gradients.leaves.learners[job.first_term.table].rule;
  }

  /// Row-wise Adagrad needs the whole gradient before it can change any element. Returns what to
  /// multiply the gradient by; summing it a second time finds it in the cache.
  template <class Crew>
  EMBERKV_SHARED float accumulate_row(const Job& job, const Crew& crew) const {
    const Rule& rule = rule_of(job);
    float squares = 0;
    for (uint32_t piece = crew.rank; piece < pieces; piece += crew.size) {
      const Floats values = Format::widened(load_piece<Elements>(job.to, piece));
      const Floats gradient = gradients.sum(job, piece);
      for (int c = 0; c < kWidth; ++c) {
        const float g = rule.decayed(gradient.lanes[c], values.lanes[c]);
        squares += g * g;
      }
    }
    const float before = crew.rank == 0 ? load_piece<float>(job.to + state_offset, 0) : 0;
    const float after = crew.sum(before + squares / static_cast<float>(pieces * kWidth));
    if (crew.rank == 0) store_piece(job.to + state_offset, 0, after);
    return 1 / rule.root_of(after);
  }

  RunSum<GradientLeaves<kWidth>> gradients;
  uint32_t pieces;
  uint32_t state_offset;
};

/// `like` is a table of the stretch's shape, and `blocks` has room for a SumTree of its gradients.
template <class Queue>
void update_rows(const HostOrder<Queue, TableOfUpdate>& order, const Step& step,
                 const Stretch& stretch, const Learner& like, std::byte* blocks,
                 size_t longest_run) {
  with_format(like.element_type, stretch.aligned && like.dim % kWide == 0, [&](auto format) {
    using Format = decltype(format);
    const GradientLeaves<Format::kWidth> leaves{step.terms, step.learners, step.live_items,
                                                stretch.shape, stretch.has_bags};
    const SumTree tree(step.size, step.record.runs.leaders, blocks, like.dim * sizeof(float));
    const UpdateRow<Format> task{
        prepare_sums(order.queue, leaves, tree, longest_run), like.dim / Format::kWidth,
        RowLayout(like.dim * sizeof(typename Format::Element), 0).state_offset};
    order.work_on(Extent(whole_hands(step.size), step.live_items), task.pieces,
                  PlanUpdate{step, stretch.shape}, task);
  });
}

}  // namespace emberkv::detail

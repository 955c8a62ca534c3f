// Sums the gradients of each id that was sent, into the layout that its row came in.
#pragma once

#include "src/embedding/update.h"
#include "src/routing/plan.h"

namespace emberkv::detail {
namespace routing {

/// Here a Term's `table` is its dim.
struct AimTerm : Plan {
  EMBERKV_SHARED void operator()(size_t entry) const {
    const Origin origin = record.origins[record.runs.positions[entry]];
    const Span& span = spans.spans[spans.with_line(origin.line)];
    terms[entry] = {reinterpret_cast<const std::byte*>(span.line(origin.line - span.first_line)),
                    scale * origin.factor, span.shape};
  }

  float scale;
};

template <int kWidth>
struct LeavesOfDim : GradientLeaves<kWidth> {
  EMBERKV_SHARED bool wanted(uint32_t entry) const {
    return this->terms[entry].table == this->shape;
  }
};

struct PlanSum : Plan {
  EMBERKV_SHARED RunJob operator()(size_t r) const {
    const Run run = record.runs.run(r);
    if (terms[run.begin].table != dim) return {};
    float* sum = sums + row_starts[record.runs.leaders[run.begin]];
    return {reinterpret_cast<std::byte*>(sum), run.begin, run.end};
  }

  uint32_t dim;
  float* sums;
};

}  // namespace routing

/// The plan's terms are aimed, and `blocks` has room for a SumTree of the stretch's gradients.
template <int kWidth, class Queue>
void sum_gradients(const Queue& queue, const routing::PlanSum& plan, std::byte* blocks,
                   size_t longest_run) {
  using Leaves = routing::LeavesOfDim<kWidth>;
  const Leaves leaves{{plan.terms, nullptr, nullptr, plan.dim}};
  const SumTree tree(plan.size, plan.record.runs.leaders, blocks, plan.dim * sizeof(float));
  queue.move_rows(Extent(plan.size, plan.record.runs.count), plan.dim / kWidth, plan,
                  NextLevel<Leaves>{prepare_sums(queue, leaves, tree, longest_run)});
}

}  // namespace emberkv::detail

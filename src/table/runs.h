// Aims each run of a batch at its key's row, for the calls that combine a key's occurrences.
#pragma once

#include "src/rows/add.h"
#include "src/table/write.h"

namespace emberkv::detail {

/// Runs after the lookup and before admission, so it sees the keys that were already there.
struct PlanRun : Write {
  EMBERKV_SHARED RunJob operator()(size_t r) const {
    const Run run = groups.run(r);
    const RowNumber row = batch.rows[groups.leader(groups.position(run.begin))];
    if (row == kNoRow) return {};
    return {state->rows.address(row), run.begin, run.end};
  }
};

/// What a ScatterHook is given.
struct ScatterTargets {
  Extent runs;
  PartOf<PlanRun> plan;
};

template <class Queue>
void add_deltas(const HostOrder<Queue>& order, const PlanRun& plan, const Deltas& deltas,
                const SumTree& tree, ElementType type) {
  add_rows(order, plan.groups.runs(tree.size), plan, deltas, tree, type);
}

}  // namespace emberkv::detail

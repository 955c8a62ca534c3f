// Moves optimizer state and scores between a table and the caller, for checkpoints.
#pragma once

#include "emberkv/detail/table/root.h"
#include "src/rows/copy.h"

namespace emberkv::detail {

struct PlanState {
  EMBERKV_SHARED CopyJob operator()(size_t i) const {
    const bool rescores = restores && batch.scores != nullptr;
    if (rescores && i == 0) root->pool.shortlist.forget();
    const RowNumber row = root->index.find(batch.keys[i]);
    if (row == kNoRow) return {};
    if (rescores) root->pool.scores[row] = batch.scores[i];
    const Rows& rows = root->rows;
    std::byte* in_table = rows.state_of(row);
    std::byte* in_buffer = buffer + i * rows.state_bytes;
    return restores ? CopyJob{in_table, in_buffer} : CopyJob{in_buffer, in_table};
  }

  Root* root;
  Batch batch;
  std::byte* buffer;
  bool restores;
};

template <class Queue>
void move_state(const Queue& queue, const PlanState& plan, size_t state_dim) {
  if (state_dim == 0) return queue.for_each(plan.batch.size, plan);
  queue.move_rows(plan.batch.size, static_cast<uint32_t>(state_dim), plan,
                  Copy<float, Direction::kOutOfTable>{});
}

}  // namespace emberkv::detail

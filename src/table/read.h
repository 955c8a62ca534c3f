// find and contains: one pass, which probes, reports and moves the rows.
#pragma once

#include "src/rows/copy.h"
#include "src/table/report.h"

namespace emberkv::detail {

struct Locate {
  EMBERKV_SHARED RowNumber row_of(size_t position) const {
    const RowNumber row = state->index.find(keys[position]);
    report(*state, position, row != kNoRow ? Outcome::kFound : Outcome::kAbsent, row);
    return row;
  }

  EMBERKV_SHARED bool operator()(size_t position) const { return row_of(position) != kNoRow; }
  void prefetch(size_t position) const { state->index.prefetch(keys[position]); }

  const State* state;
  const Key* keys;
  Reporter report;
};

struct Find : Locate {
  EMBERKV_SHARED CopyJob operator()(size_t position) const {
    const RowNumber row = row_of(position);
    if (row == kNoRow) return {};
    return {out + position * state->rows.row_bytes, state->rows.address(row)};
  }

  std::byte* out;
};

template <class Queue>
void read_batch(const Queue& queue, State* state, size_t row_bytes, const Request& request,
                const BatchScratch& scratch) {
  const Locate locate{state, request.batch.keys, Reporter(request, scratch)};
  const Tally tally{&state->counters.hits, &state->counters.misses};
  if (auto* out = static_cast<std::byte*>(request.rows_out)) {
    copy_rows<Direction::kOutOfTable>(queue, request.batch.size, RowShape(row_bytes, out),
                                      Find{locate, out}, tally);
  } else {
    queue.count(request.batch.size, locate, tally);
  }
}

}  // namespace emberkv::detail

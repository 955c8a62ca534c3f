// The calls that only read. find and contains are one pass, which probes, reports and moves rows.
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

struct Find {
  EMBERKV_SHARED CopyJob operator()(size_t position) const {
    const RowNumber row = locate.row_of(position);
    if (row == kNoRow) return {};
    const Rows& rows = locate.state->rows;
    const std::byte* in_table = rows.address(row);
    prefetch_line(in_table);
    prefetch_line(in_table + rows.row_bytes - 1);
    return {out + position * rows.row_bytes, in_table};
  }

  void prefetch(size_t position) const { locate.prefetch(position); }

  Locate locate;
  std::byte* out;
};

struct TakeCensus {
  /// Other reads may be counting at the same time.
  EMBERKV_SHARED void operator()(size_t /*once*/) const {
    Counters& now = state->counters;
    state->census = {state->pool.size,
                     {atomic_add(&now.hits, 0), atomic_add(&now.misses, 0), now.inserts,
                      now.evictions, now.refusals}};
  }

  State* state;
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

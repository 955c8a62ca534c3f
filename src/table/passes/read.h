// The calls that only read. find and contains are one pass, which probes, reports and moves rows.
#pragma once

#include "src/rows/copy.h"
#include "src/table/passes/report.h"

namespace emberkv::detail {

struct Locate {
  EMBERKV_SHARED RowNumber row_of(size_t position) const {
    const RowNumber row = root->index.find(keys[position]);
    report(*root, position, row != kNoRow ? Outcome::kFound : Outcome::kAbsent, row);
    return row;
  }

  EMBERKV_SHARED bool operator()(size_t position) const { return row_of(position) != kNoRow; }
  void prefetch(size_t position) const { root->index.prefetch(keys[position]); }

  const Root* root;
  const Key* keys;
  Reporter report;
};

struct Find {
  EMBERKV_SHARED CopyJob operator()(size_t position) const {
    const RowNumber row = locate.row_of(position);
    if (row == kNoRow) return {};
    const Rows& rows = locate.root->rows;
    const std::byte* in_table = rows.address(row);
    prefetch_line(in_table);
    prefetch_line(in_table + rows.row_bytes - 1);
    return {out + position * rows.row_bytes, in_table};
  }

  void prefetch(size_t position) const { locate.prefetch(position); }

  Locate locate;
  std::byte* out;
};

struct CopyStatistics {
  /// Other reads may be counting at the same time.
  EMBERKV_SHARED void operator()(size_t /*once*/) const {
    Counters& now = root->counters;
    root->statistics_copy = {
        root->pool.calendar.epoch,
        root->pool.size,
        {atomic_add(&now.hits, 0), atomic_add(&now.misses, 0), now.inserts, now.evictions,
         now.refusals, now.skipped_updates, atomic_add(&now.hbm_hits, 0),
         atomic_add(&now.host_hits, 0), now.swaps, now.victim_ages}};
  }

  Root* root;
};

template <class Queue>
void read_batch(const HostOrder<Queue>& order, Root* root, size_t row_bytes, const Request& request,
                const BatchScratch& scratch) {
  const Locate locate{root, request.batch.keys, Reporter(request, scratch)};
  Counters& counters = root->counters;
  const Tally tally{&counters.hits, &counters.misses};
  if (auto* out = static_cast<std::byte*>(request.rows_out)) {
    order.template copy<Direction::kOutOfTable>(
        request.batch.size, RowShape(row_bytes, out), Find{locate, out},
        {!request.batch.distinct, tally, {&counters.host_hits, &counters.hbm_hits}});
  } else {
    order.queue.count(request.batch.size, locate, tally);
  }
}

}  // namespace emberkv::detail

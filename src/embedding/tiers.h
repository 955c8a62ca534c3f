// What a step adds for tables with two tiers. Each pass serves all of them at once.
#pragma once

#include <algorithm>

#include "src/embedding/place_ids.h"
#include "src/table/prefetch.h"
#include "src/table/rebalance.h"

namespace emberkv::detail {

/// What the host knows of the tables of a call that may have two tiers.
struct TieredTables {
  void add(const RowLayout& layout, bool has_tiers) {
    widen(rows, layout.row_bytes);
    widen(strides, layout.stride);
    possible = true;
    present = present || has_tiers;
  }

  static void widen(RowShape& shape, size_t bytes) {
    const RowShape own(bytes, nullptr);
    shape.bytes = std::max(shape.bytes, own.bytes);
    shape.alignment = std::min(shape.alignment, own.alignment);
  }

  bool possible = false;  // A forward takes its scratch before its tables grow.
  bool present = false;
  RowShape rows{0, nullptr};
  RowShape strides{0, nullptr};
};

struct RebalanceTable : Upsert {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team, size_t job) const {
    const Slice slice = spans.slices[job];
    State* state = learners[slice.table].state;
    if (state->rows.sites == nullptr) {
      team.for_each(slice.size, [&](size_t i) { scratch.swaps[slice.first + i] = {}; });
    } else if (slice.size > 0) {
      Rebalance{{state}, arrivals(slice.first, slice.size), scratch, slice.first}(team);
    }
  }

  RebalanceScratch scratch;
};

/// Points the gather at copies in HBM, so that it reads no host row twice or out of order.
struct StageRow : Step {
  static size_t pitch_for(RowShape rows) { return divide_up(rows.bytes, 16) * 16; }

  EMBERKV_SHARED Transfer operator()(size_t position) const {
    const Rows& table = learners[tables[position]].state->rows;
    const std::byte*& address = addresses[position];
    if (address == nullptr || table.sites == nullptr) return {};
    if (!table.in_host_tier(address)) return {};
    const Transfer job{{staging + position * pitch, address}, table.row_bytes, Way::kOneWay};
    address = job.to;
    return job;
  }

  std::byte* staging;
  size_t pitch;
};

struct PlanTableMoves : Step {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team, size_t job) const {
    const auto [table, first, count] = spans.slices[job];
    PlanMoves{
        {learners[table].state}, record.ids + first, count, wanting + first, moves, first, count}(
        team);
  }

  RowNumber* wanting;
  Moves moves;
};

}  // namespace emberkv::detail

// set_epoch.
#pragma once

#include "emberkv/detail/table/root.h"

namespace emberkv::detail {

/// A table's epoch is 0 until it is told the time. The keys that it has by then, such as pretrained
/// ones, would look as if they were from 1970, and the first expiry would erase them all.
struct SetEpoch {
  static constexpr uint32_t kEarliestUnixTime = 1'000'000'000;

  EMBERKV_SHARED bool sets_calendar(const Pool& pool) const {
    return pool.epochs != nullptr && epoch >= kEarliestUnixTime && peek(&pool.epoch) == 0;
  }

  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    Pool& pool = root->pool;
    if (sets_calendar(pool)) {
      team.for_each(pool.capacity, [&](size_t row) {
        if (pool.epochs[row] == 0) pool.epochs[row] = epoch;
      });
    }
    team.finish([&] { poke(&pool.epoch, epoch); });
  }

  Root* root;
  uint32_t epoch;
};

}  // namespace emberkv::detail

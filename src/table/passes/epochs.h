// set_epoch.
#pragma once

#include "emberkv/detail/table/root.h"

namespace emberkv::detail {

/// A table's epoch is 0 until it is told the time. The keys that it has by then, such as pretrained
/// ones, would look as if they were from 1970, and the first expiry would erase them all.
struct SetEpoch {
  EMBERKV_SHARED bool sets_calendar(const Pool& pool) const {
    return pool.epochs != nullptr && is_unix_time(epoch) && !is_unix_time(peek(&pool.epoch));
  }

  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    Pool& pool = root->pool;
    if (sets_calendar(pool)) {
      team.for_each(pool.capacity, [&](size_t row) {
        if (!is_unix_time(pool.epochs[row])) pool.epochs[row] = epoch;
      });
    }
    team.finish([&] { poke(&pool.epoch, epoch); });
  }

  Root* root;
  uint32_t epoch;
};

}  // namespace emberkv::detail

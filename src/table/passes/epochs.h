// set_epoch, and the dating of keys that were used while their table did not know the time.
#pragma once

#include "emberkv/detail/table/root.h"

namespace emberkv::detail {

struct DateRow {
  EMBERKV_SHARED void operator()(size_t row) const {
    uint32_t& epoch = root->pool.epochs[row];
    if (dating.covers(epoch)) epoch = dating.date;
  }

  Root* root;
  Dating dating;
};

struct SetEpoch {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    Pool& pool = root->pool;
    const Dating dating = pool.calendar.dating_for(epoch);
    const bool dates_keys = pool.epochs != nullptr && dating.has_effect();
    // Even an empty pass keeps the finish from changing the pool while a thread still reads it.
    team.for_each(dates_keys ? pool.capacity : 0, DateRow{root, dating});
    team.finish([&] {
      pool.calendar.note_uses(pool.clock, pool.policy);
      pool.calendar.set(epoch);
    });
  }

  Root* root;
  uint32_t epoch;
};

}  // namespace emberkv::detail

// set_epoch, and the dating of keys that were used while their table did not know the time.
//
// A table knows the time once its program has set a Unix time. Before that its epoch is 0, or that
// of a checkpoint, which may be months old. If its uses kept such an epoch, the next expiry would
// erase keys that had just been trained. So they stay *undated*, with an epoch that is no Unix
// time.
#pragma once

#include "emberkv/detail/table/root.h"

namespace emberkv::detail {

enum class EpochSource : uint8_t { kProgram, kSaved };

struct SetEpoch {
  EMBERKV_SHARED bool dates_keys(const Pool& pool) const {
    return pool.epochs != nullptr && source == EpochSource::kProgram && is_unix_time(epoch) &&
           !is_unix_time(peek(&pool.use_epoch));
  }

  /// A resumed run whose epochs keep their beat gives its keys the ages that an unbroken one has.
  EMBERKV_SHARED uint32_t date(const Pool& pool) const {
    const uint32_t saved = peek(&pool.epoch);
    return saved < epoch && epoch - saved == peek(&pool.epoch_step) ? saved : epoch;
  }

  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    Pool& pool = root->pool;
    if (dates_keys(pool)) {
      const uint32_t their_date = date(pool);
      team.for_each(pool.capacity, [&](size_t row) {
        if (!is_unix_time(pool.epochs[row])) pool.epochs[row] = their_date;
      });
    }
    team.finish([&] { advance(pool); });
  }

  EMBERKV_SHARED void advance(Pool& pool) const {
    const bool knew_time = is_unix_time(pool.use_epoch);
    if (!is_unix_time(epoch)) {
      pool.first_time = 0;
      poke(&pool.epoch_step, 0U);
    } else if (pool.first_time == 0) {
      pool.first_time = epoch;
    }
    if (source == EpochSource::kProgram && knew_time && epoch > pool.epoch) {
      poke(&pool.epoch_step, epoch - pool.epoch);
    }
    const bool may_be_stale = source == EpochSource::kSaved && is_unix_time(epoch) && !knew_time;
    poke(&pool.epoch, epoch);
    if (!may_be_stale) poke(&pool.use_epoch, epoch);
  }

  Root* root;
  uint32_t epoch;
  EpochSource source;
};

}  // namespace emberkv::detail

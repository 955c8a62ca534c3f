// set_epoch, and the dating of keys that were used while their table did not know the time.
//
// A table knows the time once its program has set a Unix time. Before that its epoch is 0, or that
// of a checkpoint, which may be months old. If its uses kept such an epoch, the next expiry would
// erase keys that had just been trained. So they stay *undated*, with an epoch that is no Unix
// time.
//
// Lower epochs count from 0, but rows that were loaded without ages are no part of that count. Such
// a load makes `first_time` kNextEpoch, and then the keys of epoch 0 are undated too.
#pragma once

#include "emberkv/detail/table/root.h"

namespace emberkv::detail {

enum class EpochSource : uint8_t { kProgram, kSaved };

struct SetEpoch {
  EMBERKV_SHARED bool dates_keys(const Pool& pool) const {
    if (pool.epochs == nullptr || source != EpochSource::kProgram) return false;
    return (is_unix_time(epoch) && !is_unix_time(peek(&pool.use_epoch))) ||
           peek(&pool.first_time) == kNextEpoch;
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
        if (is_undated(pool.epochs[row], their_date, kNextEpoch)) pool.epochs[row] = their_date;
      });
    }
    team.finish([&] { advance(pool); });
  }

  EMBERKV_SHARED uint32_t first_time_after(uint32_t before) const {
    if (before == kNextEpoch) return source == EpochSource::kProgram ? epoch : kNextEpoch;
    if (is_unix_time(before) != is_unix_time(epoch)) return is_unix_time(epoch) ? epoch : 0;
    return is_unix_time(epoch) ? before : lesser(before, epoch);
  }

  EMBERKV_SHARED void advance(Pool& pool) const {
    const bool knew_time = is_unix_time(pool.use_epoch);
    poke(&pool.first_time, first_time_after(pool.first_time));
    if (!is_unix_time(epoch)) poke(&pool.epoch_step, 0U);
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

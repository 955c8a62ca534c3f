// set_epoch, and the dating of keys that were used while their table did not know the time.
//
// A table does not know it while its epoch is that of a checkpoint, which may be months old, nor
// after rows have come without their ages. If its uses kept such an epoch, the next expiry would
// erase keys that had just been trained. So they record kNextEpoch. The same danger meets the uses
// from before a clock starts, which are dated then.
//
// The epochs in scores order the evictions, and are never rewritten: Pool::first_time dates them.
#pragma once

#include "emberkv/detail/table/root.h"

namespace emberkv::detail {

enum class EpochSource : uint8_t {
  kProgram,
  kSaved,
  kSavedWithoutAges,  // Of some keys at least.
};

struct SetEpoch {
  /// What the uses after this call record.
  EMBERKV_SHARED uint32_t use_epoch(const Pool& pool) const {
    if (source == EpochSource::kProgram) return epoch;
    if (!may_be_date(epoch) && source == EpochSource::kSavedWithoutAges) return kNextEpoch;
    if (epoch == pool.epoch) return pool.use_epoch;
    return may_be_date(epoch) ? kNextEpoch : epoch;
  }

  /// A delta may skip from epoch 0 to a count that the saved run reached in small steps.
  EMBERKV_SHARED bool starts_clock_in(const Pool& pool) const {
    return starts_clock(pool.epoch, epoch) &&
           (source != EpochSource::kSaved || is_unix_time(epoch));
  }

  EMBERKV_SHARED bool dates_keys(const Pool& pool) const {
    const bool learns_time = pool.use_epoch == kNextEpoch && use_epoch(pool) != kNextEpoch;
    return pool.epochs != nullptr && (learns_time || starts_clock_in(pool));
  }

  /// A resumed run whose epochs keep their beat gives its keys the ages that an unbroken one has.
  EMBERKV_SHARED Dating dating(const Pool& pool) const {
    if (starts_clock_in(pool)) return {use_epoch(pool), epoch};
    const uint32_t saved = pool.epoch;
    const bool keeps_beat = saved < epoch && epoch - saved == pool.epoch_step;
    return {keeps_beat ? saved : epoch, 0};
  }

  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    Pool& pool = root->pool;
    const Dating theirs = dating(pool);
    // Even an empty pass keeps the finish from changing the pool while a thread still reads it.
    team.for_each(dates_keys(pool) ? pool.capacity : 0, [&](size_t row) {
      if (theirs.covers(pool.epochs[row])) pool.epochs[row] = theirs.date;
    });
    team.finish([&] { advance(pool); });
  }

  EMBERKV_SHARED uint32_t first_time(const Pool& pool) const {
    if (source == EpochSource::kSavedWithoutAges) return kNextEpoch;
    if (source == EpochSource::kSaved && pool.first_time == kNextEpoch) return kNextEpoch;
    return starts_clock_in(pool) ? epoch : lesser(pool.first_time, epoch);
  }

  EMBERKV_SHARED void advance(Pool& pool) const {
    const bool goes_on = source == EpochSource::kProgram && pool.use_epoch == pool.epoch &&
                         epoch > pool.epoch && !starts_clock(pool.epoch, epoch);
    if (!may_be_date(epoch)) {
      pool.epoch_step = 0;
    } else if (goes_on) {
      pool.epoch_step = epoch - pool.epoch;
    }
    pool.first_time = first_time(pool);
    pool.use_epoch = use_epoch(pool);
    pool.epoch = epoch;
  }

  Root* root;
  uint32_t epoch;
  EpochSource source;
};

}  // namespace emberkv::detail

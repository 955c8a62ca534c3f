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
  /// After a pause up to this long, a resumed run gives its keys the ages that an unbroken one has.
  static constexpr uint32_t kShortPause = 3600;

  EMBERKV_SHARED bool dates_keys(const Pool& pool) const {
    return pool.epochs != nullptr && source == EpochSource::kProgram && is_unix_time(epoch) &&
           !is_unix_time(peek(&pool.use_epoch));
  }

  EMBERKV_SHARED uint32_t date(const Pool& pool) const {
    const uint32_t saved = peek(&pool.epoch);
    const bool resumes = is_unix_time(saved) && saved <= epoch && epoch - saved <= kShortPause;
    return resumes ? saved : epoch;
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
    team.finish([&] {
      const bool may_be_stale =
          source == EpochSource::kSaved && is_unix_time(epoch) && !is_unix_time(pool.use_epoch);
      poke(&pool.epoch, epoch);
      if (!may_be_stale) poke(&pool.use_epoch, epoch);
    });
  }

  Root* root;
  uint32_t epoch;
  EpochSource source;
};

}  // namespace emberkv::detail

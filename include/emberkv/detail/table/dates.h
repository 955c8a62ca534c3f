// What an epoch says about the time. The table reads no clock, and is not told the epochs' unit.
#pragma once

#include <cstdint>

#include "emberkv/detail/backend/portable.h"
#include "emberkv/detail/table/late_uses.h"

namespace emberkv::detail {

/// Such as the days since 1970. It may also be a count of steps that has come this far.
EMBERKV_SHARED constexpr bool may_be_date(uint32_t epoch) { return epoch >= 10'000; }

EMBERKV_SHARED constexpr bool is_unix_time(uint32_t epoch) { return epoch >= 1'000'000'000; }

/// Whether a change of epoch starts a clock, on which the uses until then have no place.
EMBERKV_SHARED constexpr bool starts_clock(uint32_t from, uint32_t to) {
  return is_unix_time(to) ? !is_unix_time(from) : from == 0 && may_be_date(to);
}

/// Gives an epoch to the keys that await one.
struct Dating {
  EMBERKV_SHARED bool covers(uint32_t epoch_of_use) const {
    return epoch_of_use == kNextEpoch || starts_clock(epoch_of_use, clock_start);
  }

  EMBERKV_SHARED bool has_effect() const { return date != kNextEpoch || clock_start != 0; }

  uint32_t date = kNextEpoch;
  uint32_t clock_start = 0;  // Or 0, if no clock starts.
};

/// What a checkpoint holds of the time. Scores order the evictions, and so are never rewritten to
/// give a key another age: these members say when the uses behind them count as made.
struct Dates {
  /// For rows that come without the epochs of their uses.
  Dates without_epochs() const { return {0, 0, kNextEpoch, 0, first_tick}; }

  EMBERKV_SHARED bool lacks_ages() const { return first_time == kNextEpoch; }

  /// Whether an epoch is from before the table knew the time.
  EMBERKV_SHARED bool is_undated(uint32_t epoch_of_use) const {
    return is_unix_time(epoch) ? !is_unix_time(epoch_of_use) : epoch_of_use == 0 && first_time != 0;
  }

  /// When a key was last used, under an epoch policy.
  EMBERKV_SHARED uint32_t epoch_in(Score score) const {
    return is_undated(epoch_of(score)) ? first_time : late_uses.date_of(score);
  }

  /// For keys that are loaded into a table whose epoch is later than theirs.
  void move_on_to(uint32_t now) {
    if (starts_clock(epoch, now)) {
      first_time = kNextEpoch;
    } else if (is_unix_time(now) && first_time == 0) {
      first_time = epoch;
    }
    epoch = now;
  }

  /// Afterwards these serve the keys of both, and make none older.
  void merge(const Dates& other) {
    epoch = greater(epoch, other.epoch);
    first_time = greater(first_time, other.first_time);
    taken_back = greater(taken_back, other.taken_back);
    first_tick = greater(first_tick, other.first_tick);
    late_uses.add(other.late_uses, epoch);
  }

  uint32_t epoch = 0;
  uint32_t step = 0;        // Between the last two dates that one run set, or 0.
  uint32_t first_time = 0;  // What an undated epoch in a score stands for.
  uint32_t taken_back = 0;  // A later epoch that the program had set before a load, or 0.
  uint64_t first_tick = 0;  // Scores below it are another system's times, and count as it.
  LateUses late_uses = {};
};

}  // namespace emberkv::detail

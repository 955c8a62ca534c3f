// What an epoch says about the time. The table reads no clock, and is not told the epochs' unit.
#pragma once

#include <cstdint>

#include "emberkv/detail/backend/portable.h"

namespace emberkv::detail {

/// Stands for the epoch that the program sets next. Until then, a key that has it is of age 0.
constexpr uint32_t kNextEpoch = 0xffffffff;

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

  uint32_t date;
  uint32_t clock_start;  // Or 0, if no clock starts.
};

}  // namespace emberkv::detail

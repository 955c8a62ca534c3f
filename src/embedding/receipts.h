// What a step over stores can take from its forward.
//
// The forward waits to learn whether the tables have all its ids. If they do, and no key leaves
// them before the step, that need not wait again. A tape cannot tell the host so: it is on the
// device, and may have been copied.
#pragma once

#include "emberkv/detail/embedding_core.h"

namespace emberkv::detail {

/// `departures` is a number that rises whenever keys leave any of the tables.
class Receipts {
 public:
  Receipt issue(uint64_t departures) {
    if (departures != departures_) oldest_valid_ = latest_ + 1;
    departures_ = departures;
    return ++latest_;
  }

  bool is_valid(Receipt receipt, uint64_t departures) const {
    return departures == departures_ && receipt >= oldest_valid_;
  }

  bool is_latest(Receipt receipt) const { return receipt != kNoReceipt && receipt == latest_; }

 private:
  Receipt latest_ = kNoReceipt;
  Receipt oldest_valid_ = kNoReceipt + 1;
  uint64_t departures_ = 0;
};

}  // namespace emberkv::detail

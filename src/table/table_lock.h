#pragma once

#include <mutex>
#include <shared_mutex>

#include "src/backend/backend.h"

namespace emberkv::detail {

/// A readers-writer lock for host threads. A waiting writer holds the turnstile, which stops new
/// readers; with std::shared_mutex alone, busy readers could keep it out for ever.
class TableLock {
 public:
  class Guard {
   public:
    Guard(TableLock& lock, Access access)
        : reading_(lock.mutex_, std::defer_lock), writing_(lock.mutex_, std::defer_lock) {
      const std::scoped_lock turnstile(lock.turnstile_);
      if (access == Access::kRead) {
        reading_.lock();
      } else {
        writing_.lock();
      }
    }

   private:
    std::shared_lock<std::shared_mutex> reading_;
    std::unique_lock<std::shared_mutex> writing_;
  };

 private:
  std::mutex turnstile_;
  std::shared_mutex mutex_;
};

}  // namespace emberkv::detail

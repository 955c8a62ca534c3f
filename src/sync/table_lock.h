#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "src/backend/cpu/after_fork.h"
#include "src/backend/cpu/held_lock.h"

namespace emberkv::detail {

/// A lock for host threads, with the five kinds of Access.
///
/// Threads that must wait go in the order they came, so none starves. The exception is that reads
/// pass whatever waits for a save, since that wait is long and they add nothing to it.
class TableLock {
 public:
  /// It must stay on one thread. It throws Error rather than wait for ever: see check().
  class Guard {
   public:
    Guard(TableLock& lock, Access access);

    /// Also throws if another thread has the lock.
    Guard(TableLock& lock, Access access, std::try_to_lock_t);
    ~Guard();

   private:
    TableLock& lock_;
    HeldLock hold_;
  };

  /// Throws if the lock is held by a thread that a fork left behind, or by this one. But a thread
  /// that holds it for a save may take it again for anything but a write.
  void check(Access access) const;

  /// False if check() would refuse a write.
  bool may_wait() const;

  /// For a holder. Once false, it stays so for a holder that is alone.
  bool during_save() const;

  /// How many writes have begun.
  uint64_t writes() const { return writes_.load(std::memory_order_relaxed); }

 private:
  struct Waiter;

  TableLock& acquire(Access access, bool waits);
  bool try_acquire(Access access);
  void wait_in_queue(Access access);
  void admit_waiters();
  void release(Access access);
  void after_fork();

  std::atomic<uint64_t> state_ = 0;  // See table_lock.cc.
  std::atomic<uint64_t> writes_ = 0;
  ForkSafe<std::mutex> mutex_;  // Guards the queue and, while that is not empty, the state.
  Waiter* queue_ = nullptr;
  AfterFork after_fork_{[this] { after_fork(); }};
};

}  // namespace emberkv::detail

#include "src/sync/table_lock.h"

#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
#endif

#include <condition_variable>

#include "emberkv/errors.h"

namespace emberkv::detail {
namespace {

// The state is one word, so that a call that need not wait only swaps it twice.
constexpr uint64_t kOneRead = 1;
constexpr uint64_t kOneSave = uint64_t{1} << 30;
constexpr uint64_t kAlone = uint64_t{1} << 60;   // Neither a kRead nor a kSave has the lock.
constexpr uint64_t kQueued = uint64_t{1} << 61;  // Threads are waiting.
constexpr uint64_t kForked = uint64_t{1} << 62;  // It was in use at a fork. This never clears.
constexpr uint64_t kReads = kOneSave - kOneRead;
constexpr uint64_t kSaves = kAlone - kOneSave;

/// What a holder adds to the state.
uint64_t share_of(Access access) {
  if (access == Access::kRead) return kOneRead;
  return access == Access::kSave ? kOneSave : kAlone;
}

/// The holders that it must wait for.
uint64_t conflicts_of(Access access) {
  if (overlaps_nothing(access)) return kAlone | kReads | kSaves;
  return access == Access::kReadAlone ? kAlone | kReads : kAlone;
}

/// Like a mutex, it spares a process that has one thread the atomic instruction.
inline bool compare_and_swap(std::atomic<uint64_t>& word, uint64_t& expected, uint64_t desired) {
#if __has_include(<sys/single_threaded.h>)
  if (__libc_single_threaded != 0 && word.load(std::memory_order_relaxed) == expected) {
    word.store(desired, std::memory_order_relaxed);
    return true;
  }
#endif
  return word.compare_exchange_weak(expected, desired);
}

}  // namespace

struct TableLock::Waiter {
  Access access;
  Waiter* next = nullptr;
  bool admitted = false;
  std::condition_variable wake = {};
};

TableLock::Guard::Guard(TableLock& lock, Access access)
    : lock_(lock.acquire(access, true)), hold_(&lock, access) {}

TableLock::Guard::Guard(TableLock& lock, Access access, std::try_to_lock_t /*tag*/)
    : lock_(lock.acquire(access, false)), hold_(&lock, access) {}

TableLock::Guard::~Guard() { lock_.release(hold_.access()); }

void TableLock::check(Access access) const {
  if ((state_.load(std::memory_order_relaxed) & kForked) != 0) {
    throw Error(
        "this process was forked during a call on the table, so its copy of the table cannot be "
        "used. Fork while no call, save or load is under way");
  }
  const HeldLock* hold = HeldLock::on(this);
  if (hold == nullptr) return;
  if (hold->access() != Access::kSave) {
    throw Error(
        "the table cannot be used inside one of its own calls, as from a load's progress callback, "
        "an allocator, or a function that the call runs");
  }
  if (access == Access::kFetch) {
    throw Error("a table with a store cannot look up keys inside its own save or export");
  }
  if (access == Access::kWrite) {
    throw Error(
        "the table cannot be changed inside its own save or export, as from a progress callback or "
        "a signal handler. It can only be read there");
  }
}

bool TableLock::may_wait() const {
  return (state_ & kForked) == 0 && HeldLock::on(this) == nullptr;
}

bool TableLock::during_save() const { return (state_ & kSaves) != 0; }

inline TableLock& TableLock::acquire(Access access, bool waits) {
  if (HeldLock::latest != nullptr) check(access);
  if (!try_acquire(access)) {
    check(access);
    if (!waits) {
      throw Error(
          "the table is busy on another thread, which one of its own calls cannot wait for");
    }
    wait_in_queue(access);
  }
  if (access == Access::kWrite) writes_.store(writes() + 1, std::memory_order_relaxed);
  return *this;
}

inline bool TableLock::try_acquire(Access access) {
  uint64_t state = 0;  // A guess is faster than a load.
  while ((state & (conflicts_of(access) | kQueued | kForked)) == 0) {
    if (compare_and_swap(state_, state, state + share_of(access))) return true;
  }
  return false;
}

void TableLock::wait_in_queue(Access access) {
  // A thread that is saving goes first, since others in the queue may be waiting for it.
  const bool goes_first = access == Access::kSave && HeldLock::on(this) != nullptr;
  Waiter waiter{access};
  std::unique_lock<std::mutex> lock(mutex_);
  state_ |= kQueued;
  Waiter** link = &queue_;
  while (!goes_first && *link != nullptr) link = &(*link)->next;
  waiter.next = *link;
  *link = &waiter;
  admit_waiters();
  waiter.wake.wait(lock, [&] { return waiter.admitted; });
}

void TableLock::admit_waiters() {
  uint64_t state = state_;
  bool passed_a_write = false;
  for (Waiter** link = &queue_; *link != nullptr;) {
    Waiter& waiter = **link;
    const bool waits_for_save = overlaps_nothing(waiter.access) && (state & kSaves) != 0;
    // A later save stays behind that write, or else one save after another could starve it.
    if (waits_for_save || (passed_a_write && waiter.access == Access::kSave)) {
      passed_a_write = true;
      link = &waiter.next;
      continue;
    }
    if ((state & conflicts_of(waiter.access)) != 0) break;
    state += share_of(waiter.access);
    *link = waiter.next;
    waiter.admitted = true;
    waiter.wake.notify_one();
  }
  state_ = queue_ != nullptr ? state : state & ~kQueued;
}

inline void TableLock::release(Access access) {
  uint64_t state = share_of(access);
  while ((state & (kQueued | kForked)) == 0) {
    if (compare_and_swap(state_, state, state - share_of(access))) return;
  }
  if ((state & kForked) != 0) return;
  const std::scoped_lock lock(mutex_);
  state_ -= share_of(access);
  if (queue_ != nullptr) admit_waiters();
}

void TableLock::after_fork() {
  if (state_ != 0) state_ = kForked;
}

}  // namespace emberkv::detail

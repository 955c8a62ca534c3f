// Writes to a store on a thread of its own, and answers for the keys that are still on their way.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "emberkv/store.h"

namespace emberkv::detail {

/// Any thread may call it. A write that fails stays in the queue. The next wait throws its error,
/// and the one after that tries it again.
class WriteQueue {
 public:
  static constexpr std::size_t kMostBytes = std::size_t{128} << 20;

  explicit WriteQueue(Store& store);

  /// Drops what is not written yet, since nobody can read it any more.
  ~WriteQueue();

  /// Without values, it erases the keys. It never waits, so call wait_for_room() first.
  void push(Store::Page page);

  void wait_for_room() { wait_until_at_most(kMostBytes); }
  void drain() { wait_until_at_most(0); }

  /// Drops what is not written yet, and the error of a write that has failed.
  void discard();

  /// Gives the queued keys their values, and returns the positions of the others.
  std::vector<std::size_t> look_up(const Store::Keys& keys, Store::Values& values) const;

 private:
  struct Write {
    Store::Page page;
    std::size_t bytes;
  };

  struct Latest {
    const Write* write;
    std::size_t position;
  };

  void wait_until_at_most(std::size_t bytes);
  void work();
  void finish_oldest();

  Store& store_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Write> writes_;
  std::unordered_map<Key, Latest> latest_;
  std::size_t bytes_ = 0;
  std::exception_ptr error_;  // The thread pauses while this is set.
  bool error_was_thrown_ = false;
  bool writing_ = false;
  bool discarding_ = false;
  bool ending_ = false;
  std::thread thread_;
};

}  // namespace emberkv::detail

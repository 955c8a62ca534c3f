// For tests that order threads, or fork.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "emberkv/errors.h"
#include "src/sync/table_lock.h"
#include "tests/support/data.h"

namespace emberkv::testing {

inline void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int t = 0; t < count; ++t) threads.emplace_back(body, t);
  for (std::thread& thread : threads) thread.join();
}

/// Runs `call` on another thread, and returns once the lock turns a read away. So while the lock is
/// held only to read or to save, it returns once the call has queued.
inline std::future<void> queue_up(detail::TableLock& lock, std::function<void()> call) {
  std::future<void> done = std::async(std::launch::async, std::move(call));
  std::thread([&] {
    try {
      for (;; std::this_thread::yield()) {
        const detail::TableLock::Guard guard(lock, detail::Access::kRead, std::try_to_lock);
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }).join();
  return done;
}

/// Runs call(pause) on another thread, and keeps that in its first pause() while this lives.
class PausedCall {
 public:
  using Pause = std::function<void()>;

  explicit PausedCall(const std::function<void(const Pause&)>& call)
      : done_(std::async(std::launch::async, call, [this] {
          std::call_once(once_, [this] {
            paused_.set_value();
            resumed_.get_future().wait();
          });
        })) {
    paused_.get_future().wait();
  }

  ~PausedCall() {
    resumed_.set_value();
    EXPECT_NO_THROW(done_.get());
  }

 private:
  std::once_flag once_;
  std::promise<void> paused_;
  std::promise<void> resumed_;
  std::future<void> done_;
};

/// Runs `body` in a forked child, whose expectations count.
inline void in_child(const std::function<void()>& body) {
  const pid_t child = fork();
  ASSERT_NE(child, -1);
  if (child == 0) {
    alarm(120);  // So that a child that hangs does not outlive the test.
    EXPECT_NO_THROW(body());
    _exit(::testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace emberkv::testing

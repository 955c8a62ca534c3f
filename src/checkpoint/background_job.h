// The thread of a background save, and how its failure reaches the user.
#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <utility>

#include "src/backend/cpu/unforked.h"
#include "src/checkpoint/manifest.h"

namespace emberkv::detail::checkpoint {

/// To a forked child it is done, and its outcome is the parent's to hear.
class BackgroundJob final : public Job {
 public:
  /// The allocator is kept until the thread has ended, so that it is never destroyed there.
  BackgroundJob(std::string path, std::shared_ptr<Allocator> allocator, std::function<void()> work);

  bool done() const override;
  void wait() override;

  /// Waits.
  bool failed() const;

  /// Throws the failure, unless that has been done before.
  void report_to(const char* call);

 private:
  struct Thread {
    explicit Thread(std::function<void()> its_work)
        : work(std::move(its_work)), result(std::async(std::launch::async, std::cref(work))) {}

    std::function<void()> work;
    std::shared_future<void> result;  // Its destructor waits for the thread.
  };

  /// Threads may wait at the same time only on copies of their own.
  std::shared_future<void> result() const;

  std::string path_;
  std::shared_ptr<Allocator> allocator_;
  std::atomic<bool> reported_ = false;
  Unforked<Thread> thread_;  // Last, so that it ends first.
};

}  // namespace emberkv::detail::checkpoint

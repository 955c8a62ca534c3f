#include "src/checkpoint/lineage.h"

#include <chrono>
#include <utility>

namespace emberkv::detail::checkpoint {

BackgroundJob::BackgroundJob(std::string path, std::shared_ptr<Allocator> allocator,
                             std::function<void()> work)
    : path_(std::move(path)),
      allocator_(std::move(allocator)),
      work_(std::move(work)),
      result_(std::async(std::launch::async, std::cref(work_))) {}

// Threads may wait at the same time only on copies of their own.

bool BackgroundJob::done() const {
  return std::shared_future(result_).wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void BackgroundJob::wait() {
  const std::shared_future<void> result = result_;
  result.wait();
  reported_ = true;
  result.get();
}

bool BackgroundJob::failed() const {
  try {
    std::shared_future(result_).get();
    return false;
  } catch (...) {
    return true;
  }
}

void BackgroundJob::report_to(const char* call) {
  if (reported_) return;
  const std::string cause = std::string("this background save failed, so ") + call +
                            " has done nothing. Call it again. The failure: ";
  try {
    wait();
  } catch (const CheckpointError& error) {
    throw CheckpointError(path_, cause + error.what(), error.error_number());
  } catch (const std::exception& error) {
    throw CheckpointError(path_, cause + error.what());
  }
}

}  // namespace emberkv::detail::checkpoint

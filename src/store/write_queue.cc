#include "src/store/write_queue.h"

#include <utility>

namespace emberkv::detail {

WriteQueue::WriteQueue(Store& store) : store_(store), thread_([this] { work(); }) {}

WriteQueue::~WriteQueue() {
  {
    const std::scoped_lock lock(mutex_);
    ending_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void WriteQueue::push(Store::Page page) {
  constexpr std::size_t kBytesAKey = 112;  // Its string, its place in `latest_`, and the heap's.
  std::size_t bytes = page.keys.size() * kBytesAKey;
  for (const std::string& value : page.values) bytes += value.size();

  const std::scoped_lock lock(mutex_);
  const Write& write = writes_.emplace_back(Write{std::move(page), bytes});
  bytes_ += bytes;
  changed_.notify_all();  // Now, because what follows may run out of memory.
  for (std::size_t i = 0; i < write.page.keys.size(); ++i)
    latest_[write.page.keys[i]] = {&write, i};
}

std::vector<std::size_t> WriteQueue::look_up(const Store::Keys& keys, Store::Values& values) const {
  std::vector<std::size_t> others;
  const std::scoped_lock lock(mutex_);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const auto found = latest_.find(keys[i]);
    if (found == latest_.end()) {
      others.push_back(i);
    } else if (const auto [write, position] = found->second; !write->page.values.empty()) {
      values[i] = write->page.values[position];
    }
  }
  return others;
}

void WriteQueue::wait_until_at_most(std::size_t bytes) {
  std::exception_ptr old_error;  // Python's exceptions must not be freed under the lock.
  std::unique_lock<std::mutex> lock(mutex_);
  const std::size_t bytes_before = bytes_;
  if (error_was_thrown_) {
    old_error = std::exchange(error_, nullptr);
    error_was_thrown_ = false;
    changed_.notify_all();
  }
  const auto has_recovered = [&] { return !old_error || bytes_ < bytes_before; };
  changed_.wait(lock, [&] { return error_ || (bytes_ <= bytes && has_recovered()); });
  if (!error_) return;
  error_was_thrown_ = true;
  std::rethrow_exception(error_);
}

void WriteQueue::discard() {
  std::exception_ptr old_error;
  std::unique_lock<std::mutex> lock(mutex_);
  discarding_ = true;
  changed_.wait(lock, [&] { return !writing_; });
  old_error = std::exchange(error_, nullptr);
  writes_.clear();
  latest_.clear();
  bytes_ = 0;
  discarding_ = error_was_thrown_ = false;
}

void WriteQueue::work() {
  std::unique_lock<std::mutex> lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return ending_ || (!writes_.empty() && !error_ && !discarding_); });
    if (ending_) return;
    const Store::Page& page = writes_.front().page;
    writing_ = true;
    lock.unlock();
    try {
      page.values.empty() ? store_.erase(page.keys) : store_.put(page.keys, page.values);
      lock.lock();
      finish_oldest();
    } catch (...) {
      lock.lock();
      error_ = std::current_exception();
    }
    writing_ = false;
    changed_.notify_all();
  }
}

void WriteQueue::finish_oldest() {
  const Write& write = writes_.front();
  for (const Key key : write.page.keys) {
    const auto found = latest_.find(key);
    if (found != latest_.end() && found->second.write == &write) latest_.erase(found);
  }
  bytes_ -= write.bytes;
  writes_.pop_front();
}

}  // namespace emberkv::detail

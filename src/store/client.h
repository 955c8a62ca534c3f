// A table's use of its store: it reads ahead and writes behind, and hides both. Whatever was
// written last is what a read gives.
#pragma once

#include <atomic>
#include <deque>
#include <future>
#include <memory>
#include <mutex>

#include "src/store/write_queue.h"

namespace emberkv::detail {

/// Keys are distinct and in rising order. Any thread may call it.
class StoreClient {
 public:
  /// Opens the store. Throws StoreError if another table has it.
  static std::shared_ptr<StoreClient> open(std::shared_ptr<Store> store, std::uint64_t owner);

  /// An absent key's value is empty.
  Store::Values read(const Store::Keys& keys);
  void read_ahead(Store::Keys keys);

  /// These throw what an earlier write has failed with.
  void wait_for_room();
  Store::Cursor scan();

  /// The writes that are on their way go too, even those that have failed.
  void clear();

  /// Without values, it erases the keys. It throws only std::bad_alloc, and may have written then.
  void write(Store::Page page);

  /// The store has keys that it should not, so nothing may be read from it until a clear().
  void mark_stale() { is_stale_ = true; }
  bool is_stale() const { return is_stale_; }

  std::uint64_t keys_read() const { return keys_read_; }

 private:
  /// A training step makes up to three reads: ahead, in its forward, and before its update.
  static constexpr std::size_t kReadsKept = 6;

  /// A recent read, which may still be under way. It also tells which keys are absent.
  struct Read {
    Store::Keys keys;
    std::vector<bool> outdated;
    std::shared_future<Store::Values> values;
  };

  /// Keeps other tables from the store.
  class Claim {
   public:
    Claim(std::shared_ptr<Store> store, std::uint64_t owner);
    ~Claim();

    Store& store() const { return *store_; }

   private:
    std::shared_ptr<Store> store_;
  };

  StoreClient(std::shared_ptr<Store> store, std::uint64_t owner);

  void check_not_forked() const;
  void check_usable() const;
  Store::Values read_now(const Store::Keys& keys);
  void keep(Store::Keys keys, std::shared_future<Store::Values> values);

  const int process_;
  Claim claim_;
  WriteQueue writes_;
  std::atomic<std::uint64_t> keys_read_ = 0;
  std::atomic<bool> is_stale_ = false;
  std::mutex mutex_;
  std::deque<Read> reads_;  // Last, because its threads use the rest.
};

}  // namespace emberkv::detail

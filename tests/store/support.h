// What the tests of stores share.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <stdexcept>

#include "emberkv/store.h"
#include "tests/checkpoint/support.h"

namespace emberkv::testing {

struct StoreIsDown : std::runtime_error {
  StoreIsDown() : std::runtime_error("the store is down") {}
};

/// A user's store, which can be made to fail or to stall.
class MapStore : public Store {
 public:
  Values get(const Keys& keys) override {
    const std::scoped_lock lock(mutex_);
    check(keys, reads_fail);
    keys_read += keys.size();
    Values values;
    for (const Key key : keys) values.push_back(map_.count(key) > 0 ? map_.at(key) : "");
    return values;
  }

  void put(const Keys& keys, const Values& values) override {
    std::unique_lock<std::mutex> lock(mutex_);
    resumed_.wait(lock, [&] { return !stalled_; });
    check(keys, writes_fail);
    for (std::size_t i = 0; i < keys.size(); ++i) map_[keys[i]] = values.at(i);
  }

  void erase(const Keys& keys) override {
    const std::scoped_lock lock(mutex_);
    check(keys, writes_fail);
    for (const Key key : keys) map_.erase(key);
  }

  Cursor scan() override {
    return [this, last = Keys()]() mutable {
      const std::scoped_lock lock(mutex_);
      check({}, reads_fail);
      Page page;
      for (auto at = last.empty() ? map_.begin() : map_.upper_bound(last[0]);
           at != map_.end() && page.keys.size() < 37; ++at) {
        page.keys.push_back(at->first);
        page.values.push_back(at->second);
        last = {at->first};
      }
      return page;
    };
  }

  void stall_writes(bool stalled) {
    const std::scoped_lock lock(mutex_);
    stalled_ = stalled;
    resumed_.notify_all();
  }

  std::size_t size() {
    const std::scoped_lock lock(mutex_);
    return map_.size();
  }

  std::atomic<bool> reads_fail = false;
  std::atomic<bool> writes_fail = false;
  std::atomic<std::size_t> keys_read = 0;

 private:
  static void check(const Keys& keys, bool fails) {
    EXPECT_EQ(std::adjacent_find(keys.begin(), keys.end(), std::greater_equal<>()), keys.end());
    if (fails) throw StoreIsDown();
  }

  std::mutex mutex_;
  std::condition_variable resumed_;
  bool stalled_ = false;
  std::map<Key, std::string> map_;
};

inline Options over(std::shared_ptr<Store> store, Options options) {
  options.store = std::move(store);
  return options;
}

inline Options over_a_map(Options options) {
  return over(std::make_shared<MapStore>(), std::move(options));
}

inline Overrides with_store(std::shared_ptr<Store> store) {
  Overrides overrides;
  overrides.stores = {std::move(store)};
  return overrides;
}

/// Every key, whether or not the table has a store.
inline std::map<Key, Entry> everything_in(Table& table) {
  if (table.table.core().options().store == nullptr) return by_key(table);
  std::map<Key, Entry> all;
  table.table.export_all([&](Key key, Score score, const std::int32_t* row) {
    EXPECT_TRUE(all.emplace(key, Entry{score, {row, row + table.table.dim()}}).second) << key;
  });
  return all;
}

}  // namespace emberkv::testing

// The LRU policies evict exactly, whatever has happened since they last scanned the table.
#include <random>
#include <set>
#include <utility>

#include "tests/support/driver.h"

namespace emberkv::testing {
namespace {

EMBERKV_SUITE(ExactLru);

/// A full table, whose every insert is checked against a sort of all its keys.
class CheckedLru {
 public:
  explicit CheckedLru(const Options& options) : driver(options) {
    driver.insert(new_keys(options.capacity));
  }

  void insert(std::size_t count, const Keys& also_named = {}) {
    const Listing<std::int32_t> before = driver.contents();
    const std::set<Key> named(also_named.begin(), also_named.end());
    std::vector<std::size_t> order;
    for (std::size_t i = 0; i < before.keys.size(); ++i) {
      if (pinned.count(before.keys[i]) + named.count(before.keys[i]) == 0) order.push_back(i);
    }
    std::stable_sort(order.begin(), order.end(),
                     [&](auto a, auto b) { return before.scores[a] < before.scores[b]; });
    const std::size_t free_rows = driver.table.capacity() - before.keys.size();
    Keys coldest;
    for (std::size_t i = free_rows; i < count; ++i)
      coldest.push_back(before.keys[order.at(i - free_rows)]);
    ASSERT_EQ(driver.insert(joined(new_keys(count), also_named)).evicted.keys, coldest);
  }

  /// Distinct keys of the table, in random order.
  Keys some(std::size_t count) {
    Keys keys = driver.contents().keys;
    std::shuffle(keys.begin(), keys.end(), random);
    keys.resize(count);
    return keys;
  }

  void use(const Keys& keys) { driver.call(Call::kAssignScores, {keys}); }

  /// Gives every key one of this many ages, at random.
  void shuffle_ages(std::size_t ages) {
    const Keys keys = some(driver.table.size());
    std::vector<Keys> batches(ages);
    for (std::size_t i = 0; i < keys.size(); ++i) batches[i % ages].push_back(keys[i]);
    for (const Keys& batch : batches) use(batch);
  }

  void pin(const Keys& keys) {
    driver.call(Call::kPin, {keys});
    pinned.insert(keys.begin(), keys.end());
  }

  void unpin(const Keys& keys) {
    driver.call(Call::kUnpin, {keys});
    for (const Key key : keys) pinned.erase(pinned.find(key));
  }

  Driver<> driver;
  std::mt19937 random{7};
  std::multiset<Key> pinned;

 private:
  Keys new_keys(std::size_t count) {
    return sequence(std::exchange(next_, next_ + static_cast<Key>(count)), count);
  }

  Key next_ = 0;
};

/// One whose scans go by a sample, and one whose scans do not.
constexpr std::size_t kCapacities[] = {900, 20'000};

TEST_P(ExactLru, WithAgesInOrderOrShuffled) {
  for (const std::size_t capacity : kCapacities) {
    for (const std::size_t ages : {0, 3, 600}) {
      CheckedLru lru(options(capacity, 1));
      if (ages > 0) lru.shuffle_ages(ages);
      for (const std::size_t share : {900, 100, 8, 9, 40, 900, 8, 8, 13})
        lru.insert(capacity / share);
    }
  }
}

TEST_P(ExactLru, WhileKeysAreUsedAndErased) {
  for (const std::size_t capacity : kCapacities) {
    CheckedLru lru(options(capacity, 1));
    for (int round = 0; round < 24; ++round) {
      const std::size_t shares[] = {100, 2, 10, 1};
      lru.use(lru.some(lru.driver.table.size() / shares[round % 4] * 19 / 20));
      const std::size_t erased = round % 7 == 6 ? capacity / 4 : lru.random() % 10;
      lru.driver.erase(lru.some(erased));
      lru.insert(erased + 1 + lru.random() % (capacity / 50), lru.some(capacity / 10));
    }
  }
}

TEST_P(ExactLru, WhilePinsComeAndGo) {
  for (const std::size_t capacity : kCapacities) {
    for (const std::size_t percent_pinned : {0, 30, 90}) {
      CheckedLru lru(options(capacity, 1));
      lru.shuffle_ages(100);
      const Keys lasting = lru.some(capacity * percent_pinned / 100);
      lru.pin(lasting);
      Keys passing;
      for (std::size_t round = 0; round < 16; ++round) {
        const Keys earlier = std::exchange(passing, lru.some(capacity / 20));
        lru.pin(passing);
        lru.unpin(earlier);
        if (round % 5 == 4 && !lasting.empty()) lru.unpin({lasting[round]});
        lru.insert(capacity / 70);
      }
    }
  }
}

TEST_P(ExactLru, AcrossEpochsThatRiseOrFall) {
  for (const std::size_t capacity : kCapacities) {
    CheckedLru lru(options(capacity, 1, Policy::kEpochLru));
    for (std::uint32_t epoch = 1; epoch <= 40; ++epoch) {
      lru.driver.table.set_epoch(epoch * epoch * 1000);
      lru.use(lru.some(capacity / 12));
      if (epoch % 8 != 0) continue;
      lru.insert(capacity / 30);
      const Keys passing = lru.some(capacity / 10);
      lru.pin(passing);
      lru.insert(capacity / 30);
      lru.unpin(passing);
      lru.insert(3);
    }
    lru.driver.table.set_epoch(0);
    EXPECT_EQ(lru.driver.insert({-1}).outcomes, Outcomes{kRefused}) << "it is colder than all";
    lru.driver.table.set_epoch(~0U);
    lru.insert(20);
    lru.driver.table.set_epoch(0);
    lru.use(lru.some(10));
    lru.driver.table.set_epoch(~0U);
    lru.insert(20);
  }
}

}  // namespace
}  // namespace emberkv::testing

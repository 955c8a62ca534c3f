// Who leaves a full table, and who is kept out.
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "tests/support/driver.h"

namespace emberkv::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Ge;
using ::testing::UnorderedElementsAre;

/// Past the size up to which every policy evicts exactly.
constexpr std::size_t kSampled = 32000;

EMBERKV_SUITE(Eviction);

TEST_P(Eviction, LruEvictsTheKeyUsedLongestAgoAndFindIsNoUse) {
  Driver driver(options(3));
  for (const Key key : {1, 2, 3}) driver.insert({key});
  driver.call(Call::kFindAndUpdate, {{1}});
  driver.find({2});
  const auto evicted = driver.insert({4}).evicted;
  EXPECT_THAT(evicted.keys, ElementsAre(2));
  EXPECT_EQ(evicted.rows, rows_of({2}, 4));
}

TEST_P(Eviction, ARefusedKeyComesBackWithItsRowAndScore) {
  Driver driver(options(128, 4, Policy::kCustom));
  driver.insert(sequence(0, 128), sequence<Score>(100, 128));
  const auto before = driver.contents();
  const auto reply = driver.insert({999}, {1});
  EXPECT_THAT(reply.outcomes, ElementsAre(kRefused));
  EXPECT_EQ(reply.evicted, (Listing<std::int32_t>{{999}, rows_of({999}, 4), {1}}));
  EXPECT_EQ(driver.contents(), before);
}

TEST_P(Eviction, ARefusedKeyGetsNoAddress) {
  Driver driver(options(128, 4, Policy::kCustom));
  driver.insert(sequence(0, 128), sequence<Score>(100, 128));
  const auto reply = driver.call(Call::kLocateOrInsert, {{999}, {}, {1}});
  EXPECT_THAT(reply.outcomes, ElementsAre(kRefused));
  EXPECT_THAT(reply.addresses, ElementsAre(nullptr));
}

TEST_P(Eviction, ABatchLargerThanTheTableFillsItAndReportsTheRest) {
  for (const Call call : kInsertingCalls) {
    Driver driver(options(4096, 64));
    const auto reply = driver.call(call, plain_input(sequence(0, 10000)));
    EXPECT_EQ(std::count(reply.outcomes.begin(), reply.outcomes.end(), kRefused), 5904);

    const auto held = driver.contents();
    ASSERT_EQ(held.keys.size(), 4096U);
    EXPECT_TRUE(held.rows == (call == Call::kLocateOrInsert ? std::vector<int>(held.rows.size())
                                                            : rows_of(held.keys, 64)));
    if (call != Call::kInsertAndEvict) continue;
    EXPECT_EQ(joined(reply.evicted.keys, held.keys), sequence(0, 10000));
    EXPECT_TRUE(reply.evicted.rows == rows_of(reply.evicted.keys, 64));
  }
}

TEST_P(Eviction, TheLastFreeRowGoesToTheHighestScore) {
  for (const std::size_t capacity : {std::size_t{10}, kSampled}) {
    Driver driver(options(capacity, 1, Policy::kCustom));
    driver.insert(sequence(100, capacity - 1), Scores(capacity - 1, 1000));
    EXPECT_THAT(driver.insert({1, 2, 3}, {5, 50, 7}).outcomes,
                ElementsAre(kRefused, kInserted, kRefused));
  }
}

TEST_P(Eviction, ABatchNeverEvictsAKeyThatItNames) {
  for (const std::size_t capacity : {std::size_t{100}, kSampled}) {
    Driver driver(options(capacity, 1, Policy::kCustom));
    driver.insert(sequence(0, capacity), sequence<Score>(0, capacity));
    const std::size_t named = capacity / 4;  // The coldest, and they stay so.
    const auto reply = driver.insert(joined(sequence(0, named), sequence(capacity, 20)),
                                     joined(Scores(named, 0), Scores(20, capacity)));
    ASSERT_EQ(reply.evicted.keys.size(), 20U);
    EXPECT_THAT(reply.evicted.keys, Each(Ge(static_cast<Key>(named))));
  }
}

TEST_P(Eviction, TheOnlyUnpinnedRowIsFoundWhereverItIs) {
  Driver driver(options(kSampled, 1));
  driver.insert(sequence(0, kSampled));
  driver.call(Call::kPin, {sequence(0, kSampled)});
  EXPECT_THAT(driver.insert({-1}).outcomes, ElementsAre(kRefused));
  driver.call(Call::kUnpin, {{12345}});
  EXPECT_THAT(driver.insert({-1}).evicted.keys, ElementsAre(12345));
}

TEST_P(Eviction, PinsAreCountedAndHoldAgainstEveryRemovalButClear) {
  Driver driver(options(1));
  driver.insert({1});
  driver.call(Call::kPin, {{1, 1}});
  driver.call(Call::kUnpin, {{1}});
  EXPECT_THAT(driver.insert({2}).outcomes, ElementsAre(kRefused));
  EXPECT_THAT(driver.erase({1}), ElementsAre(kRefused));
  EXPECT_TRUE(driver.evict(1).keys.empty());
  driver.table.erase_if({});
  driver.table.expire(0);
  EXPECT_EQ(driver.table.size(), 1U);

  driver.table.clear();
  driver.insert({1});
  EXPECT_THAT(driver.erase({1}), ElementsAre(kFound));
}

TEST_P(Eviction, LfuCountsEveryOccurrence) {
  Driver driver(options(2, 1, Policy::kLfu));
  driver.insert({1, 2, 1, 1, 2});
  EXPECT_THAT(driver.find({1, 2}).scores, ElementsAre(3, 2));
  EXPECT_THAT(driver.insert({3}).outcomes, ElementsAre(kRefused));
  EXPECT_THAT(driver.insert({4, 4}).evicted.keys, ElementsAre(2));
}

TEST_P(Eviction, KeysThatKeepComingEnterAnLfuTableOnceTheyAreUsedAsOftenAsItsKeys) {
  for (const Policy policy : {Policy::kLfu, Policy::kEpochLfu}) {
    for (const std::size_t capacity : {std::size_t{1000}, kSampled}) {
      Driver driver(options(capacity, 1, policy));
      for (int use = 0; use < 5; ++use) driver.insert(sequence(0, capacity));
      const auto with_passers_by = [&](int call) {
        return driver.insert(joined(sequence(-10, 10), sequence(1'000'000 + 100 * call, 100)));
      };
      for (int call = 1; call < 5; ++call)
        EXPECT_THAT(with_passers_by(call).outcomes, Each(kRefused));
      const Reply<std::int32_t> fifth = with_passers_by(5);
      EXPECT_EQ(fifth.outcomes, joined(Outcomes(10, kInserted), Outcomes(100, kRefused)));
      EXPECT_THAT(driver.find(sequence(-10, 10)).scores, Each(5));
    }
  }
}

TEST_P(Eviction, RefusedUsesHalveWithTheOtherCounts) {
  Options lfu = options(1, 1, Policy::kLfu);
  lfu.lfu_half_life = 28;
  Driver driver(lfu);
  driver.insert(Keys(20, 1));
  driver.insert(Keys(8, 2));
  EXPECT_THAT(driver.insert({2}).evicted.scores, ElementsAre(8 / 2 + 1));
}

TEST_P(Eviction, ALargeTableThatIsMostlyPinnedStillSamplesColdKeys) {
  constexpr std::size_t kCapacity = (std::size_t{1} << 20) + 1;
  Driver driver(options(kCapacity, 1, Policy::kCustom));
  std::mt19937 random(1);
  Scores scores(kCapacity);
  for (Score& score : scores) score = random() % 1000;
  driver.call(Call::kLocateOrInsert, {sequence(0, kCapacity), {}, scores, true});
  std::set<Key> unpinned;
  Keys pinned;
  for (const Key key : sequence(0, kCapacity)) {
    random() % 20 == 0 ? void(unpinned.insert(key)) : pinned.push_back(key);
  }
  driver.call(Call::kPin, {pinned, {}, {}, true});

  // The larger batch leaves each sample so few rows that some are wholly pinned.
  Key next = kCapacity;
  for (const std::size_t n : {100, 10'000}) {
    const auto reply = driver.insert(sequence(next, n), Scores(n, 1000));
    next += static_cast<Key>(n);
    ASSERT_THAT(reply.outcomes, Each(kInserted));
    for (const Key key : reply.evicted.keys) {
      ASSERT_TRUE(unpinned.erase(key) == 1 || key >= static_cast<Key>(kCapacity)) << key;
    }
    const Scores& evicted = reply.evicted.scores;
    EXPECT_LT(std::accumulate(evicted.begin(), evicted.end(), Score{0}) / n, n == 100 ? 150 : 250);
  }
  EXPECT_EQ(driver.evict(kCapacity).keys.size(), kCapacity - pinned.size()) << "no mark is left";
}

TEST_P(Eviction, AHugeBatchPassesOverTheKeysThatWereUsedSinceTheLastScan) {
  constexpr std::size_t kBatch = 270'000;  // A GPU claims only more than 2^18 victims.
  constexpr std::size_t kCapacity = 13 * kBatch;
  Driver driver(options(kCapacity, 1));
  driver.call(Call::kLocateOrInsert, {sequence(0, kCapacity), {}, {}, true});
  const Scores first_scores = driver.insert(sequence(kCapacity, kBatch)).evicted.scores;

  Keys used;
  Keys unused;
  for (const Key key : sequence(kBatch, 3 * kBatch)) (key % 7 == 0 ? used : unused).push_back(key);
  driver.call(Call::kFindAndUpdate, {used, {}, {}, true});
  for (const std::size_t call : {0, 1}) {
    const auto evicted = driver.insert(sequence(kCapacity + (1 + call) * kBatch, kBatch)).evicted;
    const Key* coldest = &unused[call * kBatch];
    EXPECT_TRUE(evicted.keys == Keys(coldest, coldest + kBatch));
    EXPECT_TRUE(evicted.scores == first_scores);
  }
  EXPECT_THAT(driver.find(sequence(kCapacity, 3 * kBatch)).outcomes, Each(kFound));
}

TEST_P(Eviction, OldFavouritesLeaveAnLfuTableUnlessDecayIsOff) {
  for (const bool decays : {true, false}) {
    Options lfu = options(4, 1, Policy::kLfu);
    if (!decays) lfu.lfu_half_life = 0;
    Driver driver(lfu);
    for (int i = 0; i < 50; ++i) driver.insert(sequence(0, 4));
    for (int i = 0; i < 49; ++i) driver.insert(sequence(10, 4));
    EXPECT_EQ(driver.sorted_keys(), sequence(decays ? 10 : 0, 4));
  }
}

TEST_P(Eviction, AnEarlierEpochLeavesFirstHoweverOftenItWasUsed) {
  Driver driver(options(2, 1, Policy::kEpochLfu));
  driver.insert(Keys(50, 1));
  driver.table.set_epoch(1);
  driver.insert({2});
  EXPECT_THAT(driver.insert({3}).evicted.keys, ElementsAre(1));
}

TEST_P(Eviction, AnEpochBelongsToItsTableAndNotToAThread) {
  Driver first(options(4, 1, Policy::kEpochLru));
  Driver second(options(4, 1, Policy::kEpochLfu));
  first.table.set_epoch(7);
  second.table.set_epoch(9);
  std::thread([&] {
    EXPECT_EQ(first.insert({1}).scores[0] >> 32, 7U);
    EXPECT_EQ(second.insert({1}).scores[0] >> 32, 9U);
  }).join();
}

TEST_P(Eviction, WithoutEvictionTheFirstToComeGetTheRows) {
  Driver driver(options(3, 1, Policy::kNoEviction));
  driver.insert({1});
  EXPECT_THAT(driver.insert({9, 8, 7, 1}).outcomes,
              ElementsAre(kInserted, kInserted, kRefused, kFound));
}

TEST_P(Eviction, EvictTakesExactlyTheColdest) {
  Driver driver(options(kSampled, 1, Policy::kCustom));
  Scores scores(kSampled, ~Score{0});
  scores[7] = 0;
  scores[20000] = ~Score{0} - 1;
  scores[31999] = Score{1} << 63;
  driver.insert(sequence(0, kSampled), scores);
  const auto evicted = driver.evict(3);
  EXPECT_THAT(evicted.keys, UnorderedElementsAre(7, 20000, 31999));
  EXPECT_EQ(evicted.rows, rows_of(evicted.keys, 1));
  EXPECT_EQ(driver.table.size(), kSampled - 3);
}

}  // namespace
}  // namespace emberkv::testing

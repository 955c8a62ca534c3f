// Who leaves a full table, and who is kept out.
#include <thread>

#include "tests/support/driver.h"

namespace emberkv::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Ge;
using ::testing::UnorderedElementsAre;

/// Past the size up to which eviction is exact.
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

TEST_P(Eviction, SampledLruKeepsNearlyAllOfTheNewestKeys) {
  Driver driver(options(kSampled, 1));
  for (std::size_t first = 0; first < 3 * kSampled; first += 250)
    driver.insert(sequence(first, 250));
  const auto kept = driver.contains(sequence(2 * kSampled, kSampled));
  EXPECT_GE(std::count(kept.begin(), kept.end(), 1), kSampled * 975 / 1000);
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
  EXPECT_THAT(driver.insert({3, 3}).evicted.keys, ElementsAre(2));
}

TEST_P(Eviction, OldFavouritesLeaveAnLfuTableUnlessDecayIsOff) {
  for (const bool decays : {true, false}) {
    Options lfu = options(4, 1, Policy::kLfu);
    if (!decays) lfu.lfu_half_life = 0;
    Driver driver(lfu);
    for (int i = 0; i < 50; ++i) driver.insert(sequence(0, 4));
    for (int i = 0; i < 150; ++i) driver.insert(sequence(10, 4));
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

TEST_P(Eviction, ExpiryRemovesKeysOlderThanTheAge) {
  Driver driver(options(10));
  for (const Key key : {1, 2, 3, 4}) driver.insert({key});
  EXPECT_EQ(driver.count([&](auto* n, Stream on) { driver.table.expire(1, n, on); }), 2U);
  EXPECT_THAT(driver.sorted_keys(), ElementsAre(3, 4));
}

}  // namespace
}  // namespace emberkv::testing

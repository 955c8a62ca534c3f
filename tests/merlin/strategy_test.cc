// The five strategies: what their scores are, and which keys a full table gives up.
#include <chrono>
#include <thread>

#include "tests/merlin/client.h"

namespace emberkv::testing {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Ge;
using ::testing::Le;
using ::testing::Pair;

constexpr Score in_epoch(Score epoch, Score low) { return epoch << 32 | low; }

EMBERKV_SUITE(MerlinStrategy);

TEST_P(MerlinStrategy, LruEvictsTheKeysUsedLongestAgo) {
  LruClient client(device(), sized(8));
  client.insert({0, 1, 2, 3});
  client.insert({4, 5, 6, 7});
  client.insert({0, 1});
  client.find({2, 3});
  EXPECT_THAT(keys_in(client.insert_and_evict({8, 9})), ElementsAre(2, 3));
  EXPECT_THAT(keys_in(client.insert_and_evict({10, 11, 12, 13})), ElementsAre(4, 5, 6, 7));
}

TEST_P(MerlinStrategy, LruScoresAreNanoseconds) {
  LruClient client(device(), sized(8));
  client.insert({1});
  std::this_thread::sleep_for(std::chrono::milliseconds(3));
  client.insert({2});
  const Scores scores = client.scores_of({1, 2});
  EXPECT_GE(scores[1], scores[0] + 2'000'000);
}

TEST_P(MerlinStrategy, LruTakesScoresAsGivenAndThenGoesOn) {
  LruClient client(device(), sized(8));
  client.insert(sequence(0, 8), {8, 7, 6, 5, 4, 3, 2, 1}, true, true);
  EXPECT_THAT(client.insert_and_evict({7, 8, 9}), ElementsAre(Pair(5, 3), Pair(6, 2)));
}

TEST_P(MerlinStrategy, LruEvictsAKeyThatWasGivenALowScoreSinceTheLastEviction) {
  LruClient client(device(), sized(128));
  for (Key first = 0; first < 128; first += 16) client.insert(sequence(first, 16));
  EXPECT_THAT(keys_in(client.insert_and_evict({200})), ElementsAre(0));
  client.insert({100}, {1}, true, true);
  EXPECT_THAT(keys_in(client.insert_and_evict({201, 202})), ElementsAre(1, 100));
}

TEST_P(MerlinStrategy, LfuAddsUpWhatCallsGiveAndAlwaysAdmits) {
  Client<EvictStrategy::kLfu> client(device(), sized(8));
  client.insert(sequence(0, 8), sequence<Score>(10, 8));
  client.insert({0, 1, 0, 0}, {100, 200, 1, 1}, false);
  EXPECT_THAT(client.insert_and_evict({8, 9}, {1, 2}), ElementsAre(Pair(2, 12), Pair(3, 13)));
  EXPECT_THAT(client.scores_of({0, 1, 8, 9}), ElementsAre(112, 211, 1, 2));

  client.insert({20, 20}, {3, 4}, false);
  EXPECT_THAT(client.scores_of({20, 8}), ElementsAre(7, poison<Score>()));
}

TEST_P(MerlinStrategy, LfuNeverDecays) {
  Client<EvictStrategy::kLfu> client(device(), sized(8));
  for (int round = 0; round < 40; ++round) client.insert(sequence(0, 8), Scores(8, 1));
  EXPECT_THAT(client.scores_of(sequence(0, 8)), Each(40));
}

TEST_P(MerlinStrategy, LfuHandsBackARefusedKeyWithItsOwnCount) {
  Client<EvictStrategy::kLfu> client(device(), sized(8));
  EXPECT_THAT(client.insert_and_evict(sequence(0, 9), sequence<Score>(5, 9)),
              ElementsAre(Pair(0, 5)));
}

TEST_P(MerlinStrategy, EpochLruPutsTheEpochAboveTheTime) {
  LruClient timer(device(), sized(8));
  const auto now = [&] {
    timer.insert({0});
    return timer.scores_of({0})[0] >> 20 & 0xffffffff;
  };
  Client<EvictStrategy::kEpochLru> client(device(), sized(8));
  client.table->set_global_epoch(5);
  const Score before = now();
  client.insert(sequence(0, 6));
  EXPECT_THAT(client.scores_of({0, 5}),
              Each(AllOf(Ge(in_epoch(5, before)), Le(in_epoch(5, now())))));

  client.table->set_global_epoch(4);
  client.insert({6, 7});
  client.table->set_global_epoch(6);
  EXPECT_THAT(keys_in(client.insert_and_evict({8, 9})), ElementsAre(6, 7));
}

TEST_P(MerlinStrategy, EpochLfuPutsTheEpochAboveACountThatSaturates) {
  Client<EvictStrategy::kEpochLfu> client(device(), sized(8));
  client.table->set_global_epoch(1);
  client.insert(sequence(0, 8), {0xfffffffe, 1, 2, 30, 40, 50, 60, 70});
  client.table->set_global_epoch(2);
  client.insert({0, 1}, {5, 5});
  EXPECT_THAT(client.insert_and_evict({8}, {1}), ElementsAre(Pair(2, in_epoch(1, 2))));
  EXPECT_THAT(client.scores_of({0, 1, 8}),
              ElementsAre(in_epoch(2, 0xffffffff), in_epoch(2, 6), in_epoch(2, 1)));
}

template <class S>
void expect_lowest_scores_to_lose(Device device) {
  constexpr S kTop = std::numeric_limits<S>::max();
  Client<EvictStrategy::kCustomized, S> client(device, sized(8));
  client.insert(sequence(0, 8), sequence<S>(10, 8));
  EXPECT_THAT(client.insert_and_evict({0, 8, 9}, {kTop, 3, 50}),
              ElementsAre(Pair(1, 11), Pair(8, 3)));
  EXPECT_THAT(client.scores_of({0, 1, 9}), ElementsAre(kTop, poison<S>(), 50));
  EXPECT_EQ(client.contents().at(0), kTop);
}

TEST_P(MerlinStrategy, CustomizedEvictsOrRefusesTheLowestScores) {
  expect_lowest_scores_to_lose<std::uint64_t>(device());
  expect_lowest_scores_to_lose<std::uint32_t>(device());
}

TEST_P(MerlinStrategy, AssignValuesLeavesScoresAlone) {
  LruClient client(device(), sized(8));
  client.insert({1, 2});
  const Scores before = client.scores_of({1, 2});
  LruClient::Arguments a(client, {1, 3});
  a.rows.write({7, 7, 7, 8, 8, 8});
  client.table->assign_values(a.n, a.keys.data(), a.rows.data(), client.stream.get());
  EXPECT_EQ(client.scores_of({1, 2}), before);
  EXPECT_THAT(client.find({1}), Each(7));

  client.table->assign(a.n, a.keys.data(), nullptr, client.stream.get());
  EXPECT_GT(client.scores_of({1})[0], before[0]);
  EXPECT_EQ(client.table->size(), 2);
}

TEST_P(MerlinStrategy, AnIgnoredAccumulationLeavesTheScoreAlone) {
  const Keys keys = {1, 2, 3, 4};
  const Flags flags = {1, 0, 1, 0};
  const Rows ones(keys.size() * kDim, 1);

  Client<EvictStrategy::kLfu> lfu(device(), sized(8));
  lfu.insert({1, 2}, {10, 20});
  lfu.accumulate(keys, ones, flags, {1, 2, 3, 4});
  EXPECT_THAT(lfu.scores_of(keys), ElementsAre(11, 20, poison<Score>(), 4));
  EXPECT_EQ(lfu.find({1})[0], rows_of({1}, kDim)[0] + 1);
  EXPECT_EQ(lfu.find({2}), rows_of({2}, kDim));

  LruClient lru(device(), sized(8));
  lru.insert({1, 2});
  const Score before = lru.scores_of({2})[0];
  lru.accumulate(keys, ones, flags);
  EXPECT_THAT(lru.scores_of({1, 2, 4}), ElementsAre(Ge(before + 1), before, Ge(before + 1)));
}

TEST_P(MerlinStrategy, ScoresAndEpochMustSuitTheStrategy) {
  LruClient lru(device(), sized(8));
  EXPECT_THAT([&] { lru.insert({1}, {1}); }, throws<MerlinException>("take no scores"));
  CustomClient custom(device(), sized(8));
  EXPECT_THAT([&] { custom.insert({1}); }, throws<MerlinException>("needs scores"));
  custom.insert({});
  Client<EvictStrategy::kEpochLru> epochs(device(), sized(8));
  EXPECT_THAT([&] { epochs.insert({1}); }, throws<MerlinException>("set_global_epoch"));
  EXPECT_TRUE(lru.table->empty() && custom.table->empty() && epochs.table->empty());
}

}  // namespace
}  // namespace emberkv::testing

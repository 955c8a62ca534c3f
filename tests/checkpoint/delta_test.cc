// Chains of deltas, and the replicas that follow them.
#include "tests/checkpoint/support.h"

namespace emberkv::testing {
namespace {

EMBERKV_SUITE(Deltas);

TEST_P(Deltas, ReplicasOfEveryKindEqualTheTrainer) {
  for (const Policy policy : kPolicies) {
    SCOPED_TRACE(static_cast<int>(policy));
    Options growing = tracking(options(50, 3, policy));
    growing.max_capacity = 250;
    growing.lfu_half_life = 1;
    Table trainer(growing);
    churn(trainer, 1, 3, 700);
    Disk disk;
    disk.save(trainer.table, "/0");
    Table by_row(disk.load("/0"));
    std::deque<Table> halves;
    for (const std::uint32_t i : {0, 1}) halves.emplace_back(disk.load("/0", {{i, 2}}, {{}, 250}));

    for (unsigned n = 1; n <= 10; ++n) {
      if (n == 6) trainer.table.clear(trainer.stream.get());
      churn(trainer, 1 + n, n == 3 ? 0 : 14, 700);
      const std::string path = "/" + std::to_string(n);
      if (n % 2 == 0) {
        disk.save_delta(trainer.table, path);
      } else {
        disk.start_save(trainer.table, path, core::Kind::kDelta).wait();
      }
      for (Table* replica : {&by_row, &halves[0], &halves[1]}) disk.load_into(replica->table, path);
      ASSERT_TRUE(by_row.contents() == trainer.contents());
      auto together = by_key(halves[0]);
      together.merge(by_key(halves[1]));
      ASSERT_EQ(together, by_key(trainer));
    }
    EXPECT_EQ(churn(by_row, 99, 20, 700), churn(trainer, 99, 20, 700));
  }
}

TEST_P(Deltas, TheirSizeFollowsTheChangeEvenAcrossAHalving) {
  Options counting = tracking(options(5000, 4, Policy::kLfu));
  counting.lfu_half_life = 4;
  Table trainer(counting);
  for (int i = 0; i < 3; ++i) put(trainer, sequence(0, 5000));
  Disk disk;
  disk.save(trainer.table, "/0", {});
  Table replica(disk.load("/0"));

  trainer.call(Call::kFindAndUpdate, {Keys(6000, 1)});
  ASSERT_EQ(trainer.find({4999}).scores, Scores{1}) << "the counts have halved";
  put(trainer, {2, 3}, 1);
  trainer.erase({4, 5, 6});
  disk.save_delta(trainer.table, "/1");
  const CheckpointInfo delta = disk.verify("/1");
  EXPECT_EQ(delta.tables[0].entries, 3U);
  EXPECT_EQ(delta.tables[0].erased, 3U);
  EXPECT_LT(delta.bytes, 2000U);
  disk.load_into(replica.table, "/1");
  EXPECT_TRUE(replica.contents() == trainer.contents());
}

TEST_P(Deltas, SeeWritesThroughAddressesAndGraphs) {
  Table trainer(tracking(options(100)));
  put(trainer, sequence(0, 100));
  Disk disk;
  disk.save(trainer.table, "/0");
  const std::int32_t value = 42;
  copy_bytes(device(), trainer.find({7}).addresses[0] + 3, &value, sizeof(value));
  trainer.through_graphs = device() == Device::kGpu;
  put(trainer, {8}, 1);
  disk.save_delta(trainer.table, "/1");

  EXPECT_EQ(disk.verify("/1").tables[0].entries, 2U);
  Table replica(disk.load("/0"));
  disk.load_into(replica.table, "/1");
  EXPECT_TRUE(replica.contents() == trainer.contents());
}

TEST_P(Deltas, AGapARepeatOrAnotherChainIsRefused) {
  Table trainer(tracking(options(100)));
  Disk disk;
  disk.save(trainer.table, "/other");
  disk.save(trainer.table, "/0");
  for (const char* path : {"/1", "/2"}) {
    put(trainer, {path[1]});
    disk.save_delta(trainer.table, path);
  }
  Table fork(disk.load("/0"));
  disk.save_delta(fork.table, "/fork");

  Table replica(options(100));
  const auto applying = [&](const char* path) {
    return [&disk, &replica, path] { disk.load_into(replica.table, path); };
  };
  EXPECT_THAT([&] { disk.load("/1"); }, refuses("full checkpoint"));
  EXPECT_THAT(applying("/1"), refuses("has not been saved or loaded"));
  applying("/other")();
  EXPECT_THAT(applying("/1"), refuses("another chain"));
  applying("/0")();
  EXPECT_THAT(applying("/2"), refuses("needs delta 1 first"));
  applying("/fork")();
  EXPECT_THAT(applying("/1"), refuses("already at delta 1"));
  EXPECT_THAT(applying("/2"), refuses("follows another delta 1"));
  EXPECT_EQ(replica.table.size(), 0U);

  applying("/0")();
  put(replica, {5});
  replica.erase({5});
  EXPECT_THAT(applying("/1"), refuses("keys have entered or left"));
  disk.load_into(replica.table, "/0", {{}, true});
  EXPECT_THAT(applying("/1"), refuses("merged"));
}

TEST_P(Deltas, NeedTrackingAParentAndAPathOfTheirOwn) {
  Disk disk;
  Table untracked(options(10));
  disk.save(untracked.table, "/other");
  EXPECT_THAT([&] { disk.save_delta(untracked.table, "/1"); }, throws("track_changes"));

  Table trainer(tracking(options(10)));
  EXPECT_THAT([&] { disk.save_delta(trainer.table, "/1"); }, throws("needs a full save"));
  disk.save(trainer.table, "/0");
  disk.save_delta(trainer.table, "/1");
  for (const char* path : {"/0", "/1", "/other"}) {
    EXPECT_THAT([&] { disk.save_delta(trainer.table, path); }, refuses("a path of its own"));
  }
  disk.save(trainer.table, "/0");
  disk.save_delta(trainer.table, "/1");  // That one's chain has ended.
  EXPECT_EQ(disk.verify("/1").parent, disk.verify("/0").id);
}

TEST_P(Deltas, ATableThatLoadedAChainGoesOnWithIt) {
  for (const std::size_t capacity : {150, 200, 400}) {  // The first loads by key.
    Table first(tracking(options(200)));
    churn(first, 1, 10, 140);
    Disk disk;
    disk.save(first.table, "/0");
    churn(first, 2, 10, 140);
    disk.save_delta(first.table, "/1");

    Table resumed(disk.load("/0", {}, {{}, capacity}));
    disk.load_into(resumed.table, "/1");
    churn(resumed, 3, 30, 190);
    disk.save_delta(resumed.table, "/2");
    Table replica(disk.load("/0"));
    for (const char* path : {"/1", "/2"}) disk.load_into(replica.table, path);
    EXPECT_EQ(by_key(replica), by_key(resumed));
  }
}

TEST_P(Deltas, ATableThatWasWrittenBetweenTwoFollowsTheChainButCannotAddToIt) {
  Table trainer(tracking(options(10)));
  put(trainer, {1, 2});
  Disk disk;
  disk.save(trainer.table, "/0");
  for (const char* path : {"/1", "/2"}) disk.save_delta(trainer.table, path);

  Table replica(disk.load("/0"));
  put(replica, {1}, 1);  // No delta would hold this row.
  for (const char* path : {"/1", "/2"}) {
    disk.load_into(replica.table, path);
    EXPECT_THAT([&] { disk.save_delta(replica.table, "/next"); }, throws("was changed"));
  }
  disk.load_into(replica.table, "/0");
  disk.save_delta(replica.table, "/next");
}

TEST_P(Deltas, OneThatDoesNotFitChangesNothing) {
  Table trainer(tracking(options(100)));
  put(trainer, sequence(0, 50));
  Disk disk;
  disk.save(trainer.table, "/0");
  Table replica(disk.load("/0", {}, {{}, 50}));
  trainer.erase(sequence(0, 20));
  put(trainer, sequence(40, 30));
  disk.save_delta(trainer.table, "/1");
  disk.load_into(replica.table, "/1");
  put(trainer, {1000});
  disk.save_delta(trainer.table, "/2");
  EXPECT_THAT([&] { disk.load_into(replica.table, "/2"); }, refuses("room for 51 keys"));
  EXPECT_EQ(replica.sorted_keys(), sequence(20, 50));
}

TEST_P(Deltas, RanksSaveThemTogether) {
  std::deque<Table> ranks;
  for (int r = 0; r < 3; ++r) ranks.emplace_back(tracking(options(60)));
  const auto train = [&](std::size_t first) {
    std::vector<Keys> owned(3);
    for (const Key key : sequence(first, 120)) owned[owner_of(key, 3)].push_back(key);
    for (int r = 0; r < 3; ++r) put(ranks[r], owned[r], first);
  };
  train(0);
  Disk disk;
  disk.save_in_parallel(ranks, "/0");
  train(100);
  disk.save_in_parallel(ranks, "/1", core::Kind::kDelta);

  Table all(disk.load("/0"));
  Table one(disk.load("/0", {{2, 3}}));
  for (Table* replica : {&all, &one}) disk.load_into(replica->table, "/1");
  EXPECT_TRUE(one.contents() == ranks[2].contents());
  std::map<Key, Entry> expected;
  for (Table& rank : ranks) expected.merge(by_key(rank));
  EXPECT_EQ(by_key(all), expected);
}

TEST_P(Deltas, SharesOfAFullTableHaveRoomForTheKeysThatCome) {
  Table trainer(tracking(options(2000)));
  put(trainer, sequence(0, 2000));
  Disk disk;
  disk.save(trainer.table, "/0");
  std::deque<Table> quarters;
  for (const std::uint32_t i : {0, 1, 2, 3}) quarters.emplace_back(disk.load("/0", {{i, 4}}));
  for (std::size_t n = 1; n <= 5; ++n) {
    const std::string path = "/" + std::to_string(n);
    put(trainer, sequence(2000 * n, 1000));
    disk.save_delta(trainer.table, path);
    std::size_t keys = 0;
    for (Table& quarter : quarters) {
      disk.load_into(quarter.table, path);
      keys += quarter.table.size();
    }
    EXPECT_EQ(keys, 2000U);
  }
}

}  // namespace
}  // namespace emberkv::testing

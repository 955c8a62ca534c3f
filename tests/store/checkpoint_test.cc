// Checkpoints of tables that have a store.
#include "tests/store/support.h"

namespace emberkv::testing {
namespace {

EMBERKV_SUITE(SavedWithStore);

TEST_P(SavedWithStore, LoadsWholeWithAnotherStoreOrWithNone) {
  for (const Policy policy : kPolicies) {
    Disk disk;
    Options made = over_a_map(options(20, 4, policy));
    made.track_age = true;
    made.lfu_half_life = 0;
    Table saved(made);
    churn(saved, 1, 60, 500);
    ASSERT_GT(saved.table.size(), 100U);
    disk.save(saved.table, "full");
    EXPECT_TRUE(disk.verify("full").tables[0].had_store);

    Table stored(disk.load("full", {}, with_store(std::make_shared<MapStore>())));
    Table grown(disk.load("full"));
    EXPECT_EQ(stored.table.capacity(), 20U);
    for (Table* table : {&saved, &stored, &grown}) churn(*table, 2, 60, 900);
    EXPECT_EQ(everything_in(stored), everything_in(saved));
    EXPECT_EQ(everything_in(grown), everything_in(saved));
  }
}

TEST_P(SavedWithStore, TakesTheCheckpointOfALargerTable) {
  Disk disk;
  Table large(options(1000));
  churn(large, 1, 60, 900);
  disk.save(large.table, "full");
  Table small(over_a_map(options(10)));
  put(small, sequence(5000, 100));
  disk.load_into(small.table, "full");
  EXPECT_EQ(everything_in(small), everything_in(large));
}

TEST_P(SavedWithStore, NoLaterRowLeaksFromTheOldStore) {
  Disk disk;
  const auto store = std::make_shared<MapStore>();
  std::map<Key, Entry> at_the_save;
  {
    Table first(over(store, options(20)));
    churn(first, 1, 60, 500);
    disk.save(first.table, "full");
    at_the_save = everything_in(first);
    churn(first, 2, 60, 900);
    everything_in(first);
  }
  Table resumed(disk.load("full", {}, with_store(store)));
  EXPECT_EQ(everything_in(resumed), at_the_save);
}

TEST_P(SavedWithStore, DeltasHaveWhatHasChangedAndLeftWhereverItWas) {
  Disk disk;
  Table saved(tracking(over_a_map(options(20))));
  put(saved, sequence(1000, 500));
  churn(saved, 1, 30, 500);
  disk.save(saved.table, "full");
  Table stored(disk.load("full", {}, with_store(std::make_shared<MapStore>())));
  Table grown(disk.load("full"));
  for (unsigned round = 0; round < 4; ++round) {
    churn(saved, 10 + round, 10, 500);
    saved.find(sequence(1000, 500));
    saved.erase({1000 + round});
    const std::string name = "delta" + std::to_string(round);
    disk.save_delta(saved.table, name);
    EXPECT_LT(disk.verify(name).tables[0].entries, 500U);
    for (Table* table : {&stored, &grown}) {
      disk.load_into(table->table, name);
      EXPECT_EQ(everything_in(*table), everything_in(saved));
    }
  }
  saved.table.clear();
  EXPECT_THAT([&] { disk.save_delta(saved.table, "next"); }, throws("needs a full save first"));
}

TEST_P(SavedWithStore, AFailedScanLeavesTheOldCheckpoint) {
  Disk disk;
  const auto store = std::make_shared<MapStore>();
  Table table(over(store, options(10)));
  put(table, sequence(0, 100));
  disk.save(table.table, "full");
  put(table, sequence(100, 100));
  store->reads_fail = true;
  EXPECT_THROW(disk.save(table.table, "full"), StoreIsDown);
  EXPECT_EQ(disk.verify("full").tables[0].size, 100U);
  store->reads_fail = false;
  disk.start_save(table.table, "full").wait();
  EXPECT_EQ(disk.verify("full").tables[0].size, 200U);
}

}  // namespace
}  // namespace emberkv::testing

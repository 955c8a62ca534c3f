// A table over a store acts as one with room for everything.
#include <future>
#include <random>

#include "src/store/write_queue.h"
#include "tests/store/support.h"
#include "tests/support/threads.h"

namespace emberkv::testing {
namespace {

constexpr std::size_t kUniverse = 600;

Input<std::int32_t> random_input(std::mt19937& random, const Options& options, Call call) {
  Input<std::int32_t> input;
  input.keys.resize(random() % 8 == 0 ? random() % 400 : random() % 30);
  for (Key& key : input.keys) key = static_cast<Key>(random() % kUniverse) - 100;
  input.rows = rows_of(input.keys, options.dim, random());
  const bool has_scores = call != Call::kFind && call != Call::kLocate && call != Call::kErase &&
                          call != Call::kPin && call != Call::kUnpin;
  for (std::size_t i = 0; i < input.keys.size(); ++i) {
    input.accumulate.push_back(random() % 2);
    if (options.policy == Policy::kCustom && has_scores) input.scores.push_back(random() % 1000);
  }
  return input;
}

void compare_batch_call(std::mt19937& random, const Options& options, Table& small, Table& roomy) {
  const Call call = kBatchCalls[random() % kBatchCalls.size()];
  if (call == Call::kAssignScores && options.policy != Policy::kCustom) return;
  const Input<std::int32_t> input = random_input(random, options, call);
  if (random() % 3 == 0) small.prefetch(random() % 2 == 0 ? input.keys : sequence(0, 200));
  const auto ours = small.call(call, input);
  const auto theirs = roomy.call(call, input);
  ASSERT_EQ(ours.outcomes, theirs.outcomes) << static_cast<int>(call);
  ASSERT_EQ(ours.rows, theirs.rows);
  ASSERT_EQ(ours.scores, theirs.scores);
  ASSERT_TRUE(ours.evicted.keys.empty());
}

void compare_whole_call(std::mt19937& random, const Options& options, Table& small, Table& roomy) {
  Filter filter;
  filter.key_mask = 7;
  filter.key_pattern = static_cast<Key>(random() % 8);
  const auto choice = random() % 20;
  const auto number = static_cast<std::uint32_t>(random() % 6);
  const auto run = [&](Table& table) {
    return table.count([&](std::size_t* count, Stream on) {
      table.table.count_if(filter, count, on);
      if (choice == 0) table.table.clear(on);
      if (choice >= 1 && choice < 4) table.table.erase_if(filter, count, on);
      if (choice >= 4 && choice < 8 && options.track_age) table.table.expire(number, count, on);
      if (choice >= 8 && options.track_age) table.table.set_epoch(number, on);
    });
  };
  ASSERT_EQ(run(small), run(roomy)) << choice;
  ASSERT_EQ(small.table.size(), roomy.table.size());
  if (random() % 2 == 0) {
    ASSERT_EQ(everything_in(small), everything_in(roomy));
  }
}

void compare_with_roomy_table(Options options, unsigned seed) {
  options.lfu_half_life = 0;  // It is in units of the capacity.
  Table small(over_a_map(options));
  options.capacity = options.max_capacity = kUniverse;
  Table roomy(options);
  std::mt19937 random(seed);
  for (int call = 0; call < 300 && !::testing::Test::HasFailure(); ++call) {
    SCOPED_TRACE(call);
    (random() % 12 == 0 ? compare_whole_call : compare_batch_call)(random, options, small, roomy);
  }
  EXPECT_EQ(everything_in(small), everything_in(roomy));
  EXPECT_GT(small.table.statistics().store.hits, 0U);
  EXPECT_EQ(small.table.statistics().refusals, 0U);
}

EMBERKV_SUITE(TableOverStore);

TEST_P(TableOverStore, GivesTheResultsOfATableWithRoomForEverything) {
  for (const Policy policy : kPolicies) {
    for (const std::size_t capacity : {1, 50}) {
      SCOPED_TRACE(std::to_string(static_cast<int>(policy)) + " " + std::to_string(capacity));
      Options made = options(capacity, 3, policy);
      made.track_age = capacity > 1;
      compare_with_roomy_table(made, capacity + static_cast<int>(policy));
    }
  }
}

TEST_P(TableOverStore, DoesSoWhileItGrowsAndWithAHostTier) {
  Options made = options(5);
  made.max_capacity = 100;
  compare_with_roomy_table(made, 1);
  made.hbm_budget = 320;  // Twenty rows.
  compare_with_roomy_table(made, 2);
}

TEST_P(TableOverStore, HalvesTheCountsOfStoredKeysToo) {
  Options made = over_a_map(options(10, 4, Policy::kLfu));
  made.lfu_half_life = 100;
  Table table(made);
  put(table, Keys(64, -1));
  put(table, sequence(0, 10));
  ASSERT_EQ(table.table.statistics().store.size, 1U);
  for (int call = 0; call < 250; ++call) put(table, sequence(0, 10));
  EXPECT_EQ(table.find({-1}).scores, Scores{16});
}

TEST_P(TableOverStore, DatesStoredKeysWhenTheEpochsBecomeUnixTime) {
  Options made = over_a_map(options(10));
  made.track_age = true;
  Table table(made);
  for (std::size_t first = 0; first < 100; first += 10) put(table, sequence(first, 10));
  const auto expired_at = [&](std::uint32_t time) {
    table.table.set_epoch(time);
    return table.count([&](std::size_t* count, Stream on) { table.table.expire(60, count, on); });
  };
  EXPECT_EQ(expired_at(1'800'000'000), 0U);
  EXPECT_EQ(expired_at(1'800'000'061), 100U);
}

TEST_P(TableOverStore, WritesOnlyWhatHasChangedAndReadsNothingForResidentKeys) {
  Table table(over_a_map(options(10)));
  for (std::size_t first = 0; first < 100; first += 10) put(table, sequence(first, 10));
  for (std::size_t first = 0; first < 100; first += 10) table.find(sequence(first, 10));
  const StoreStatistics counts = table.table.statistics().store;
  EXPECT_EQ(std::tuple(counts.size, counts.hits, counts.writes), std::tuple(90U, 100U, 100U));
  put(table, sequence(90, 10));
  EXPECT_EQ(table.table.statistics().store.reads, counts.reads);
}

TEST_P(TableOverStore, APrefetchLeavesNothingToReadAndNeverGivesAnOldRow) {
  const auto store = std::make_shared<MapStore>();
  Table table(over(store, options(10)));
  for (std::size_t first = 0; first < 100; first += 10) put(table, sequence(first, 10));
  everything_in(table);  // The queue is now empty.
  store->keys_read = 0;
  table.prefetch(sequence(0, 10));
  while (store->keys_read < 10) std::this_thread::yield();
  store->reads_fail = true;
  put(table, sequence(0, 10), 1);
  store->reads_fail = false;
  put(table, sequence(10, 10));
  EXPECT_EQ(table.find(sequence(0, 10)).rows, rows_of(sequence(0, 10), 4, 1));
}

TEST_P(TableOverStore, GoesOnWhileWritesStallUntilItsQueueIsFull) {
  constexpr std::size_t kDim = 1 << 16;
  constexpr std::size_t kQueued = detail::WriteQueue::kMostBytes / (kDim * 4);
  const auto store = std::make_shared<MapStore>();
  HashTable<float> table(over(store, options(8, kDim)));
  const auto use = [&](std::size_t first, std::size_t last) {
    for (; first < last; first += 8) {
      const Array<Key> keys(device(), sequence(first, 8));
      table.find_or_insert({keys.data(), 8}, Results<float>{});
      table.size();
    }
  };
  store->stall_writes(true);
  use(0, kQueued - 8);
  auto rest = std::async(std::launch::async, use, kQueued - 8, kQueued + 64);
  EXPECT_EQ(rest.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  store->stall_writes(false);
  rest.get();
  EXPECT_EQ(table.size(), kQueued + 64);
}

TEST_P(TableOverStore, LosesNothingToAStoreThatFailsNowAndThen) {
  const auto store = std::make_shared<MapStore>();
  Table small(over(store, options(20)));
  Table roomy(options(kUniverse));
  std::mt19937 random(3);
  int failures = 0;
  const auto with_retries = [&](const auto& call) {
    for (;;) {
      try {
        return call();
      } catch (const StoreIsDown&) {
        store->reads_fail = store->writes_fail = false;
        ++failures;
      }
    }
  };
  for (int i = 0; i < 400; ++i) {
    (random() % 2 == 0 ? store->reads_fail : store->writes_fail) = random() % 5 == 0;
    const Call call = kBatchCalls[random() % kBatchCalls.size()];
    if (call == Call::kAssignScores) continue;
    const auto input = random_input(random, options(20), call);
    if (i % 3 == 0) small.prefetch(input.keys);
    const auto ours = with_retries([&] { return small.call(call, input); });
    const auto theirs = roomy.call(call, input);
    ASSERT_EQ(ours.outcomes, theirs.outcomes);
    ASSERT_EQ(ours.rows, theirs.rows);
  }
  EXPECT_GT(failures, 20);
  EXPECT_EQ(with_retries([&] { return everything_in(small); }), everything_in(roomy));
}

TEST_P(TableOverStore, ServesSeveralThreads) {
  const std::shared_ptr<detail::TableCore> core =
      detail::TableCore::make(over_a_map(options(30)), {4, 4, ElementType::kInt32});
  on_threads(3, [&](int t) {
    Table table{HashTable<std::int32_t>(core)};
    for (std::uint64_t round = 0; round < 40; ++round) {
      const Keys keys = sequence(t * std::size_t{1000} + round % 5 * 20, 20);
      table.prefetch(keys);
      if (round >= 5) {
        EXPECT_EQ(table.find(keys).rows, rows_of(keys, 4, round - 5));
      }
      put(table, keys, round);
    }
  });
  EXPECT_EQ(core->statistics(nullptr).size, 300U);
}

TEST_P(TableOverStore, NoticesAStoreThatHasLostOrChangedAKey) {
  const auto store = std::make_shared<MapStore>();
  Table table(over(store, options(10)));
  for (std::size_t first = 0; first < 30; first += 10) put(table, sequence(first, 10));
  everything_in(table);
  store->put({2}, {store->get({2})[0] + "x"});
  EXPECT_THAT([&] { table.find({2}); }, throws<StoreError>("changed the length"));
  store->erase({2});
  EXPECT_THAT([&] { everything_in(table); }, throws<StoreError>("30 keys, but its scan gave 29"));
}

TEST_P(TableOverStore, RefusesAStoreThatIsInUseOrHoldsOtherKeys) {
  const auto store = std::make_shared<MapStore>();
  const auto make = [&] { return Table(over(store, options(10))); };
  {
    Table first = make();
    EXPECT_THAT(make, throws<StoreError>("in use"));
    put(first, sequence(0, 30));
    everything_in(first);
  }
  EXPECT_THAT(make, throws<StoreError>("this table did not write"));
  EXPECT_EQ(store->size(), 30U);
  store->clear();
  EXPECT_EQ(make().table.size(), 0U);
}

TEST_P(TableOverStore, RefusesWhatWouldMissTheStoredKeys) {
  Table table(over_a_map(options(10)));
  EXPECT_THAT([&] { table.contents(); }, throws("export_all"));
  EXPECT_THAT([&] { table.evict(1); }, throws("erase_if"));
  put(table, sequence(0, 30));
  const auto write_meanwhile = [&] {
    table.table.export_all([&](Key, Score, const std::int32_t*) { put(table, {99}); });
  };
  EXPECT_THAT(write_meanwhile, throws<Error>("written to during its export"));
  if (device() == Device::kCpu) return;
  table.through_graphs = true;
  EXPECT_THAT([&] { table.find({1}); }, throws("a table with a store"));
}

}  // namespace
}  // namespace emberkv::testing

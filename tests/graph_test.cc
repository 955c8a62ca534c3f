// CUDA graphs. model_test.cc also runs every call under capture.
#include "tests/support/counting_allocator.h"
#include "tests/support/driver.h"

namespace emberkv::testing {
namespace {

using ::testing::Each;

using Graphs = OnGpu;

TEST_F(Graphs, EachReplayAdvancesTheClock) {
  Driver driver(options(100'000));
  Array<Key> keys(Device::kGpu, 1000);
  Array<std::int32_t> rows(Device::kGpu, 4000);
  const Graph graph(driver.stream, [&] {
    driver.table.find_or_insert({keys.data(), 1000}, rows.data(), {}, driver.stream.get());
  });
  for (std::size_t replay = 0; replay < 100; ++replay) {
    keys.write(sequence(replay * 1000, 1000));
    rows.write(rows_of(sequence(replay * 1000, 1000), 4));
    graph.replay();
  }
  const auto held = driver.contents();
  ASSERT_EQ(held.keys.size(), 100'000U);
  EXPECT_TRUE(held.rows == rows_of(held.keys, 4));
  for (const auto& [key, score] : held.score_by_key()) ASSERT_EQ(score, Score(1 + key / 1000));
}

TEST_F(Graphs, KeepTheirScratchWhenALargerBatchComes) {
  const auto allocator = std::make_shared<CountingAllocator>();
  Options counted = options(100'000, 1);
  counted.allocator = allocator;
  Driver driver(counted);
  const Array<Key> keys(Device::kGpu, Keys(10'000, 1));
  const Array<std::int32_t> ones(Device::kGpu, std::vector(10'000, 1));
  const Graph graph(driver.stream, [&] {
    driver.table.scatter_add({keys.data(), 10'000}, ones.data(), {}, driver.stream.get());
  });
  void* scratch = allocator->latest;

  driver.call(Call::kLocateOrInsert, {sequence(0, 100'000)});
  EXPECT_EQ(allocator->live.count(scratch), 1U);
  graph.replay();
  graph.replay();
  EXPECT_EQ(driver.find({1}).rows[0], 20'000);
}

TEST_F(Graphs, SeeTheKeysThatGrowthMadeRoomFor) {
  Options growing = options(4);
  growing.max_capacity = 10'000;
  Driver driver(growing);
  const Array<Key> keys(Device::kGpu, sequence(0, 5000));
  const Array<std::int32_t> rows(Device::kGpu, 20'000);
  const Array<std::size_t> count(Device::kGpu, 1);
  const Graph graph(driver.stream, [&] {
    driver.table.find({keys.data(), 5000}, rows.data(), {}, driver.stream.get());
    driver.table.count_if({}, count.data(), driver.stream.get());
    driver.table.clear(driver.stream.get());
  });
  driver.insert(sequence(0, 5000));
  graph.replay();
  EXPECT_EQ(rows.read(), rows_of(sequence(0, 5000), 4));
  EXPECT_EQ(count.value(), 5000U);
  EXPECT_THAT(driver.contains(sequence(0, 5000)), Each(0));
}

TEST_F(Graphs, CannotCaptureAWaitOrAnInsertThatMightGrow) {
  Options growing = options(4);
  growing.max_capacity = 8;
  Driver driver(growing);
  driver.through_graphs = true;
  EXPECT_THAT([&] { driver.insert({1}); }, throws("reserve(max_capacity()) first"));
  EXPECT_THAT([&] { driver.run([&](Stream on) { driver.table.size(on); }); }, throws("waits"));
  EXPECT_THAT([&] { driver.run([&](Stream on) { driver.table.reserve(8, on); }); },
              throws("growth"));
  driver.table.reserve(8);
  EXPECT_EQ(driver.table.size(), 0U);
  EXPECT_THAT(driver.insert({1}).outcomes, Each(kInserted));
}

}  // namespace
}  // namespace emberkv::testing

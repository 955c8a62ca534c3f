// Calls from many threads and streams act as if run one after another.
#include <atomic>
#include <deque>
#include <thread>

#include "tests/support/driver.h"

namespace emberkv::testing {
namespace {

using ::testing::Each;

void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int t = 0; t < count; ++t) threads.emplace_back(body, t);
  for (std::thread& thread : threads) thread.join();
}

EMBERKV_SUITE(Concurrency);

TEST_P(Concurrency, AReaderNeverSeesHalfAWrite) {
  constexpr std::size_t kKeys = 2000;
  constexpr std::size_t kDim = 256;
  HashTable<std::int32_t> table(options(kKeys, kDim));
  const Array<Key> keys(device(), sequence(0, kKeys));
  const Array<std::int32_t> ones(device(), std::vector(kKeys * kDim, 1));
  const Array<std::int32_t> twos(device(), std::vector(kKeys * kDim, 2));
  const Batch batch{keys.data(), kKeys, nullptr, true};
  table.insert_or_assign(batch, ones.data());

  std::atomic<int> readers = 2;
  on_threads(3, [&](int t) {
    const TestStream stream(device());
    while (t == 0 && readers > 0) {
      table.insert_or_assign(batch, twos.data(), {}, stream.get());
      table.insert_or_assign(batch, ones.data(), {}, stream.get());
    }
    if (t == 0) return;
    const Array<std::int32_t> rows(device(), kKeys * kDim);
    for (int i = 0; i < 15; ++i) {
      table.find(batch, rows.data(), {}, stream.get());
      stream.wait();
      const auto seen = rows.read();
      EXPECT_TRUE(seen == std::vector(seen.size(), 1) || seen == std::vector(seen.size(), 2));
    }
    --readers;
  });
}

TEST_P(Concurrency, WritersAndReadersOfAGrowingTableLoseNothing) {
  constexpr int kThreads = 8;
  constexpr int kRounds = 20;
  constexpr std::size_t kKeys = 500;
  Options growing = options(kKeys, 2);
  growing.max_capacity = kKeys * (kThreads * kRounds + 1);
  Driver driver(growing);
  auto& table = driver.table;
  driver.call(Call::kLocateOrInsert, {sequence(0, kKeys)});
  const Array<Key> shared_keys(device(), sequence(0, kKeys));
  const Array<std::int32_t> ones(device(), std::vector(kKeys * 2, 1));

  on_threads(kThreads, [&](int t) {
    const TestStream stream(device());
    Array<Key> keys(device(), kKeys);
    Array<std::int32_t> rows(device(), kKeys * 2);
    const Array<std::int32_t> found(device(), kKeys * 2);
    const Array<std::int32_t> counters(device(), kKeys * 2);
    const Array<std::size_t> count(device(), 1);
    for (int round = 0; round < kRounds; ++round) {
      const Keys own = sequence((1 + t * kRounds + round) * kKeys, kKeys);
      keys.write(own);
      rows.write(rows_of(own, 2));
      table.insert_or_assign({keys.data(), kKeys}, rows.data(), {}, stream.get());
      table.scatter_add({shared_keys.data(), kKeys}, ones.data(), {}, stream.get());
      table.find({keys.data(), kKeys}, found.data(), {}, stream.get());
      table.find({shared_keys.data(), kKeys}, counters.data(), {}, stream.get());
      if (round % 2 == 0) table.erase({keys.data(), kKeys}, nullptr, stream.get());
      table.count_if({}, count.data(), stream.get());
      stream.wait();
      EXPECT_EQ(found.read(), rows_of(own, 2));
      EXPECT_THAT(counters.read(), Each(counters.value()));
      EXPECT_EQ(count.value() % kKeys, 0U);
    }
  });
  EXPECT_THAT(driver.find(sequence(0, kKeys)).rows, Each(kThreads * kRounds));
  EXPECT_EQ(table.size(), kKeys * (1 + kThreads * kRounds / 2));
}

/// A table with key 1, whose every kernel is loaded: a first launch may wait for the device.
class Streams : public OnGpu {
 protected:
  struct Scene {
    Scene() {
      for (const Call call : kBatchCalls) driver.call(call, plain_input(sequence(0, 20'000)));
      driver.call(Call::kInsertOrAssign, {{1}, {10}});
      driver.call(Call::kScatterAdd, {{1}, {0}});
    }

    Driver<> driver{options(10, 1)};
    Array<Key> keys{Device::kGpu, Keys(20'000, 1)};
    Array<std::int32_t> rows{Device::kGpu, std::vector(20'000, 20)};
    Batch one{keys.data(), 1};
    std::atomic<bool> released = false;
  };
};

TEST_F(Streams, CallsReturnWhileTheirStreamIsStillBlocked) {
  Scene scene;
  auto& table = scene.driver.table;
  TestStream stream(Device::kGpu);
  stream.block_until([&] { return scene.released.load(); });
  for (const Batch batch : {scene.one, Batch{scene.keys.data(), scene.keys.size()}}) {
    table.find_or_insert(batch, scene.rows.data(), {}, stream.get());
    table.scatter_add(batch, scene.rows.data(), {}, stream.get());
    table.find(batch, scene.rows.data(), {}, stream.get());
    table.erase(batch, nullptr, stream.get());
  }
  EXPECT_TRUE(stream.busy());
  scene.released = true;
}

TEST_F(Streams, AReadWaitsForAnEarlierWriteOnAnotherStream) {
  Scene scene;
  const Array<std::int32_t> seen(Device::kGpu, 1);
  TestStream writer(Device::kGpu);
  const TestStream reader(Device::kGpu);
  writer.block_until([&] { return scene.released.load(); });
  scene.driver.table.assign(scene.one, scene.rows.data(), {}, writer.get());
  scene.driver.table.find(scene.one, seen.data(), {}, reader.get());
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  scene.released = true;
  reader.wait();
  EXPECT_EQ(seen.value(), 20);
}

TEST_F(Streams, AWriteWaitsForEarlierReadsOnMoreStreamsThanTheTableHasEvents) {
  Scene scene;
  const Array<std::int32_t> seen(Device::kGpu, 40);
  std::deque<TestStream> streams;
  for (std::size_t i = 0; i <= seen.size(); ++i) streams.emplace_back(Device::kGpu);
  streams[0].block_until([&] { return scene.released.load(); });
  for (std::size_t i = 0; i < seen.size(); ++i) {
    scene.driver.table.find(scene.one, seen.data() + i, {}, streams[i].get());
  }
  scene.driver.table.assign(scene.one, scene.rows.data(), {}, streams.back().get());
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  scene.released = true;
  streams.back().wait();
  EXPECT_THAT(seen.read(), Each(10));
}

TEST_F(Streams, AThreadThatWaitsForTheSizeHoldsUpNoOtherThreadsCalls) {
  Scene scene;
  auto& table = scene.driver.table;
  TestStream blocked(Device::kGpu);
  const TestStream other(Device::kGpu);
  const std::size_t size = table.size();
  blocked.block_until([&] { return scene.released.load(); });
  std::thread waiter([&] { EXPECT_EQ(table.size(blocked.get()), size); });
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  table.assign(scene.one, scene.rows.data(), {}, other.get());
  EXPECT_TRUE(blocked.busy());
  scene.released = true;
  waiter.join();
}

TEST_F(Streams, AStreamMayBeDestroyedBeforeTheTable) {
  Scene scene;
  scene.driver.table.assign(scene.one, scene.rows.data(), {}, TestStream(Device::kGpu).get());
  EXPECT_EQ(scene.driver.find({1}).rows[0], 20);
}

}  // namespace
}  // namespace emberkv::testing

// Calls from many threads and streams act as if run one after another.
#include <atomic>
#include <deque>
#include <optional>
#include <thread>

#include "emberkv/custom.h"
#include "tests/support/counting_allocator.h"
#include "tests/support/driver.h"
#include "tests/support/threads.h"

namespace emberkv::testing {
namespace {

using detail::Access;
using detail::TableLock;
using ::testing::Each;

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

TEST(TheLock, LetsAWriteGoBeforeLaterReadsAndSaves) {
  for (const auto& [held, later] :
       {std::pair(Access::kRead, Access::kRead), std::pair(Access::kRead, Access::kReadAlone),
        std::pair(Access::kSave, Access::kSave)}) {
    TableLock lock;
    bool written = false;
    std::optional<TableLock::Guard> first(std::in_place, lock, held);
    auto write = queue_up(lock, [&] {
      const TableLock::Guard guard(lock, Access::kWrite);
      written = true;
    });
    auto last = queue_up(lock, [&, access = later] {
      const TableLock::Guard guard(lock, access);
      EXPECT_TRUE(written);
    });
    first.reset();
    write.get();
    last.get();
  }
}

TEST(TheLock, KeepsEachKindOfHolderFromWhatItMustNotOverlap) {
  TableLock lock;
  int rows = 0;
  int scratch = 0;
  on_threads(4, [&](int t) {
    for (int i = 0; i < 2500; ++i) {
      const auto access = static_cast<Access>((i + t) % 5);
      const TableLock::Guard guard(lock, access);
      if (overlaps_nothing(access)) ++rows;
      if (access == Access::kWrite || access == Access::kReadAlone) ++scratch;
      const int seen = rows + (access == Access::kSave ? 0 : scratch);
      std::this_thread::yield();
      if (access == Access::kSave) const TableLock::Guard inner(lock, static_cast<Access>(i % 3));
      EXPECT_EQ(rows + (access == Access::kSave ? 0 : scratch), seen);
    }
  });
  EXPECT_EQ(rows, 4000);
  EXPECT_EQ(lock.writes(), 2000U);
  EXPECT_EQ(scratch, 4000);
}

/// Calls `callback`, if there is one, before it allocates.
struct CallingAllocator : CountingAllocator {
  void* allocate(MemoryKind kind, std::size_t bytes, Stream stream) override {
    if (callback) callback();
    return CountingAllocator::allocate(kind, bytes, stream);
  }

  std::function<void()> callback;
};

TEST_P(Concurrency, AnAllocatorThatUsesItsTableGetsAnError) {
  const auto allocator = std::make_shared<CallingAllocator>();
  Options growing = options(10);
  growing.max_capacity = 100;
  growing.allocator = allocator;
  HashTable<float> table(growing);
  allocator->callback = [&] { table.size(); };
  EXPECT_THAT([&] { table.reserve(100); }, throws<OutOfMemory>("one of its own calls"));
  EXPECT_EQ(table.capacity(), 10U);
}

/// A full CPU table, large enough that its passes use every thread.
class BusyTable : public ::testing::Test {
 protected:
  static constexpr std::size_t kKeys = 20'000;

  void fill(int threads) {
    Options made = options_for(Device::kCpu, kKeys, 1, Policy::kLru);
    made.max_capacity = 2 * kKeys;
    made.threads = threads;
    made.allocator = allocator_;
    table_ = std::make_unique<HashTable<int>>(made);
    table_->insert_or_assign(batch_, rows_.data());
  }

  const std::shared_ptr<CallingAllocator> allocator_ = std::make_shared<CallingAllocator>();
  const Keys keys_ = sequence(0, kKeys);
  const Batch batch_{keys_.data(), kKeys};
  const std::vector<int> rows_ = std::vector(kKeys, 1);
  std::unique_ptr<HashTable<int>> table_;
};

TEST_F(BusyTable, GivesAnErrorToAFunctionThatUsesItAndStaysSound) {
  for (const int threads : {1, 4}) {
    fill(threads);
    const auto picks = [&](Key key, Score, const int*) { return key % 999 != 5 || table_->size(); };
    const auto folds = [&](int, int) { return static_cast<int>(table_->size()); };
    const auto refused = throws<Error>("one of its own calls");
    std::size_t count = 0;
    EXPECT_THAT([&] { count_if(*table_, picks, &count); }, refused);
    EXPECT_THAT([&] { erase_if(*table_, picks); }, refused);
    EXPECT_THAT([&] { for_each(*table_, picks); }, refused);
    EXPECT_THAT([&] { scatter(*table_, batch_, rows_.data(), folds); }, refused);
    EXPECT_EQ(table_->size(), kKeys);
    table_->erase(batch_);
    EXPECT_EQ(table_->size(), 0U);
  }
}

TEST_F(BusyTable, GivesAnErrorToAChildForkedDuringACall) {
  using Pause = PausedCall::Pause;
  const auto read = [&](const Pause& pause) {
    std::size_t count = 0;
    const auto picks = [&](Key, Score, const int*) {
      pause();
      return true;
    };
    count_if(*table_, picks, &count);
  };
  const auto grow = [&](const Pause& pause) {
    allocator_->callback = pause;
    table_->reserve(2 * kKeys);
    allocator_->callback = nullptr;
  };
  for (const auto& call : std::vector<std::function<void(const Pause&)>>{read, grow}) {
    fill(4);
    {
      const PausedCall paused(call);
      in_child([&] {
        EXPECT_THAT([&] { table_->size(); }, throws<Error>("forked"));
        EXPECT_THAT([&] { table_->capacity(); }, throws<Error>("forked"));
        EXPECT_THAT([&] { table_->clear(); }, throws<Error>("forked"));
        table_.reset();
      });
    }
    EXPECT_EQ(table_->size(), kKeys);
  }
}

TEST_F(BusyTable, WorksInAChildForkedBetweenCalls) {
  fill(1);  // ThreadSanitizer does not let a child start threads.
  in_child([&] {
    EXPECT_EQ(table_->size(), kKeys);
    table_->erase(batch_);
    EXPECT_EQ(table_->size(), 0U);
    table_.reset();
  });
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

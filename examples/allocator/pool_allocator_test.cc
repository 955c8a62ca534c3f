#include "examples/allocator/pool_allocator.h"

#include <atomic>
#include <map>

#include "tests/support/driver.h"

namespace emberkv::testing {
namespace {

/// Keeps what it is given back, and hands it out again at once for the same size.
struct CachingPool final : example::FrameworkPool {
  explicit CachingPool(Device on) : device(on), own_stream(on) {}
  ~CachingPool() override {
    EXPECT_THAT(in_use, ::testing::IsEmpty());
    for (const auto& [bytes, block] : idle) free_on(device, block);
  }

  MemoryKind kind() const override {
    return device == Device::kGpu ? MemoryKind::kDevice : MemoryKind::kHost;
  }
  Stream stream() const override { return own_stream.get(); }

  void* take(std::size_t bytes) override {
    if (exhausted) return nullptr;
    const auto cached = idle.extract(bytes);
    void* block = cached.empty() ? allocate_on(device, bytes) : cached.mapped();
    in_use[block] = bytes;
    return block;
  }
  void give_back(void* block) noexcept override {
    const auto taken = in_use.extract(block);
    ASSERT_FALSE(taken.empty()) << "not a block of this pool";
    idle.emplace(taken.mapped(), block);
  }

  std::size_t bytes_in_use() const {
    std::size_t sum = 0;
    for (const auto& [block, bytes] : in_use) sum += bytes;
    return sum;
  }

  Device device;
  TestStream own_stream;
  std::map<void*, std::size_t> in_use;
  std::multimap<std::size_t, void*> idle;
  bool exhausted = false;
};

Options over(const std::shared_ptr<CachingPool>& pool) {
  Options options = options_for(pool->device, 10'000, 4, Policy::kLru);
  options.allocator = std::make_shared<example::PoolAllocator>(pool);
  return options;
}

EMBERKV_SUITE(Pool);

TEST_P(Pool, HoldsTheTablesMemory) {
  const auto pool = std::make_shared<CachingPool>(device());
  Driver driver(over(pool));
  driver.insert(sequence(0, 100));
  EXPECT_EQ(driver.find({7, 99}).rows, rows_of({7, 99}, 4));
  const Statistics statistics = driver.table.statistics();
  EXPECT_EQ(pool->bytes_in_use(),
            device() == Device::kGpu ? statistics.device_bytes : statistics.host_bytes);
}

TEST_P(Pool, GivesOneTablesBlocksToTheNext) {
  const auto pool = std::make_shared<CachingPool>(device());
  {
    Driver first(over(pool));
    first.insert(sequence(0, 100));
  }
  const std::size_t blocks = pool->idle.size();

  Driver next(over(pool));
  next.insert(sequence(100, 100));
  EXPECT_EQ(pool->idle.size() + pool->in_use.size(), blocks);
  EXPECT_EQ(next.sorted_keys(), sequence(100, 100));
}

TEST_P(Pool, RunningOutLosesNothing) {
  const auto pool = std::make_shared<CachingPool>(device());
  Driver driver(over(pool));
  driver.insert({1, 2});
  pool->exhausted = true;
  EXPECT_THAT([&] { driver.insert(sequence(0, 10'000)); }, throws<OutOfMemory>("cannot allocate"));
  pool->exhausted = false;
  EXPECT_EQ(driver.sorted_keys(), (Keys{1, 2}));
}

TEST(PoolOfDeviceMemory, LeavesOtherKindsToTheDefault) {
  struct EmptyPool : example::FrameworkPool {
    MemoryKind kind() const override { return MemoryKind::kDevice; }
    Stream stream() const override { return nullptr; }
    void* take(std::size_t /*bytes*/) override { return nullptr; }
    void give_back(void* /*block*/) noexcept override { ADD_FAILURE(); }
  };
  example::PoolAllocator allocator(std::make_shared<EmptyPool>());
  void* memory = allocator.allocate(MemoryKind::kHost, 64, nullptr);
  ASSERT_NE(memory, nullptr);
  allocator.deallocate(MemoryKind::kHost, memory, 64, nullptr);
}

using PoolStreams = OnGpu;

TEST_F(PoolStreams, ABlockWaitsForItsLastOwnerInBothDirections) {
  const auto pool = std::make_shared<CachingPool>(Device::kGpu);
  example::PoolAllocator allocator(pool);
  TestStream table_stream(Device::kGpu);
  pool->give_back(pool->take(64));  // So that no cudaMalloc comes while a stream is blocked.
  std::atomic<bool> released = false;

  pool->own_stream.block_until([&] { return released.load(); });
  void* block = allocator.allocate(MemoryKind::kDevice, 64, table_stream.get());
  EXPECT_TRUE(table_stream.busy());
  released = true;
  table_stream.wait();

  released = false;
  table_stream.block_until([&] { return released.load(); });
  allocator.deallocate(MemoryKind::kDevice, block, 64, table_stream.get());
  EXPECT_TRUE(pool->own_stream.busy());
  released = true;
  pool->own_stream.wait();
}

}  // namespace
}  // namespace emberkv::testing

// Bad arguments throw at once, name themselves and change nothing.
#include "tests/support/driver.h"

namespace emberkv::testing {
namespace {

EMBERKV_SUITE(Errors);

TEST_P(Errors, NameTheOptionThatIsWrong) {
  const auto making = [](const std::function<void(Options&)>& spoil) {
    return [spoil] {
      Options spoilt = options(10);
      spoil(spoilt);
      const HashTable<float> table(spoilt);
    };
  };
  EXPECT_THAT(making([](Options& o) { o.capacity = 0; }), throws("options.capacity is 0"));
  EXPECT_THAT(making([](Options& o) { o.capacity = kMaxCapacity + 1; }), throws("kMaxCapacity"));
  EXPECT_THAT(making([](Options& o) { o.max_capacity = 9; }), throws("options.max_capacity (9)"));
  EXPECT_THAT(making([](Options& o) { o.max_capacity = -1; }), throws("options.max_capacity is"));
  EXPECT_THAT(making([](Options& o) { o.dim = 0; }), throws("options.dim is 0"));
  EXPECT_THAT(making([](Options& o) { o.dim = std::size_t{1} << 62; }), throws("options.dim is"));
  EXPECT_THAT(making([](Options& o) { o.policy = Policy{99}; }), throws("options.policy"));
  EXPECT_THAT(making([](Options& o) { o.threads = -1; }), throws("options.threads"));
}

TEST_P(Errors, DoNotIncludeTheLongestRow) {
  Driver<std::int64_t> driver(options(1, kMaxRowBytes / 8));
  driver.call(Call::kInsertOrAssign, {{1}});
  EXPECT_TRUE(driver.find({1}).rows == rows_of<std::int64_t>({1}, kMaxRowBytes / 8));
}

TEST_P(Errors, NameTheBufferThatIsWrong) {
  Driver driver(options(10, 2));
  driver.insert({1, 2});
  const auto before = driver.contents();
  auto& table = driver.table;
  const Array<Key> keys(device(), Keys{1, 3, 0});
  const Array<std::int32_t> buffer(device(), 8);
  const Array<std::size_t> count(device(), 1);
  const Array<Key> out_keys(device(), 2);
  const Batch batch{keys.data(), 2};
  std::int32_t* rows = buffer.data();
  const auto* skewed = reinterpret_cast<const Key*>(reinterpret_cast<const char*>(keys.data()) + 4);
  Results<std::int32_t> uncounted;
  uncounted.missed.keys = out_keys.data();

  EXPECT_THAT([&] { table.erase({nullptr, 2}); }, throws("erase: batch.keys is null"));
  EXPECT_THAT([&] { table.erase({skewed, 2}); }, throws("batch.keys is not aligned to 8"));
  EXPECT_THAT([&] { table.erase({keys.data(), kMaxBatch + 1}); }, throws("batch.size is"));
  EXPECT_THAT([&] { table.insert_or_assign(batch, nullptr); }, throws("rows is null"));
  EXPECT_THAT([&] { table.find(batch, nullptr); }, throws("find: rows is null"));
  EXPECT_THAT([&] { table.find(batch, rows, uncounted); }, throws("results.missed.count is null"));
  EXPECT_THAT([&] { table.scatter_add(batch, nullptr); }, throws("deltas is null"));
  EXPECT_THAT([&] { table.contains(batch, nullptr); }, throws("found is null"));
  EXPECT_THAT([&] { table.accum_or_assign(batch, rows, nullptr); }, throws("accumulate is null"));
  EXPECT_THAT([&] { table.insert_and_evict(batch, rows, {}); }, throws("entries.count is null"));
  EXPECT_THAT([&] { table.evict(1, {count.data()}); }, throws("entries.keys is null"));
  EXPECT_THAT([&] { table.count_if({}, nullptr); }, throws("count is null"));
  EXPECT_THAT([&] { table.export_batch({~std::size_t{0}, 2}, {}); }, throws("page.first is"));
  EXPECT_THAT(
      [&] { table.insert_and_evict(batch, rows, {count.data(), out_keys.data(), rows + 3}); },
      throws("entries.rows overlaps rows"));
  EXPECT_THAT([&] { table.reserve(11); }, throws("more than max_capacity() (10)"));
  EXPECT_THAT([&] { table.workspace_bytes(-1); }, throws("kMaxBatch"));
  EXPECT_EQ(driver.contents(), before);
}

TEST_P(Errors, AreThrownForWhatThePolicyCannotHonour) {
  Driver lru(options(10));
  Driver custom(options(10, 4, Policy::kCustom));
  EXPECT_THAT([&] { lru.insert({1}, {5}); }, throws("only a table with Policy::kCustom"));
  EXPECT_THAT([&] { lru.table.set_epoch(1); }, throws("have epochs"));
  EXPECT_THAT([&] { custom.insert({1}); }, throws("batch.scores is null"));
  EXPECT_THAT([&] { custom.table.expire(1); }, throws("hold no age"));
}

TEST_P(Errors, AreThrownForAFilterThatCanMatchNothing) {
  Filter filter;
  filter.key_pattern = 1;
  EXPECT_THAT([&] { Driver(options(1)).table.erase_if(filter); }, throws("filter.key_pattern"));
}

TEST_P(Errors, AreThrownForArithmeticOnAnOpaqueType) {
  Driver<std::uint16_t> driver(options(10));
  EXPECT_THAT([&] { driver.call(Call::kScatterAdd, {{1}}); }, throws("element type"));
}

TEST_P(Errors, CatchAFalsePromiseOfDistinctKeysIfAsked) {
  Options checking = options(10);
  checking.check_distinct = true;
  Driver driver(checking);
  EXPECT_THAT([&] { driver.call(Call::kInsertOrAssign, {{1, 2, 1}, {}, {}, true}); },
              throws("3 keys have only 2 distinct values"));
  EXPECT_EQ(driver.table.size(), 0U);
  driver.call(Call::kInsertOrAssign, {{1, 2}, {}, {}, true});
  EXPECT_EQ(driver.table.size(), 2U);
}

TEST(Gpu, ThatIsNotThereIsAnErrorAndNoFallback) {
  Options options = options_for(Device::kGpu, 10, 4, Policy::kLru);
  options.gpu = gpu_count();
  EXPECT_THAT([&] { HashTable<float>{options}; }, throws<DeviceError>("there is no"));
}

using ErrorsOnGpu = OnGpu;

TEST_F(ErrorsOnGpu, NameAHostPointer) {
  HashTable<float> table(options(10, 1));
  const Array<Key> keys(Device::kGpu, Keys{1});
  const Key host_key = 1;
  float host_row = 0;
  EXPECT_THAT([&] { table.erase({&host_key, 1}); }, throws("batch.keys points to ordinary host"));
  EXPECT_THAT([&] { table.find({keys.data(), 1}, &host_row); }, throws("rows points to ordinary"));
}

}  // namespace
}  // namespace emberkv::testing

// Rounding, growth, and the offsets that exports page through.
#include "tests/merlin/client.h"

namespace emberkv::testing {
namespace {

EMBERKV_SUITE(MerlinCapacity);

TEST_P(MerlinCapacity, RoundsToBucketsOrToAPowerOfTwo) {
  const auto capacity = [](std::size_t init, std::size_t max) {
    HashTableOptions options = sized(init, max);
    options.max_bucket_size = 128;
    options.table_mode = nv::merlin::TableMode::kMemory;  // Which changes nothing.
    const LruClient client(device(), options);
    EXPECT_EQ(client.table->bucket_count() * 128, client.table->capacity());
    return client.table->capacity();
  };
  EXPECT_EQ(capacity(300, 300), 384);
  EXPECT_EQ(capacity(300, 599), 640);
  EXPECT_EQ(capacity(300, 600), 512);
  EXPECT_EQ(capacity(1, ~std::size_t{0}), 128);
}

TEST_P(MerlinCapacity, ABudgetCountsPaddingUnlessItWouldHoldAllRows) {
  const auto rows_in_first_chunk = [](std::size_t budget) {
    constexpr std::ptrdiff_t kPaddedDim = 40;
    HashTableOptions options = sized(1024);
    options.dim = 33;
    options.max_hbm_for_vectors = budget;
    const LruClient client(device(), options);
    const LruClient::Arguments all(client, sequence(0, 1024));
    client.table->find_or_insert(all.n, all.keys.data(), all.addresses.data(), bools(all.flags),
                                 nullptr, client.stream.get());
    client.stream.wait();
    const auto addresses = all.addresses.read();
    const auto is_gap = [](const Row* a, const Row* b) { return b != a + kPaddedDim; };
    const auto gap = std::adjacent_find(addresses.begin(), addresses.end(), is_gap);
    return gap == addresses.end() ? 1024 : gap + 1 - addresses.begin();
  };
  EXPECT_EQ(rows_in_first_chunk(sizeof(Row) * 33 * 1024), 1024);
  EXPECT_EQ(rows_in_first_chunk(sizeof(Row) * 33 * 100), 82);
}

TEST_P(MerlinCapacity, DoublesBeforeABatchCouldPassTheLoadFactor) {
  LruClient client(device(), sized(64, 1000));
  for (int round = 0; round < 10; ++round) client.insert(sequence(0, 16));
  EXPECT_EQ(client.table->capacity(), 64);
  client.insert(sequence(0, 17));
  EXPECT_EQ(client.table->capacity(), 128);
  client.insert(sequence(0, 600));
  EXPECT_EQ(client.table->capacity(), 512);
  EXPECT_EQ(client.table->load_factor(), 1);
}

TEST_P(MerlinCapacity, ReserveDoublesAndIgnoresTooMuch) {
  const LruClient client(device(), sized(64, 1024));
  client.table->reserve(1025);
  EXPECT_EQ(client.table->capacity(), 64);
  client.table->reserve(129);
  EXPECT_EQ(client.table->capacity(), 256);
}

TEST_P(MerlinCapacity, TheMaximumCanBeRaisedAndLowered) {
  Client<EvictStrategy::kCustomized, std::uint32_t> client(device(), sized(64));
  client.insert(sequence(0, 64), sequence<std::uint32_t>(100, 64));
  const ScoresByKey before = client.contents();
  EXPECT_THROW(client.table->set_max_capacity(100), std::invalid_argument);
  client.table->set_max_capacity(32);
  client.table->set_max_capacity(4096);
  EXPECT_EQ(client.contents(), before);

  client.insert({64}, {1});
  EXPECT_EQ(client.table->capacity(), 256);
  client.table->set_max_capacity(256);
  client.insert(sequence(0, 300), sequence<std::uint32_t>(0, 300));
  EXPECT_EQ(client.table->size(), 256);
}

TEST_P(MerlinCapacity, EachPageHoldsItsShareOfTheKeys) {
  for (const std::size_t capacity : {8 * 1009, 1 << 16}) {
    LruClient client(device(), sized(capacity));
    client.insert(sequence(0, capacity / 2));
    client.erase(sequence(capacity / 8, capacity / 4));
    constexpr std::size_t kPage = 1001;
    ScoresByKey all;
    for (std::size_t offset = 0; offset < capacity; offset += kPage) {
      const ScoresByKey page = client.exported(offset, kPage);
      EXPECT_NEAR(page.size(), std::min(kPage, capacity - offset) / 4.0, 40) << offset;
      all.insert(page.begin(), page.end());
    }
    EXPECT_EQ(all.size(), capacity / 4);
    EXPECT_TRUE(client.exported(capacity, kPage).empty());
  }
}

TEST_P(MerlinCapacity, AnExportWithoutBuffersOnlyCounts) {
  LruClient client(device(), sized(8));
  client.insert({1, 2, 3});
  EXPECT_EQ(client.table->export_batch(~std::size_t{0}, 0, nullptr, static_cast<Row*>(nullptr)), 3);
}

TEST_P(MerlinCapacity, BadOptionsAreNamed) {
  const auto table = table_on<EvictStrategy::kLru>(device());
  HashTableOptions options = sized(64);
  options.max_bucket_size = 12;
  EXPECT_THAT([&] { table->init(options); }, throws<MerlinException>("max_bucket_size is 12"));
  EXPECT_THAT([&] { table->init(sized(0)); }, throws<MerlinException>("init_capacity is 0"));
  EXPECT_THAT([&] { table->size(); }, throws<MerlinException>("init()"));
}

}  // namespace
}  // namespace emberkv::testing

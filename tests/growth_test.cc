#include "tests/support/counting_allocator.h"
#include "tests/support/driver.h"

namespace emberkv::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

Options growing(Options options, std::size_t max_capacity) {
  options.max_capacity = max_capacity;
  return options;
}

EMBERKV_SUITE(Growth);

TEST_P(Growth, StopsAtTheMaximum) {
  for (const std::size_t batch : {10'000, 150'000}) {
    Driver driver(growing(options(50'000, 1), 100'000));
    for (std::size_t first = 0; first < 150'000; first += batch) {
      driver.insert(sequence(first, batch));
    }
    EXPECT_EQ(driver.table.size(), 100'000U);
    EXPECT_EQ(driver.table.capacity(), 100'000U);
  }
}

TEST_P(Growth, MakesRoomForTheWholeBatchFirst) {
  Driver driver(growing(options(4), 100'000));
  driver.insert(sequence(0, 4));
  EXPECT_THAT(driver.insert(sequence(4, 5000)).outcomes, Each(kInserted));
  EXPECT_EQ(driver.find(sequence(0, 5004)).rows, rows_of(sequence(0, 5004), 4));
}

TEST_P(Growth, IsNotSetOffByRepeatsOrByKeysThatAreThere) {
  Driver driver(growing(options(100), 100'000));
  driver.insert(sequence(0, 99));
  driver.insert(joined(sequence(0, 99), Keys(5000, -1)));
  EXPECT_EQ(driver.table.capacity(), 100U);
}

TEST_P(Growth, LeavesRowsAndPinsWhereTheyAre) {
  Driver driver(growing(options(1), 40));
  std::vector<std::int32_t*> addresses;
  for (Key key = 0; key < 40; ++key) {
    driver.table.reserve(key + 1);
    addresses.push_back(driver.insert({key}).addresses[0]);
    if (key == 0) driver.call(Call::kPin, {{0}});
  }
  const auto reply = driver.find(sequence(0, 40));
  EXPECT_EQ(reply.addresses, addresses);
  EXPECT_EQ(reply.rows, rows_of(sequence(0, 40), 4));
  EXPECT_THAT(driver.erase({0, 1}), ElementsAre(kRefused, kFound));
}

TEST_P(Growth, ThatFailsLeavesTheTableUsable) {
  const auto allocator = std::make_shared<CountingAllocator>();
  Options limited = growing(options(1000, 256), 100'000);
  limited.allocator = allocator;
  Driver driver(limited);
  driver.insert(sequence(0, 1000));
  const auto before = driver.contents();

  allocator->largest_allowed = 500'000;
  EXPECT_THAT([&] { driver.insert({5, -1}); }, throws<OutOfMemory>("memory for rows"));
  EXPECT_EQ(driver.contents(), before);
  driver.erase({0});
  EXPECT_THAT(driver.insert({5, -1}).outcomes, ElementsAre(kFound, kInserted));
}

}  // namespace
}  // namespace emberkv::testing

// Exporting, counting and erasing by filter.
#include "tests/support/driver.h"

namespace emberkv::testing {
namespace {

using ::testing::ElementsAre;

EMBERKV_SUITE(Scan);

TEST_P(Scan, PagesGiveEachKeyOnceWithItsRow) {
  for (const std::size_t dim : {4, 64, 128}) {
    Driver driver(options(1000, dim));
    driver.insert(sequence(0, 1000));
    driver.erase(sequence(350, 300));
    Keys seen;
    for (std::size_t first = 0; first < driver.table.capacity(); first += 37) {
      const auto page = driver.page({first, 37});
      EXPECT_EQ(page.rows, rows_of(page.keys, dim));
      seen = joined(seen, page.keys);
    }
    std::sort(seen.begin(), seen.end());
    EXPECT_EQ(seen, joined(sequence(0, 350), sequence(650, 350)));
  }
}

TEST_P(Scan, APagePastTheCapacityIsEmpty) {
  Options growable = options(10);
  growable.max_capacity = 100;
  Driver driver(growable);
  driver.insert(sequence(0, 10));
  for (const std::size_t first : {std::size_t{10}, std::size_t{100}, std::size_t{1} << 32}) {
    EXPECT_TRUE(driver.page({first, 5}).keys.empty());
  }
}

TEST_P(Scan, AFilterPicksTheSameKeysToExportCountAndErase) {
  Driver driver(options(100, 1, Policy::kCustom));
  driver.insert(sequence(0, 20), sequence<Score>(100, 20));
  Filter filter;
  filter.min_score = 104;
  filter.max_key = 10;
  filter.key_mask = 1;  // Even keys.

  EXPECT_THAT(driver.page({0, 100}, filter).keys, ElementsAre(4, 6, 8, 10));
  EXPECT_EQ(driver.count([&](auto* n, Stream on) { driver.table.count_if(filter, n, on); }), 4U);
  EXPECT_EQ(driver.count([&](auto* n, Stream on) { driver.table.erase_if(filter, n, on); }), 4U);
  EXPECT_THAT(driver.contains({3, 4, 5, 10, 12}), ElementsAre(1, 0, 1, 0, 1));
}

TEST_P(Scan, KeysCanBeExportedWithoutRowsOrScores) {
  Driver driver(options(10));
  driver.insert({3, 4});
  const Array<Key> keys(device(), 10);
  const std::size_t count = driver.count(
      [&](auto* n, Stream on) { driver.table.export_batch({0, 10}, {n, keys.data()}, {}, on); });
  EXPECT_THAT(keys.read(count), ElementsAre(3, 4));
}

}  // namespace
}  // namespace emberkv::testing

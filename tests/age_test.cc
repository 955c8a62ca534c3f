// How long keys have gone unused: for expiry, and in the statistics.
#include "tests/support/driver.h"

namespace emberkv::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::Optional;

EMBERKV_SUITE(Age);

constexpr std::uint32_t kToday = 1'798'675'200;
constexpr std::uint32_t kDay = 86'400;

Options with_ages(Options options) {
  options.track_age = true;
  return options;
}

std::size_t expire(Driver<>& driver, std::uint64_t age) {
  return driver.count([&](auto* n, Stream on) { driver.table.expire(age, n, on); });
}

TEST_P(Age, CountsCallsUnderLru) {
  Driver driver(options(10));
  for (const Key key : {1, 2, 3, 4}) driver.insert({key});
  EXPECT_EQ(expire(driver, 1), 2U);
  EXPECT_THAT(driver.sorted_keys(), ElementsAre(3, 4));
}

TEST_P(Age, AnLfuTableForgetsAFavouriteThatWasNotSeenForThirtyDays) {
  Driver driver(with_ages(options(10, 1, Policy::kLfu)));
  driver.table.set_epoch(kToday);
  driver.insert(joined(Keys(50, 1), {2, 3, 4}));
  driver.call(Call::kPin, {{4}});
  driver.table.set_epoch(kToday + 1);
  driver.call(Call::kFindAndUpdate, {{2}});
  driver.find({3});
  driver.table.set_epoch(kToday + 1 + 30 * kDay);
  EXPECT_EQ(expire(driver, std::uint64_t{30} * kDay), 2U);
  EXPECT_THAT(driver.sorted_keys(), ElementsAre(2, 4));
}

TEST_P(Age, KeysFromBeforeTheFirstDateAreNotFrom1970) {
  for (const Options& aging : {with_ages(options(10)), options(10, 1, Policy::kEpochLru),
                               options(10, 1, Policy::kEpochLfu)}) {
    for (const std::uint32_t today : {kToday, kToday / kDay}) {
      Driver driver(aging);
      driver.insert({1});
      driver.table.set_epoch(today);
      EXPECT_EQ(expire(driver, 0), 0U);
      driver.table.set_epoch(today + 1);
      EXPECT_EQ(expire(driver, 0), 1U);
    }
  }
}

TEST_P(Age, ACountedEpochIsNoTimeEither) {
  Driver driver(with_ages(options(10)));
  driver.table.set_epoch(500, driver.stream.get());
  driver.insert({1});
  driver.table.set_epoch(1'800'000'000, driver.stream.get());
  EXPECT_EQ(expire(driver, 60), 0U);
  EXPECT_EQ(driver.sorted_keys(), Keys{1});
}

TEST_P(Age, CostsMemoryOnlyWhereItIsTracked) {
  const auto bytes = [](const Options& options) {
    const Statistics statistics = Driver(options).table.statistics();
    return statistics.device_bytes + statistics.host_bytes;
  };
  EXPECT_EQ(bytes(with_ages(options(6400))) - bytes(options(6400)), 4 * 6400U);
}

TEST_P(Age, OfVictimsFollowsHowFastTheTableTurnsOver) {
  Driver driver(options(1000, 1));
  Key next = 0;
  const auto after = [&](int calls, std::size_t batch) {
    for (; calls > 0; --calls, next += static_cast<Key>(batch))
      driver.insert(sequence(next, batch));
    return driver.table.statistics().victim_age;
  };
  EXPECT_EQ(after(100, 10), std::nullopt);
  EXPECT_THAT(after(1, 10), Optional(99));
  EXPECT_THAT(after(30, 100), Optional(9));
}

TEST_P(Age, OfVictimsIsUnknownUntilTheFirstEpochIsSet) {
  Options tracking = options(1, 1);
  tracking.track_age = true;
  Driver driver(tracking);
  for (const Key key : {1, 2}) driver.insert({key});
  EXPECT_EQ(driver.table.statistics().victim_age, std::nullopt);
}

TEST_P(Age, OfVictimsCountsEpochsIfThereAreAny) {
  for (const bool tracks : {false, true}) {
    Options lfu = options(1, 1, Policy::kLfu);
    lfu.track_age = tracks;
    Driver driver(lfu);
    driver.insert({1});
    if (tracks) driver.table.set_epoch(7);
    driver.insert({2});
    EXPECT_EQ(driver.table.statistics().victim_age, tracks ? std::optional(7.0) : std::nullopt);
  }
}

}  // namespace
}  // namespace emberkv::testing

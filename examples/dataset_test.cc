#include "examples/dataset.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <stdexcept>

namespace example {
namespace {

using ::testing::ElementsAre;

/// Rating n, counting from 1, has the user n and the item -n. The values are 2 and 4 in turn.
Ratings numbered(emberkv::Key count) {
  Ratings ratings;
  for (emberkv::Key n = 1; n <= count; ++n) ratings.push_back({n, -n, n % 2 == 0 ? 4.0 : 2.0});
  return ratings;
}

TEST(Dataset, HoldsOutEveryTenthRating) {
  const Dataset data(numbered(29));
  EXPECT_THAT(data.test().users, ElementsAre(10, 20));
  EXPECT_THAT(data.test().items, ElementsAre(-10, -20));
  EXPECT_EQ(data.training().users.size(), 27U);
  EXPECT_THAT(data.training().users, ::testing::Each(::testing::Not(::testing::AnyOf(10, 20))));
}

TEST(Dataset, HeldOutValuesDoNotReachTraining) {
  Ratings changed = numbered(20);
  changed[9].value = 1000;
  EXPECT_EQ(Dataset(changed).training_targets(), Dataset(numbered(20)).training_targets());
}

TEST(Dataset, MeasuresErrorOnTheRatingsOwnScale) {
  const Dataset data(numbered(20));  // Both held-out values are 4; the others' mean is 26 / 9.
  EXPECT_NEAR(data.test_rmse({0, 0}), 4 - 26.0 / 9, 1e-9);
  EXPECT_NEAR(data.test_rmse({100, -100}), std::sqrt(2), 1e-9);  // Taken as 4 and 2.
}

TEST(Dataset, NeedsOneRatingToHoldOut) {
  EXPECT_THAT([] { return Dataset(numbered(9)); },
              ::testing::ThrowsMessage<std::invalid_argument>(::testing::HasSubstr("at least 10")));
}

}  // namespace
}  // namespace example

#include "examples/train.h"

#include <sstream>

#include "examples/input/made_up_ratings.h"
#include "tests/support/data.h"

namespace example {
namespace {

using emberkv::Device;
using emberkv::testing::OnEachBackend;
using emberkv::testing::OnGpu;

constexpr std::size_t kRatings = 8000;

double rmse_after_training(const Ratings& ratings, Device device) {
  std::ostringstream progress;
  return train(Dataset(ratings), device, progress);
}

double rmse_of_the_mean(const Ratings& ratings) {
  return Dataset(ratings).test_rmse(std::vector<float>(ratings.size() / 10, 0));
}

EMBERKV_SUITE(Training);

TEST_P(Training, LearnsTastesAndNotJustBiases) {
  // The tastes and the noise deviate by 0.7 together, which biases alone cannot explain.
  EXPECT_LT(rmse_after_training(made_up_ratings(kRatings), device()), 0.5);
}

TEST_P(Training, TheErrorFollowsTheRatingScale) {
  Ratings ratings = made_up_ratings(kRatings);
  const double in_stars = rmse_after_training(ratings, device());
  for (Rating& rating : ratings) rating.value = 20 * rating.value - 1000;
  EXPECT_NEAR(rmse_after_training(ratings, device()), 20 * in_stars, 0.01);
}

TEST_P(Training, AnItemInMostRatingsDoesNotDiverge) {
  Ratings ratings = made_up_ratings(kRatings);
  for (std::size_t i = 0; i < ratings.size(); ++i) {
    if (i % 7 != 0) ratings[i].item = 1;
  }
  EXPECT_LT(rmse_after_training(ratings, device()), rmse_of_the_mean(ratings));
}

TEST_P(Training, AWildRatingDoesNotDiverge) {
  Ratings ratings = made_up_ratings(kRatings);
  ratings[0].value = 1000;
  EXPECT_LT(rmse_after_training(ratings, device()), 2 * rmse_of_the_mean(ratings));
}

TEST_P(Training, TenEqualRatingsArePredictedExactly) {
  EXPECT_EQ(rmse_after_training(Ratings(10, {7, 7, 3.5}), device()), 0);
}

TEST_P(Training, IdsThatAreOnlyHeldOutGetTheMeanAndNoRow) {
  Ratings ratings;
  for (emberkv::Key id = 0; id < 5000; ++id) ratings.push_back({id, -id, id % 3 == 0 ? 1.0 : 5.0});
  std::ostringstream progress;
  EXPECT_EQ(train(Dataset(ratings), device(), progress), rmse_of_the_mean(ratings));
  EXPECT_THAT(progress.str(), ::testing::HasSubstr("4500 users and 4500 items"));
}

class TrainingOnGpu : public OnGpu {};

TEST_F(TrainingOnGpu, AgreesWithTheCpu) {
  const Ratings ratings = made_up_ratings(kRatings);
  EXPECT_NEAR(rmse_after_training(ratings, Device::kGpu),
              rmse_after_training(ratings, Device::kCpu), 1e-3);
}

}  // namespace
}  // namespace example

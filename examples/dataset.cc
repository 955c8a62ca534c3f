#include "examples/dataset.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <stdexcept>
#include <string>

namespace example {
namespace {

constexpr std::size_t kHoldOutEvery = 10;

// One wild rating would otherwise grow the factors until the steps diverge.
constexpr double kLargestTarget = 5;

}  // namespace

Dataset::Dataset(const Ratings& ratings) {
  if (ratings.size() < kHoldOutEvery) {
    throw std::invalid_argument(
        "every tenth rating is held out, so at least 10 are needed; found " +
        std::to_string(ratings.size()));
  }

  Ratings kept;
  for (std::size_t i = 0; i < ratings.size(); ++i) {
    if ((i + 1) % kHoldOutEvery != 0) {
      kept.push_back(ratings[i]);
      continue;
    }
    test_.users.push_back(ratings[i].user);
    test_.items.push_back(ratings[i].item);
    test_values_.push_back(ratings[i].value);
  }

  // Files tend to be sorted by user, which would fill a batch with a few users' ratings.
  std::mt19937_64 random;
  std::shuffle(kept.begin(), kept.end(), random);

  const auto count = static_cast<double>(kept.size());
  lowest_ = highest_ = kept.front().value;
  for (const Rating& rating : kept) {
    mean_ += rating.value / count;
    lowest_ = std::min(lowest_, rating.value);
    highest_ = std::max(highest_, rating.value);
  }
  double variance = 0;
  for (const Rating& rating : kept) variance += std::pow(rating.value - mean_, 2) / count;
  deviation_ = std::sqrt(variance);

  for (const Rating& rating : kept) {
    const double target = deviation_ > 0 ? (rating.value - mean_) / deviation_ : 0;
    training_.users.push_back(rating.user);
    training_.items.push_back(rating.item);
    targets_.push_back(static_cast<float>(std::clamp(target, -kLargestTarget, kLargestTarget)));
  }
}

double Dataset::test_rmse(const std::vector<float>& predictions) const {
  double sum = 0;
  for (std::size_t i = 0; i < test_values_.size(); ++i) {
    const double predicted = std::clamp(mean_ + deviation_ * predictions.at(i), lowest_, highest_);
    sum += std::pow(predicted - test_values_[i], 2);
  }
  return std::sqrt(sum / static_cast<double>(test_values_.size()));
}

}  // namespace example

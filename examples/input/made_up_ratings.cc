#include "examples/input/made_up_ratings.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

namespace example {
namespace {

constexpr std::size_t kRatingsPerUser = 100;
constexpr std::size_t kRatingsPerItem = 50;

struct Profile {
  emberkv::Key id;
  double bias;
  std::array<double, 3> tastes;
};

std::vector<Profile> made_up_profiles(std::size_t count, std::mt19937_64& random) {
  std::normal_distribution<double> normal;
  std::vector<Profile> profiles(count);
  for (Profile& profile : profiles) {
    profile.id = static_cast<emberkv::Key>(random());
    profile.bias = 0.35 * normal(random);
    for (double& taste : profile.tastes) taste = 0.6 * normal(random);
  }
  return profiles;
}

}  // namespace

Ratings made_up_ratings(std::size_t count) {
  std::mt19937_64 random;
  const std::vector<Profile> users = made_up_profiles(count / kRatingsPerUser + 1, random);
  const std::vector<Profile> items = made_up_profiles(count / kRatingsPerItem + 1, random);
  std::normal_distribution<double> noise(0, 0.3);

  Ratings ratings(count);
  for (Rating& rating : ratings) {
    const Profile& user = users[random() % users.size()];
    const Profile& item = items[random() % items.size()];
    const double stars =
        3.2 + user.bias + item.bias + noise(random) +
        std::inner_product(user.tastes.begin(), user.tastes.end(), item.tastes.begin(), 0.0);
    rating = {user.id, item.id, std::clamp(std::round(2 * stars) / 2, 0.5, 5.0)};
  }
  return ratings;
}

}  // namespace example

// Gets ratings ready for training, on the host.
#pragma once

#include <vector>

#include "examples/rating.h"

namespace example {

struct Columns {
  std::vector<emberkv::Key> users;
  std::vector<emberkv::Key> items;
};

/// The model works on *targets*: ratings less their mean, in standard deviations. One step size
/// then suits every rating scale. All that is learned here comes from the training rows alone.
class Dataset {
 public:
  /// Holds out every tenth rating, and shuffles the rest. Throws if there are fewer than ten.
  explicit Dataset(const Ratings& ratings);

  const Columns& training() const { return training_; }
  const std::vector<float>& training_targets() const { return targets_; }
  const Columns& test() const { return test_; }

  /// Takes a predicted target for each held-out rating, and answers on the ratings' own scale.
  double test_rmse(const std::vector<float>& predictions) const;

 private:
  Columns training_;
  std::vector<float> targets_;
  Columns test_;
  std::vector<double> test_values_;
  double mean_ = 0;
  double deviation_ = 0;
  double lowest_ = 0;
  double highest_ = 0;
};

}  // namespace example

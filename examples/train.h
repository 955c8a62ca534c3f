#pragma once

#include <ostream>

#include "emberkv/options.h"
#include "examples/dataset.h"

namespace example {

/// Fits a matrix factorization to the training ratings, and returns its RMSE on the held-out ones.
double train(const Dataset& data, emberkv::Device device, std::ostream& progress);

}  // namespace example

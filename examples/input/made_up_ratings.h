#pragma once

#include <cstddef>

#include "examples/rating.h"

namespace example {

/// Ratings from 0.5 to 5 stars that follow hidden biases and tastes, with noise. Each call makes
/// the same ones.
Ratings made_up_ratings(std::size_t count);

}  // namespace example

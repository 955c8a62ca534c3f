#pragma once

#include <vector>

#include "emberkv/types.h"

namespace example {

struct Rating {
  emberkv::Key user;
  emberkv::Key item;
  double value;
};

using Ratings = std::vector<Rating>;

}  // namespace example

#pragma once

#include "emberkv/custom.h"

namespace emberkv::testing {

struct StartsNegative {
  EMBERKV_SHARED bool operator()(Key /*key*/, Score /*score*/, const std::int32_t* row) const {
    return row[0] < 0;
  }
};

/// Makes the same call as custom_test.cc, from a file that nvcc never compiles.
void count_without_nvcc(const HashTable<std::int32_t>& table, std::size_t* count);

}  // namespace emberkv::testing

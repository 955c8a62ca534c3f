#include "tests/custom_without_nvcc.h"

namespace emberkv::testing {

void count_without_nvcc(const HashTable<std::int32_t>& table, std::size_t* count) {
  count_if(table, StartsNegative{}, count);
}

}  // namespace emberkv::testing

// A consumer of the opt-in headers. nvcc compiles it too, as functions.cu.
#include "emberkv/custom.h"

struct IsNegative {
  EMBERKV_SHARED bool operator()(emberkv::Key key, emberkv::Score, const float*) const {
    return key < 0;
  }
};

// NOLINTNEXTLINE(bugprone-exception-escape): it fails the test.
int main() {
  emberkv::Options options;
  options.capacity = 10;
  options.dim = 1;
  options.device = emberkv::Device::kCpu;
  emberkv::HashTable<float> table(options);
  const emberkv::Key keys[] = {7, -3, -4};
  const float rows[] = {1, 2, 3};
  table.insert_or_assign({keys, 3}, rows);

  std::size_t count = 0;
  emberkv::count_if(table, IsNegative{}, &count);
  return count == 2 ? 0 : 1;
}

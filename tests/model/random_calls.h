#pragma once

#include <cstdint>
#include <vector>

#include "emberkv/options.h"

namespace emberkv::testing {

struct Script {
  Options options;
  std::uint64_t seed = 0;
  int calls = 0;

  // These change how the calls are made, and must not change their results.
  bool promise_when_distinct = true;
  bool through_graphs = false;
};

/// Makes seeded random calls of every kind, and checks each against the Model. Returns a hash for
/// each call of all that it let the caller see, row numbers and the order of exports included.
std::vector<std::uint64_t> run_random_calls(const Script& script);

}  // namespace emberkv::testing

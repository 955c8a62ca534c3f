// Many threads make every kind of call on one table, while it grows, moves rows between its tiers,
// saves in the background and is denied memory. A round ends with an audit, and the next begins
// with a new table under another policy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <ostream>
#include <string>

#include "emberkv/options.h"

namespace emberkv::testing {

struct SoakSettings {
  Device device = Device::kGpu;

  /// It fixes each thread's calls, but not how they interleave.
  std::uint64_t seed = 1;

  std::uint64_t keys = 10'000'000'000;  ///< In all batches together.
  int rounds = 12;
  int capacity_bits = 22;
  std::string folder = "/var/tmp";

  /// Whether to check that the process, and not only the table, keeps its memory flat.
  bool owns_the_machine = true;
};

struct SoakTotals {
  std::uint64_t keys = 0;
  std::uint64_t evictions = 0;
  std::uint64_t rows_moved = 0;
  std::uint64_t saves = 0;
  std::uint64_t denials = 0;
};

/// Logs a line for each round. Throws std::runtime_error for the first check that fails.
SoakTotals soak(const SoakSettings& settings, std::ostream& log);

}  // namespace emberkv::testing

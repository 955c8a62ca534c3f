// Which of several tables owns a key. Checkpoints record these hashes, so they must never change.
#pragma once

#include <algorithm>
#include <cmath>

#include "emberkv/detail/backend/portable.h"
#include "emberkv/types.h"

namespace emberkv::detail {

/// The high half of SplitMix64's output for the key. It owes nothing to the index's hash, so the
/// keys of one share still spread over all buckets.
EMBERKV_SHARED constexpr uint32_t share_hash(Key key) {
  uint64_t x = static_cast<uint64_t>(key) + 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return static_cast<uint32_t>((x ^ (x >> 31)) >> 32);
}

/// Each of `shares` owners has one range of the hashes, so N of them overlap few of any other M.
EMBERKV_SHARED constexpr uint32_t owner_of_hash(uint32_t hash, uint32_t shares) {
  return static_cast<uint32_t>(uint64_t{hash} * shares >> 32);
}

/// The most that one of `shares` owners gets of so many keys. It is six standard deviations over
/// the mean, and a little more for small means, so about one owner in a billion gets more.
inline double most_in_share(double keys, uint32_t shares) {
  const double mean = keys / shares;
  return std::min(keys, std::ceil(mean + 6 * std::sqrt(mean - mean / shares) + 8));
}

/// What each owner's table needs, for them all to hold `capacity` keys.
inline size_t capacity_of_share(size_t capacity, uint32_t shares) {
  if (shares == 1) return capacity;
  const auto most = static_cast<size_t>(most_in_share(static_cast<double>(capacity), shares));
  return std::min(most, std::max(divide_up(capacity, shares), kMaxCapacity));
}

}  // namespace emberkv::detail

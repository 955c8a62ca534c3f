// What sets the eviction policies apart.
#pragma once

#include "emberkv/detail/backend/portable.h"
#include "emberkv/options.h"

namespace emberkv::detail {

EMBERKV_SHARED constexpr bool counts_uses(Policy policy) {
  return policy == Policy::kLfu || policy == Policy::kEpochLfu;
}

/// Whether a use makes a key hotter than all that were used before.
EMBERKV_SHARED constexpr bool goes_by_recency(Policy policy) {
  return policy == Policy::kLru || policy == Policy::kEpochLru;
}

EMBERKV_SHARED constexpr bool scores_are_clocks(Policy policy) {
  return policy == Policy::kLru || policy == Policy::kNoEviction;
}

EMBERKV_SHARED constexpr bool scores_have_epochs(Policy policy) {
  return policy == Policy::kEpochLru || policy == Policy::kEpochLfu;
}

inline bool has_epochs(const Options& options) {
  return options.track_age || scores_have_epochs(options.policy);
}

/// Whether Pool::age() means anything.
inline bool has_ages(const Options& options) {
  return has_epochs(options) || scores_are_clocks(options.policy);
}

}  // namespace emberkv::detail

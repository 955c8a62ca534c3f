// Turns another system's scores into ours, in the same order, and finds a clock that is above them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string>

#include "emberkv/detail/table/policy.h"
#include "emberkv/errors.h"
#include "src/checkpoint/snapshot/snapshot.h"

namespace emberkv::detail::peers {

class Scores {
 public:
  /// With `are_ages`, the lowest is the hottest.
  Scores(Policy policy, std::size_t width, bool are_ages)
      : policy_(policy), width_(width), are_ages_(are_ages) {}

  /// Takes the `width` bytes of one key.
  Score convert(const std::byte* bytes) {
    Score columns[2] = {};
    if (width_ > 0) std::memcpy(columns, bytes, width_);
    // Two columns are a count and a time in nanoseconds since 1970, in an order that no file tells.
    Score score = width_ == sizeof(columns) ? std::min(columns[0], columns[1]) : columns[0];
    if (are_ages_) {
      // An age is negative if its key was used while the dump was being written.
      score = kNow - std::clamp<std::int64_t>(static_cast<std::int64_t>(score), 0, kNow);
    }
    highest_ = std::max(highest_, score);
    return score;
  }

  /// With these, a key that is used next is hotter than all that were converted.
  TableCounters counters() const {
    TableCounters counters;
    if (scores_are_clocks(policy_)) {
      if (highest_ > 2 * Score{kNow}) {
        throw InvalidArgument("import: the score " + std::to_string(highest_) +
                              " is too high to be a time; the dump's policy may be custom");
      }
      counters.clock = highest_ + 1;
      if (highest_ >= kLeastTime) counters.dates.first_tick = highest_;
    }
    if (scores_have_epochs(policy_)) {
      if (epoch_of(highest_) == 0) counters.dates = Dates{}.without_epochs();
      counters.dates.epoch = epoch_of(highest_);
    }
    if (policy_ == Policy::kEpochLru)
      counters.clock = Score{static_cast<std::uint32_t>(highest_)} + 1;
    return counters;
  }

 private:
  static constexpr std::int64_t kNow = std::int64_t{1} << 62;  // Nanoseconds in 146 years.
  static constexpr Score kLeastTime = 1'000'000'000;  // Lower scores count steps, as ours do.

  Policy policy_;
  std::size_t width_;
  bool are_ages_;
  Score highest_ = 0;
};

}  // namespace emberkv::detail::peers

// HierarchicalKV's five strategies, as scores for a native table with Policy::kCustom.
//
// Most calls make an array of scores first. Plain LRU, the usual case, makes none: for such a call
// the pool is switched to Policy::kLru, which also evicts faster, with its clock set to the timer.
#pragma once

#include <chrono>

#include "emberkv/detail/table/root.h"
#include "merlin/core.hpp"
#include "src/batch/grouping.h"
#include "src/table/calls/checks.h"

namespace emberkv::detail {

using nv::merlin::EvictStrategy;

EMBERKV_SHARED inline uint64_t timer_nanoseconds() {
#ifdef __CUDA_ARCH__
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
#else
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
#endif
}

/// A caller's array of scores, of 64 bits or 32.
template <class Void>
struct CallerScores {
  EMBERKV_SHARED Score get(size_t i) const {
    return narrow ? static_cast<const uint32_t*>(data)[i] : static_cast<const Score*>(data)[i];
  }

  EMBERKV_SHARED void set(size_t i, Score score) const {
    if (narrow) {
      static_cast<uint32_t*>(data)[i] = static_cast<uint32_t>(score);
    } else {
      static_cast<Score*>(data)[i] = score;
    }
  }

  void check(Checks& checks, const char* name, size_t n, Checks::Usage role) const {
    const auto optional = Checks::Need::kOptional;
    if (narrow) return checks.array(name, static_cast<const uint32_t*>(data), n, role, optional);
    checks.array(name, static_cast<const Score*>(data), n, role, optional);
  }

  Void* data;
  bool narrow;
};

/// How one call scores its keys.
enum class ScoreRule { kKeep, kGiven, kTime, kEpochTime, kCount, kEpochCount };

inline ScoreRule score_rule(int strategy, const MerlinRequest& request, const Checks& checks) {
  const bool given = request.scores_in != nullptr;
  const bool timed = strategy == EvictStrategy::kLru || strategy == EvictStrategy::kEpochLru;
  const bool by_epoch =
      strategy == EvictStrategy::kEpochLru || strategy == EvictStrategy::kEpochLfu;
  const bool lacks_epoch = by_epoch && request.epoch == nv::merlin::IGNORED_GLOBAL_EPOCH;
  if (request.scoring == Scoring::kByStrategy) {
    if (timed && given) checks.fail("scores is set, but the LRU strategies take no scores");
    if (!timed && !given) checks.fail("scores is null, but this table's strategy needs scores");
    if (lacks_epoch) checks.fail("this table's strategy needs an epoch: call set_global_epoch");
  }

  if (request.scoring == Scoring::kUnchanged || (!timed && !given)) return ScoreRule::kKeep;
  if (given && (request.scoring == Scoring::kAsGiven || lacks_epoch)) return ScoreRule::kGiven;
  if (strategy == EvictStrategy::kCustomized) return ScoreRule::kGiven;
  if (timed) return by_epoch ? ScoreRule::kEpochTime : ScoreRule::kTime;
  return by_epoch ? ScoreRule::kEpochCount : ScoreRule::kCount;
}

/// Comes before each use of an LRU table. The clock still rises with every call, as kLru needs.
struct SetClock {
  EMBERKV_SHARED void operator()(size_t /*once*/) const {
    Pool& pool = root->pool;
    const uint64_t now = timer_nanoseconds();
    if (now > pool.clock) pool.clock = now;
    pool.policy = policy;
    if (may_lower_scores) pool.shortlist.forget();
  }

  Root* root;
  Policy policy;
  bool may_lower_scores;
};

/// Under LFU a new key always gets in, or counts that never decay would shut the table for good.
/// So it arrives with this bit in its score, and loses it when the call ends.
inline constexpr Score kNewKeyBit = Score{1} << 63;

struct Scorer {
  EMBERKV_SHARED bool counts() const {
    return rule == ScoreRule::kCount || rule == ScoreRule::kEpochCount;
  }

  EMBERKV_SHARED Score given_count(size_t position) const {
    const Score score = given.get(position);
    return rule == ScoreRule::kCount ? lesser(score, kNewKeyBit - 1) : score & Pool::kLowHalf;
  }

  const Root* root;
  const Key* keys;
  const bool* accumulate;
  ScoreRule rule;
  CallerScores<const void> given;
  uint64_t epoch;

  // For counting in a batch that may repeat keys; else null.
  Groups groups = {};
  Score* totals = nullptr;  // By position, for leaders.
};

struct AddUpCounts : Scorer {
  EMBERKV_SHARED void operator()(size_t position) const {
    const bool ignored = accumulate != nullptr &&
                         accumulate[position] != (root->index.find(keys[position]) != kNoRow);
    if (!ignored) atomic_add(&totals[groups.leader(position)], given_count(position));
  }
};

struct MakeScores : Scorer {
  EMBERKV_SHARED void operator()(size_t position) const { made[position] = score_of(position); }

  EMBERKV_SHARED Score score_of(size_t position) const {
    const bool needs_old = counts() || rule == ScoreRule::kKeep || accumulate != nullptr;
    const RowNumber row = needs_old ? root->index.find(keys[position]) : kNoRow;
    const Score old = row != kNoRow ? root->pool.scores[row] : 0;
    const Score count = counts() ? count_of(position) : 0;
    if (row != kNoRow && accumulate != nullptr && !accumulate[position] && count == 0) return old;

    switch (rule) {
      case ScoreRule::kGiven:
        return given.get(position);
      case ScoreRule::kTime:
        return root->pool.clock;
      case ScoreRule::kEpochTime:
        return epoch << 32 | (timer_nanoseconds() >> 20 & Pool::kLowHalf);
      case ScoreRule::kCount:
        if (row == kNoRow) return kNewKeyBit | count;
        return lesser(lesser(old, kNewKeyBit) + count, kNewKeyBit - 1);
      case ScoreRule::kEpochCount:
        return epoch << 32 | lesser((old & Pool::kLowHalf) + count, Score{Pool::kLowHalf});
      default:
        return old;
    }
  }

  EMBERKV_SHARED Score count_of(size_t position) const {
    if (totals == nullptr) return given_count(position);
    return lesser(totals[groups.leader(position)], kNewKeyBit - 1);
  }

  Score* made;
};

}  // namespace emberkv::detail

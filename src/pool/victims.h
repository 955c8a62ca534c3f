// Which rows may be evicted, and a cheap way to find cold ones under any policy.
#pragma once

#include "emberkv/detail/table/pool.h"
#include "src/pool/selection.h"

namespace emberkv::detail {

/// Sees every row as a contender, eligible if it may be evicted.
///
/// Under kLru, a score equal to the clock shows that the running call named the key. Under other
/// policies the call must mark those rows.
class Evictable {
 public:
  EMBERKV_SHARED explicit Evictable(const Pool& pool)
      : scores_(pool.scores),
        holds_(may_hold(pool) ? pool.holds : nullptr),
        hottest_(pool.policy == Policy::kLru ? pool.clock - 1 : ~Score{0}) {}

  /// It has no branch, so that the loads for several rows can be in flight.
  EMBERKV_SHARED Contender operator()(size_t row) const {
    const Score score =
        load_piece<Score, Reuse::kNever>(reinterpret_cast<const std::byte*>(scores_), row);
    const uint32_t holds = holds_ != nullptr ? in_global(holds_)[row] : 0;
    return {choose(score <= hottest_, holds, 1) == 0, score};
  }

 private:
  /// A full LRU table without pins, the common case, is spared reading the holds.
  EMBERKV_SHARED static bool may_hold(const Pool& pool) {
    return pool.policy != Policy::kLru || pool.free_count() > 0 || pool.ever_pinned;
  }

  const Score* scores_;
  const uint32_t* holds_;
  Score hottest_;
};

/// Calls pick(row, j) for the n coldest rows that are not held, or all, and returns how many.
template <class Team, class Pick>
EMBERKV_SHARED uint32_t pick_coldest(Team& team, const Pool& pool, uint32_t n, const Pick& pick) {
  const Evictable evictable(pool);
  Threshold threshold = find_threshold(team, pool.capacity, n, evictable);
  return apply_threshold(team, pool.capacity, threshold, evictable, pick);
}

struct Candidate {
  RowNumber row;
  Score score;
};

/// Cuts the row numbers into 32 strips, and rotates each by an offset hashed from the clock. A
/// *column* has one row of each strip. Columns share no row, so threads that each take the coldest
/// of one never collide, and their reads of neighbouring columns coalesce.
class Strips {
 public:
  static constexpr uint32_t kCount = 32;

  EMBERKV_SHARED static uint32_t columns_of(const Pool& pool) {
    return static_cast<uint32_t>(divide_up(pool.capacity, kCount));
  }

  /// Each `draw` has other columns. It lasts until the team's next histogram or table.
  template <class Team>
  EMBERKV_SHARED Strips(Team& team, const Pool& pool, uint32_t draw)
      : evictable_(pool), capacity_(pool.capacity), columns_(columns_of(pool)) {
    const uint64_t seed = mix_bits(pool.clock) + uint64_t{draw} * kCount;
    rotations_ = team.table(
        kCount, [&](uint32_t strip) { return scale_hash(mix_bits(seed + strip), columns_); });
  }

  /// The coldest of a sample that begins with this column. Where few rows are evictable, it goes on
  /// with every `stride`-th column, up to `most` in all. The row is kNoRow if it meets none.
  EMBERKV_SHARED Candidate coldest(uint32_t column, uint32_t stride, uint32_t most) const {
    constexpr uint32_t kEnough = 8;
    Candidate best{kNoRow, ~Score{0}};
    for (uint32_t met = 0; met < kEnough && column < columns_ && most > 0; --most) {
      met += search(column, best);
      column += stride;
    }
    return best;
  }

 private:
  /// Returns how many of the column's rows are evictable.
  EMBERKV_SHARED uint32_t search(uint32_t column, Candidate& best) const {
    uint32_t met = 0;
    EMBERKV_UNROLL(8)
    for (uint32_t strip = 0; strip < kCount; ++strip) {
      uint32_t rotated = column + rotations_[strip];
      if (rotated >= columns_) rotated -= columns_;
      const RowNumber row = strip * columns_ + rotated;
      const Contender contender =
          evictable_(lesser(row, capacity_ - 1));  // The last strip may be short.
      const bool evictable = row < capacity_ && contender.eligible;
      met += evictable ? 1 : 0;
      if (evictable && contender.score <= best.score) best = {row, contender.score};
    }
    return met;
  }

  Evictable evictable_;
  uint32_t capacity_;
  uint32_t columns_;
  const uint32_t* rotations_ = nullptr;
};

/// Picks n candidates, each the coldest of its own sample. Fails if the table is small, if it has
/// too few columns, or if a sample stays without an evictable row.
template <class Team>
EMBERKV_SHARED bool sample_candidates(Team& team, const Pool& pool, uint32_t n, RowNumber* rows,
                                      Score* scores) {
  constexpr uint32_t kSmallTable = 4096;     // Looking at every row costs little.
  constexpr uint32_t kLargeTable = 1 << 20;  // It costs far more than larger samples do.
  if (pool.capacity <= kSmallTable || n > Strips::columns_of(pool)) return false;
  const bool large = pool.capacity > kLargeTable;

  const auto fill_gaps = [&](uint32_t draw) {
    const Strips strips(team, pool, draw);
    return team.sum(n, [&](size_t j) -> uint64_t {
      if (draw > 0 && rows[j] != kNoRow) return 0;
      const Candidate coldest = strips.coldest(static_cast<uint32_t>(j), n, large ? 8 : 1);
      rows[j] = coldest.row;
      scores[j] = coldest.score;
      return coldest.row == kNoRow ? 1 : 0;
    });
  };
  const auto hold = [&](uint32_t holds) {
    team.for_each(n, [&](size_t j) {
      if (rows[j] != kNoRow) pool.holds[rows[j]] = holds;
    });
  };

  uint32_t draw = 0;
  uint64_t gaps = 0;
  do {
    if (draw > 0) hold(Pool::kMarked);
    gaps = fill_gaps(draw++);
  } while (gaps > 0 && large && draw < 4);
  if (draw > 1) hold(0);
  return gaps == 0;
}

}  // namespace emberkv::detail

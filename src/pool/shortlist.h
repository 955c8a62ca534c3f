// Exact eviction under the LRU policies, without a look at every score in every call.
//
// A *refill* scans the pool, and lists about a sixth of its rows, the coldest, by score and then by
// row number. Calls then take their victims from the front of that list:
//
//     evicted      next
//   [ x x x x x | 3 3 . 4 . 4 7 7 7 . 9 ]      . has been used, erased or pinned since
//
// A use lifts a score above the whole list, so the entries that are left stay the coldest, in
// order, and uses need not touch the list. Only unpinning can bring back a row that it lacks.
//
// The victims are the same whenever the list was made. So it is a cache, and is never saved.
#pragma once

#include "emberkv/detail/table/pool.h"
#include "src/pool/selection.h"

// For Blackwell, ptxas runs out of predicate registers in a kernel that has the refill inlined.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
#define EMBERKV_RARE_ON_BLACKWELL EMBERKV_RARE
#else
#define EMBERKV_RARE_ON_BLACKWELL
#endif

namespace emberkv::detail {

template <class Team>
class ShortlistEviction {
 public:
  /// Whether a refill has room for this many victims.
  EMBERKV_SHARED static bool has_room(const Pool& pool, uint32_t victims) {
    return victims <= pool.size / 8;
  }

  EMBERKV_SHARED ShortlistEviction(Team& team, Pool& pool)
      : team_(team), pool_(pool), list_(pool.shortlist) {
    if (pool.undercuts_shortlist()) list_.forget();
  }

  /// Lists the n coldest rows that are not held, in order. Fails if fewer are colder than a new
  /// key.
  EMBERKV_SHARED bool take(uint32_t n, RowNumber* victims) {
    Score pinned_from = Shortlist::kNoPinnedRows;
    bool refills = false;
    if (list_.size > 0 && list_.unpinned_depth > 0) {
      // Pins that come and go are likely to do so again, so the next list keeps such rows.
      pinned_from = list_.highest - (list_.unpinned_depth - 1);
      refills = pinned_from < list_.pinned_from;
      if (!refills) rewind_to(pinned_from);
    }
    for (;; refills = true, pinned_from = Shortlist::kNoPinnedRows) {
      if (refills) refill(pinned_from, n);
      if (walk(n, victims)) return true;
      if (refills && pinned_from == Shortlist::kNoPinnedRows) return false;
    }
  }

  /// Begins a take() of n rows that cannot fail, for new keys under kLru. It gives a victim their
  /// score in the very access that checks it, and calls claimed(j, row, its old score). Returns how
  /// many it has listed, which may be none.
  template <class Claimed>
  EMBERKV_SHARED uint32_t claim(uint32_t n, RowNumber* victims, const Claimed& claimed) {
    const uint32_t window = lesser(n, list_.size - list_.next);
    if (window <= kCachedScores || list_.shift != 0 || holds() != nullptr) return 0;
    const uint32_t* listed_keys = keys() + list_.next;
    const RowNumber* listed = rows() + list_.next;
    uint32_t* is_claimed = spare();
    list_.next += window;
    team_.for_each(window, [&](size_t i) {
      if (i == 0) pool_.shortlist.next = list_.next;
      const Score listed_score = list_.score_of(listed_keys[i]);
      is_claimed[i] = exchange_if(&pool_.scores[listed[i]], listed_score, pool_.clock) ? 1 : 0;
    });
    return static_cast<uint32_t>(team_.scan(
        window, [=](size_t i) -> uint64_t { return is_claimed[i]; },
        [&](size_t i, uint64_t, uint64_t j) {
          victims[j] = listed[i];
          claimed(static_cast<uint32_t>(j), listed[i], list_.score_of(listed_keys[i]));
        }));
  }

 private:
  /// So many stay in a GPU's cache from their check until they change, and claiming only costs.
  static constexpr uint32_t kCachedScores = kOnGpu ? 1U << 18 : 0;
  static constexpr uint32_t kSamples = 8192;
  static constexpr uint32_t kScoresAhead = 256;
  static constexpr uint32_t kSlack = 16;  // Entries that a window has beyond those likely needed.

  EMBERKV_SHARED uint32_t* keys() const { return pool_.free_rows + list_.keys_at; }
  EMBERKV_SHARED RowNumber* rows() const { return pool_.free_rows + list_.rows_at; }

  /// The half of the memory that the sort has left free.
  EMBERKV_SHARED uint32_t* spare() const {
    return pool_.free_rows + (list_.keys_at == 0 ? list_.words / 2 : 0);
  }

  /// Null for a full table without pins, the common case.
  EMBERKV_SHARED const uint32_t* holds() const {
    return pool_.free_count() > 0 || pool_.ever_pinned ? pool_.holds : nullptr;
  }

  EMBERKV_SHARED void rewind_to(Score score) {
    const uint32_t* sorted = keys();
    const uint32_t key = list_.key_of(score);
    list_.next =
        key == 0 ? 0 : last_not_above(list_.next, key - 1, [&](uint32_t i) { return sorted[i]; });
  }

  /// Checks the entries ahead, in growing windows, until n of them are still evictable.
  EMBERKV_SHARED bool walk(uint32_t n, RowNumber* victims) {
    const Score* scores = pool_.scores;
    const uint32_t* held = holds();
    const Score highest = list_.highest;
    Shortlist* stored = &pool_.shortlist;

    uint64_t found = 0;
    for (uint32_t first = list_.next; found < n;) {
      const uint32_t ahead = list_.size - first;
      if (found + ahead < n) return false;
      const uint64_t checked = first - list_.next;
      const uint64_t likely = lesser((n - found) * (checked + 1) / (found + 1), n + 8 * checked);
      const auto window =
          static_cast<uint32_t>(lesser<uint64_t>(ahead, likely + likely / 32 + kSlack));
      const RowNumber* listed = rows() + first;
      found += team_.scan(
          window,
          [=](size_t i) -> uint64_t {
            const RowNumber row = in_global(listed)[i];
            const uint32_t its_holds = held != nullptr ? in_global(held)[row] : 0;
            return choose(in_global(scores)[row] <= highest, its_holds, 1) == 0 ? 1 : 0;
          },
          [=](size_t i, uint64_t, uint64_t before) {
            const uint64_t j = found + before;
            if (j < n) victims[j] = listed[i];
            if (j + 1 != n) return;
            stored->next = static_cast<uint32_t>(first + i + 1);
            stored->unpinned_depth = 0;
          });
      first += window;
    }
    return true;
  }

  /// Sees every row as a contender for the list.
  struct Listable {
    EMBERKV_SHARED Contender operator()(size_t row) const {
      const Score score = in_global(scores)[row];
      const uint32_t its_holds = holds != nullptr ? in_global(holds)[row] : 0;
      const uint32_t obstacles = choose(score < pinned_from, its_holds, its_holds & Pool::kFree);
      return {choose(score < now, obstacles, 1) == 0, score};
    }

    const Score* scores;
    const uint32_t* holds;
    Score now;
    Score pinned_from;
  };

  /// The new list has at least n rows, if there are so many.
  EMBERKV_SHARED EMBERKV_RARE_ON_BLACKWELL void refill(Score pinned_from, uint32_t n) {
    const Listable listable{pool_.scores, holds(), pool_.score_now(), pinned_from};
    const uint32_t room = pool_.size / 5;
    const Score lowest = list_.size > 0 ? lesser(list_.lowest, pinned_from) : 0;
    list_ = {};
    list_.lowest = lowest;
    list_.words = 4 * room;
    list_.rows_at = room;
    list_.pinned_from = pinned_from;

    // A sample saves the several scans of an exact selection, unless it is far off.
    for (bool exact = pool_.capacity <= 2 * kSamples;; exact = true) {
      const Threshold threshold = exact ? find_threshold(team_, pool_.capacity, room, listable)
                                        : estimate_threshold(listable, room);
      gather(listable, threshold, room);
      if (exact || (list_.size <= room && (list_.size >= n || threshold.high == ~Score{0}))) break;
    }
    sort(room);
    team_.for_each(1, [&](size_t /*once*/) {
      pool_.shortlist = list_;
      if (list_.size > 0) pool_.shortlist.lowest = pool_.scores[rows()[0]];
    });
  }

  /// For 7/8 of the room. If it takes only some of its ties, they all have the same score.
  EMBERKV_SHARED Threshold estimate_threshold(const Listable& listable, uint32_t room) {
    const uint32_t capacity = pool_.capacity;
    const uint64_t seed = mix_bits(pool_.clock);
    const auto rank = static_cast<uint32_t>(uint64_t{room} * kSamples / capacity * 7 / 8 + 1);
    Threshold threshold = find_threshold(team_, kSamples, rank, [&](size_t i) {
      return listable(scale_hash(mix_bits(seed + i), capacity));
    });
    threshold.ties = threshold.low == threshold.high
                         ? static_cast<uint32_t>(uint64_t{threshold.ties} * capacity / kSamples)
                         : capacity;
    return threshold;
  }

  /// Lists the rows by number, as far as the room goes, with the low halves of their keys.
  EMBERKV_SHARED void gather(const Listable& listable, Threshold threshold, uint32_t room) {
    const Score highest = list_.highest = lesser(threshold.high, listable.now - 1);
    const Pairs<uint32_t> to{in_global(keys()), in_global(rows())};
    const size_t last = pool_.capacity - 1;
    const auto in_order = [=](size_t row) {
      prefetch_on_gpu(&listable.scores[lesser(row + kScoresAhead, last)]);
      return listable(row);
    };
    list_.size =
        apply_threshold(team_, pool_.capacity, threshold, in_order, [=](size_t row, uint32_t j) {
          if (j >= room) return;
          const Score distance = highest - in_global(listable.scores)[row];
          to.keys[j] = ~static_cast<uint32_t>(distance);
          to.positions[j] = static_cast<RowNumber>(row);
        });
  }

  /// A team sorts keys of 32 bits, so scores that lie further apart take two sorts.
  EMBERKV_SHARED void sort(uint32_t room) {
    int bits = list_.size > 0 ? bit_width(list_.highest - list_.lowest) : 0;
    while (bits > 0) {
      const int now = bits > 32 ? bits - 32 : bits;
      const Pairs<uint32_t> sorted =
          team_.sort_pairs({keys(), rows()}, {spare(), spare() + room}, list_.size, now);
      list_.keys_at = static_cast<uint32_t>(sorted.keys - pool_.free_rows);
      list_.rows_at = list_.keys_at + room;
      bits -= now;
      if (bits == 0) break;
      list_.shift = now;
      team_.for_each(list_.size,
                     [&](size_t i) { keys()[i] = list_.key_of(pool_.scores[rows()[i]]); });
    }
  }

  Team& team_;
  Pool& pool_;
  Shortlist list_;
};

}  // namespace emberkv::detail

// What a pool knows of its list of the coldest rows. src/pool/shortlist.h makes and uses the list.
#pragma once

#include "emberkv/detail/backend/portable.h"
#include "emberkv/types.h"

namespace emberkv::detail {

struct Shortlist {
  static constexpr Score kNoPinnedRows = ~Score{0};

  /// For whoever gives a row a score other than by a use, or overwrites the list's memory.
  EMBERKV_SHARED void forget() { words = size = next = 0; }

  /// For the thread that takes a row's last pin.
  EMBERKV_SHARED void note_unpinned(Score score) {
    if (size == 0 || score > highest) return;
    if (highest - score >= peek(&unpinned_depth)) atomic_max(&unpinned_depth, highest - score + 1);
  }

  /// What the list is sorted by. It rises with the score, and is exact if `shift` is 0.
  EMBERKV_SHARED uint32_t key_of(Score score) const {
    return ~static_cast<uint32_t>((highest - score) >> shift);
  }

  /// Only if `shift` is 0.
  EMBERKV_SHARED Score score_of(uint32_t key) const { return highest - ~key; }

  // The list lies in the first `words` of the pool's free stack, which a full table does not use.
  uint32_t words;
  uint32_t keys_at;
  uint32_t rows_at;

  uint32_t size;
  uint32_t next;  // The entries before this one were evicted, used or pinned.
  uint32_t shift;
  Score lowest;   // No entry, and no row that was left out unless for its pins, had a lower score.
  Score highest;  // No entry had a higher score, and every use since has given a higher one.
  Score pinned_from;  // The rows that were pinned are left out below this score.

  /// How far below highest + 1 the coldest row is that was unpinned since the last eviction, or 0.
  Score unpinned_depth;
};

}  // namespace emberkv::detail

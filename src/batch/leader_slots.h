// A scratch hash table that finds each occurrence's leader without sorting: the last position with
// the same key. The result depends neither on the hash nor on how threads race.
#pragma once

#include "emberkv/detail/backend/portable.h"
#include "emberkv/types.h"

namespace emberkv::detail {

struct SaltedKeys {
  const Key* keys;
  uint64_t salt;  // Of their hash.
};

/// Each of the three steps is a pass. `distinct` is at least how many keys will claim slots, and
/// clear() needs that many items.
struct LeaderSlots {
  EMBERKV_SHARED void clear(size_t i) const { slots[2 * i] = slots[2 * i + 1] = 0; }

  /// Go backwards: a key's first claim is then usually its highest, and the rest need no atomic.
  EMBERKV_SHARED void claim(size_t position, const SaltedKeys& batch) const {
    const Key key = batch.keys[position];
    const auto claim = static_cast<uint32_t>(position + 1);
    const uint32_t slot_count = 2 * distinct;
    uint32_t slot =
        scale_hash(mix_bits(static_cast<uint64_t>(key) ^ mix_bits(batch.salt)), slot_count);
    for (;; slot = slot + 1 < slot_count ? slot + 1 : 0) {
      uint32_t seen = peek(&slots[slot]);
      if (seen == 0) seen = atomic_compare_swap(&slots[slot], 0, claim);
      if (seen == 0) break;
      if (batch.keys[seen - 1] != key) continue;
      if (seen < claim) atomic_max(&slots[slot], claim);
      break;
    }
    places[position] = slot;
  }

  EMBERKV_SHARED uint32_t leader(size_t position) const { return slots[places[position]] - 1; }

  uint32_t* slots = nullptr;   // Two for each key: 1 + the last so far of some key, or 0.
  uint32_t* places = nullptr;  // By position: its slot.
  uint32_t distinct = 0;
};

}  // namespace emberkv::detail
